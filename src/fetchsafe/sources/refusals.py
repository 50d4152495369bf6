"""The HTTP statuses that mean the same at every kind of source, and which of them are retried."""

import contextlib
import re
import time
from email.utils import mktime_tz, parsedate_tz

import httpx

from fetchsafe.core.faults import LONGEST_WAIT, Fault
from fetchsafe.core.units import human_duration
from fetchsafe.http.proxies import PROXY_HINT


def describe(response: httpx.Response, message: str = "") -> str:
    """`message` is the server's own reason, if it gave one."""
    answer = f"{response.url.netloc.decode('ascii')} answered HTTP {response.status_code}"
    return f"{answer}: {message}" if message else answer


def common_refusal(response: httpx.Response, message: str = "", *, rate_limit_hint: str = "") -> Fault | None:
    """None for a status whose meaning depends on the kind of source."""
    status, answer = response.status_code, describe(response, message)
    if status == 407:
        return Fault("proxy", "the proxy wants a user name and password", hint=PROXY_HINT, final=True)
    if status not in (408, 425, 429) and (status < 500 or status == 501):
        return None
    wait = asked_wait(response.headers)
    if wait is not None and wait > LONGEST_WAIT:
        answer += f", and asks for a wait of {human_duration(wait)}"
    if status == 429:
        return Fault("rate-limited", f"rate limit: {answer}", hint=rate_limit_hint or "try again later", wait=wait)
    return Fault("server", answer, wait=wait)


def cdn_refusal(response: httpx.Response) -> Fault:
    """It is retried, since a new signed URL may work."""
    detail = f"the CDN at {response.url.host} refused the file (HTTP {response.status_code})"
    return Fault("cdn-refused", detail, hint="a firewall or a proxy may block that host: try --mirror")


def asked_wait(headers: httpx.Headers) -> float | None:
    """The seconds of pause that `Retry-After` or `RateLimit` asks for."""
    waits = []
    for left, reset in re.findall(r"\br=(\d{1,12})\s*;\s*t=(\d{1,12})", headers.get("ratelimit", "")):
        if int(left) == 0:
            waits.append(int(reset) + 1.0)  # `t` is rounded down
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,30}(\.[0-9]+)?", retry_after):
        waits.append(float(retry_after))
    elif until := parsedate_tz(retry_after):
        sent = parsedate_tz(headers.get("date", ""))
        with contextlib.suppress(OverflowError, ValueError):
            waits.append(max(mktime_tz(until) - (mktime_tz(sent) if sent else time.time()), 0))
    return max(waits, default=None)
