"""What an HTTP error means, whether to try again, and what the user can do about it."""

import contextlib
import json
import re
import time
from email.utils import mktime_tz, parsedate_tz

import httpx

from fetchsafe.core.errors import AccessError, NotFoundError
from fetchsafe.core.faults import LONGEST_WAIT, Fault
from fetchsafe.core.model import RepoId
from fetchsafe.core.units import human_duration
from fetchsafe.http.client import skim
from fetchsafe.http.proxies import PROXY_HINT
from fetchsafe.sources.site import Site

_LONGEST_MESSAGE = 300
_LOG_IN = "hf auth login (or set HF_TOKEN)"
_NEVER_SENT = "which a mirror is never sent"
_TRUST_IT = "if you trust that server with the token, name it with --endpoint"
_ELSEWHERE = "try another --endpoint or --mirror"


def asked_wait(headers: httpx.Headers) -> float | None:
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


async def server_message(site: Site, response: httpx.Response) -> str:
    """The reason that an error response gives, fit to be shown."""
    return site.redact(await _raw_message(response))[:_LONGEST_MESSAGE]


async def _raw_message(response: httpx.Response) -> str:
    body = await skim(response)
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return response.headers.get("x-error-message") or str(json.loads(body)["error"])
    return str(response.headers.get("x-error-message", ""))


async def refusal(site: Site, repo: RepoId, revision: str, response: httpx.Response) -> Fault:
    status, code = response.status_code, response.headers.get("x-error-code", "")
    host = response.url.netloc.decode("ascii")
    message = await server_message(site, response)
    answer = f"{host} answered HTTP {status}" + (f": {message}" if message else "")
    # `fetchsafe serve` borrows the Hub's codes for what is amiss in its cache, and says what that is.
    reason = message if "this cache" in message else ""

    def denied(kind: str, detail: str, hint: str) -> Fault:
        return Fault(kind, detail, hint=hint, final=True, error=AccessError)

    def absent(kind: str, detail: str, hint: str) -> Fault:
        return Fault(kind, detail, hint=hint, final=True, error=NotFoundError)

    if status in (408, 425, 429) or (status >= 500 and status != 501):
        wait = asked_wait(response.headers)
        if wait is not None and wait > LONGEST_WAIT:
            answer += f", and asks for a wait of {human_duration(wait)}"
        if status == 429:
            hint = "try again later" + (
                "" if site.has_token or site.is_mirror else f"; logging in raises the limit: {_LOG_IN}"
            )
            return Fault("rate-limited", f"rate limit: {answer}", hint=hint, wait=wait)
        return Fault("server", answer, wait=wait)
    if code == "GatedRepo":
        return gated(site, repo, response.url, message)
    if site.has_token and not site.is_own(response.url) and (status in (401, 403) or code == "RepoNotFound"):
        return _token_dropped(site, repo, response.url)
    if code == "BadKey":  # from `fetchsafe serve`
        detail = f"{host} needs its key, and got none or a wrong one"
        if site.is_mirror:
            return absent("no-repo", f"{detail}; it goes into the URL, as in http://:KEY@HOST", "correct --mirror")
        return denied("bad-token", detail, "set HF_TOKEN to the server's key")
    if code == "RevisionNotFound":
        if reason:
            return absent("no-revision", f"{host} does not serve {repo} at {revision!r}: {reason}", _ELSEWHERE)
        return absent("no-revision", f"{repo} has no revision {revision!r}", "check --revision against the repo's page")
    if code == "EntryNotFound":
        detail = f"does not serve it: {reason}" if reason else "does not have it"
        return absent("not-found", f"{host} lists the file but {detail}", _ELSEWHERE)
    if status == 402:
        return denied("access", f"the download allowance is spent ({answer})", "see your plan, or use --mirror")
    if status == 407:
        return Fault("proxy", "the proxy wants a user name and password", hint=PROXY_HINT, final=True)
    if "is disabled" in message:
        return denied("access", f"{repo} has been disabled on the Hub", "look for another upload of it")
    if status == 401 and site.has_token and re.search(r"invalid (credentials|.*token)|expired", message, re.IGNORECASE):
        return denied("bad-token", f"{host} rejected the token as invalid or expired", _LOG_IN)
    if site.is_mirror and (code == "RepoNotFound" or status == 401):
        return absent("no-repo", f"{host} does not have {repo}, or wants a token, {_NEVER_SENT}", _TRUST_IT)
    if code == "RepoNotFound" or status == 401:
        private = "the token has no access to it" if site.has_token else "no token was given"
        hint = "check the name and --repo-type" + ("" if site.has_token else f"; for a private repo: {_LOG_IN}")
        return absent("no-repo", f"{repo.type} {repo.id} was not found, or it is private and {private}", hint)
    if status == 403:
        return denied("access", f"access to {repo} is denied ({answer})", "check the name, and the token's permissions")
    if status == 404:
        detail = f"{repo} at {revision!r} was not found ({answer})"
        return absent("not-found", detail, "check the name, --revision and --endpoint")
    return Fault("server", answer, hint="check --endpoint and any proxy", final=True)


def _token_dropped(site: Site, repo: RepoId, answered_by: httpx.URL) -> Fault:
    other = f"{answered_by.scheme}://{answered_by.netloc.decode('ascii')}"
    detail = f"{site.base} redirected to {other}, which is not sent the token, and refuses {repo} without it"
    return Fault("access", detail, hint=_TRUST_IT, final=True, error=AccessError)


def gated(site: Site, repo: RepoId, answered_by: httpx.URL, message: str) -> Fault:
    """`message` is the server's own: only it can tell a pending request from a refused one or a narrow token."""
    if site.has_token and not site.is_own(answered_by):
        return _token_dropped(site, repo, answered_by)
    if site.is_mirror:
        detail = f"{repo} is gated, and needs a token, {_NEVER_SENT}"
        return Fault("gated", detail, hint=_TRUST_IT, final=True, error=AccessError)
    why = "the token has not been granted access" if site.has_token else "no token was given"
    detail = f"{repo} is gated, and {why}" + (f' ({answered_by.host} says: "{message}")' if message else "")
    then = (
        "; if you have, approval may be pending, or the token may lack the permission to read gated repos"
        if site.has_token
        else f", then: {_LOG_IN}"
    )
    hint = f"accept its terms at https://huggingface.co/{repo}{then}"
    return Fault("gated", detail, hint=hint, final=True, error=AccessError)
