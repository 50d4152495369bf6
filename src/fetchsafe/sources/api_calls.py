"""Asking a registry for a JSON document, with retries."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

import anyio
import httpx

from fetchsafe.core.errors import ListingError
from fetchsafe.core.faults import Backoff, Fault, Outage
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.formats.standins import identify
from fetchsafe.http.client import Form
from fetchsafe.http.transport import body_of
from fetchsafe.runtime.monitor import Monitor, waiting_notice
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import Patience, Reader
from fetchsafe.sources.replies import Gunzipped, is_gzipped
from fetchsafe.sources.site import Site

LARGEST_PAGE = 64 * MIB
_LONGEST_SILENCE = 120.0
_CHECK_ENDPOINT = "check --endpoint and any proxy"
_UNREACHABLE_HINT = "check the network, or use a mirror that you trust in the Hub's place, with --endpoint URL"


@dataclass(frozen=True)
class Question:
    """One API call. `refusal` reads an answer that is not a 200."""

    url: httpx.URL
    shape: type
    refusal: Callable[[httpx.Response], Awaitable[Fault]]
    form: Form | None = None
    parse: Callable[[bytearray], Any] = json.loads
    headers: Mapping[str, str] = field(default_factory=dict)
    hint: str | None = None
    """For a registry that `--endpoint` does not name."""


class ApiCalls:
    """Makes one command's calls to a site, and tells the user when it has to try again."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self._site, self._monitor = site, monitor
        self._settings, self._tuning = settings, settings.tuning

    async def ask(self, question: Question, patience: Patience) -> tuple[Any, httpx.Response]:
        site, tuning, backoff, jitter = self._site, self._tuning, Backoff(), Random()
        is_needed = patience.waits_out_limits and not patience.has_fallback
        retry_for = self._settings.retry_for if is_needed else None
        limit = tuning.outage_limit(retry_for, has_delivered=site.has_delivered) if is_needed else 0
        outage, is_told, pause, waits_long = Outage(), False, 0.0, site.is_slow
        while True:
            began = time.monotonic()
            usual = self._silence(backoff, patience)
            try:
                answer = await ask_once(site, question, self._settings.api_timeout if waits_long else usual)
                site.is_slow |= waits_long and time.monotonic() - began > self._silence(Backoff(), patience)
                return answer
            except Fault as caught:
                if caught.final and not (limit and caught.may_pass_within(limit)):
                    raise
                fault = caught
            finally:
                for warning in site.take_warnings():
                    self._monitor.say("warning", warning)
            if fault.kind == "stalled" and self._settings.has_slow_api and not waits_long:
                # One short try comes first, so that a lost connection does not cost the whole of a raised timeout.
                waits_long, longest = True, human_duration(self._settings.api_timeout)
                self._monitor.say("retry", f"{fault.detail}; now waiting up to {longest}, as HF_HUB_ETAG_TIMEOUT says")
                continue
            now = time.monotonic()
            backoff.fail(now, now - began, fault.wait, jitter, tuning)
            outage.count(now, began, pause + tuning.longest_patience)
            pause = backoff.not_before - now
            if retry_for is not None:
                is_too_long = (fault.wait or 0) > max(limit - outage.lasted, tuning.longest_pause)
                is_spent = is_too_long or (backoff.exhausted(0) and outage.lasted >= limit)
            else:
                is_spent = outage.lasted >= limit and self._is_spent(backoff, patience, fault)
            if is_spent:
                verb = "cannot list files" if site.has_answered else "cannot reach the endpoint"
                raise Fault(
                    fault.kind, f"{verb}: {fault.detail}", hint=fault.hint or question.hint or _UNREACHABLE_HINT
                )
            if patience.seconds < outage.lasted < limit:
                pause = max(fault.wait or 0, outage.pause(limit, tuning.outage_pause, jitter))
                if not is_told:
                    self._monitor.say("wait", waiting_notice(site.base, fault, outage.lasted, limit))
                is_told = True
            else:
                message = f"{fault.detail}; trying again in {human_duration(pause)}"
                self._monitor.say("wait" if fault.slows_everyone else "retry", message)
            await anyio.sleep(pause)

    def _silence(self, backoff: Backoff, patience: Patience) -> float:
        first = min(self._tuning.api_silence, self._settings.api_timeout, patience.seconds)
        silence = min(first * 2.0 ** min(backoff.failures, 16), _LONGEST_SILENCE)
        left = patience.seconds - backoff.spent
        return silence if self._site.has_answered or left < 0 else min(silence, max(left, 1))

    def _is_spent(self, backoff: Backoff, patience: Patience, fault: Fault) -> bool:
        if not self._site.has_answered:
            # A refused connection or an unknown name will not change in half a minute.
            return backoff.spent > (patience.seconds if fault.kind == "stalled" else patience.seconds / 6)
        return backoff.exhausted(patience.seconds) if patience.waits_out_limits else backoff.spent > patience.seconds


async def ask_once(site: Site, question: Question, silence: float) -> tuple[Any, httpx.Response]:
    url = question.url
    response = await site.request(url, silence, {"Accept-Encoding": "gzip", **question.headers}, question.form)
    if response.status_code != 200:
        raise await question.refusal(response)
    body: Reader = Gunzipped(body_of(response), url.host, "server") if is_gzipped(response) else body_of(response)
    data, buffer = bytearray(), memoryview(bytearray(64 * KIB))
    try:
        if url.scheme == "https" and response.url.scheme != "https":
            detail = "the file list was redirected to plain HTTP, where it could be forged"
            raise Fault("server", detail, hint=question.hint or _CHECK_ENDPOINT, final=True)
        while count := await body.read_into(buffer):
            data += buffer[:count]
            if len(data) > LARGEST_PAGE:
                detail = "a page of the file list is over 64 MiB"
                raise Fault("listing", detail, hint=question.hint or _CHECK_ENDPOINT, final=True, error=ListingError)
        value = question.parse(data)
    except (ValueError, RecursionError):
        value = None
    finally:
        body.close()
    if not isinstance(value, question.shape) or (isinstance(value, dict) and set(value) == {"error"}):
        stand_in = identify(bytes(data[:4096]), len(data))
        what = site.redact(stand_in.detail) if stand_in else "broken or unexpected JSON"
        raise Fault("server", f"{url.host} sent {what} instead of the file list")
    return value, response
