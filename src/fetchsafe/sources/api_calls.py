"""Asking a registry for a JSON document, with retries."""

import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, TypeVar

import anyio

from fetchsafe.core.errors import ListingError
from fetchsafe.core.faults import Backoff, Fault, Outage
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.formats.standins import identify
from fetchsafe.http.client import Post
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.runtime.monitor import Monitor, waiting_notice
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import Patience, Reader
from fetchsafe.sources.replies import Gunzipped, is_gzipped
from fetchsafe.sources.site import Site

LARGEST_PAGE = 64 * MIB
_LONGEST_SILENCE = 120.0
_CHECK_ENDPOINT = "check --endpoint and any proxy"
_UNREACHABLE_HINT = "check the network, or use a mirror that you trust in the Hub's place, with --endpoint URL"

T = TypeVar("T")


@dataclass(frozen=True)
class ApiCall:
    """One API call. `refusal` reads an answer that is not a 200."""

    url: Url
    shape: type
    refusal: Callable[[Response], Awaitable[Fault]]
    post: Post | None = None
    parse: Callable[[bytearray], Any] = json.loads
    headers: Mapping[str, str] = field(default_factory=dict)
    hint: str | None = None
    """For a registry that `--endpoint` does not name."""


class ApiClient:
    """Makes one command's calls to a site, and tells the user when it has to try again."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self._site, self._monitor = site, monitor
        self._settings, self._tuning = settings, settings.tuning

    async def ask(self, call: ApiCall, patience: Patience) -> tuple[Any, Response]:
        return await self.retrying(partial(ask_once, self._site, call), patience, call.hint)

    async def retrying(
        self, attempt: Callable[[float], Awaitable[T]], patience: Patience, hint: str | None = None
    ) -> T:
        """`attempt` makes one try, and is given the seconds of silence to bear."""
        site, settings = self._site, self._settings
        retries, waits_long = _Retries(site, settings, patience), site.is_slow
        first_silence = retries.silence()
        while True:
            began = time.monotonic()
            try:
                answer = await attempt(settings.api_timeout if waits_long else retries.silence())
                site.is_slow |= waits_long and time.monotonic() - began > first_silence
                return answer
            except Fault as caught:
                if caught.final and not (retries.outage_limit and caught.may_pass_within(retries.outage_limit)):
                    raise
                fault = caught
            finally:
                for warning in site.take_warnings():
                    self._monitor.say("warning", warning)
            if fault.kind == "stalled" and settings.has_slow_api and not waits_long:
                # One short try comes first, so that a lost connection does not cost the whole of a raised timeout.
                waits_long, longest = True, human_duration(settings.api_timeout)
                self._monitor.say("retry", f"{fault.detail}; now waiting up to {longest}, as HF_HUB_ETAG_TIMEOUT says")
                continue
            retries.count(fault, began)
            if retries.are_spent(fault):
                verb = "cannot list files" if site.has_answered else "cannot reach the endpoint"
                raise Fault(fault.kind, f"{verb}: {fault.detail}", hint=fault.hint or hint or _UNREACHABLE_HINT)
            await retries.pause(fault, self._monitor)


class _Retries:
    """The failures of one call: how long to pause after each, and when to give up."""

    def __init__(self, site: Site, settings: Settings, patience: Patience) -> None:
        self._site, self._patience, self._tuning = site, patience, settings.tuning
        self._first_silence = min(settings.tuning.api_silence, settings.api_timeout, patience.seconds)
        is_needed = patience.waits_out_limits and not patience.has_fallback
        self._retry_for = settings.retry_for if is_needed else None
        self.outage_limit = self._tuning.outage_limit(self._retry_for, has_delivered=is_needed and site.has_delivered)
        self._backoff, self._outage = Backoff(), Outage()
        self._pause, self._has_announced_outage = 0.0, False

    def silence(self) -> float:
        """How long the next try may be silent."""
        silence = min(self._first_silence * 2.0 ** min(self._backoff.failures, 16), _LONGEST_SILENCE)
        left = self._patience.seconds - self._backoff.spent
        return silence if self._site.has_answered or left < 0 else min(silence, max(left, 1))

    def count(self, fault: Fault, began: float) -> None:
        now = time.monotonic()
        self._backoff.fail(now, now - began, fault.wait, Random(), self._tuning)
        self._outage.count(now, began, self._pause + self._tuning.longest_patience)
        self._pause = self._backoff.not_before - now

    def are_spent(self, fault: Fault) -> bool:
        backoff, seconds, left = self._backoff, self._patience.seconds, self.outage_limit - self._outage.lasted
        if fault.may_pass_within(math.inf):
            if self._retry_for is not None:
                return (fault.wait or 0) > max(left, self._tuning.longest_pause) or (backoff.exhausted(0) and left <= 0)
            if left > 0:
                return False
        if not self._site.has_answered:
            # A refused connection or an unknown name will not change in half a minute.
            return backoff.spent > (seconds if fault.kind == "stalled" else seconds / 6)
        return backoff.exhausted(seconds) if self._patience.waits_out_limits else backoff.spent > seconds

    async def pause(self, fault: Fault, monitor: Monitor) -> None:
        lasted, limit = self._outage.lasted, self.outage_limit
        if self._patience.seconds < lasted < limit:
            self._pause = max(fault.wait or 0, self._outage.pause(limit, self._tuning.outage_pause, Random()))
            if not self._has_announced_outage:
                monitor.say("wait", waiting_notice(self._site.base, fault, lasted, limit))
            self._has_announced_outage = True
        else:
            message = f"{fault.detail}; trying again in {human_duration(self._pause)}"
            monitor.say("wait" if fault.slows_everyone else "retry", message)
        await anyio.sleep(self._pause)


async def ask_once(site: Site, call: ApiCall, silence: float) -> tuple[Any, Response]:
    url = call.url
    response = await site.request(url, silence, {"Accept-Encoding": "gzip", **call.headers}, call.post)
    if response.status_code != 200:
        raise await call.refusal(response)
    body: Reader = Gunzipped(response.body, url.host, "server") if is_gzipped(response) else response.body
    data, buffer = bytearray(), memoryview(bytearray(64 * KIB))
    try:
        if url.scheme == "https" and response.url.scheme != "https":
            detail = "the file list was redirected to plain HTTP, where it could be forged"
            raise Fault("server", detail, hint=call.hint or _CHECK_ENDPOINT, final=True)
        while count := await body.read_into(buffer):
            data += buffer[:count]
            if len(data) > LARGEST_PAGE:
                detail = "a page of the file list is over 64 MiB"
                raise Fault("listing", detail, hint=call.hint or _CHECK_ENDPOINT, final=True, error=ListingError)
        value = call.parse(data)
    except (ValueError, RecursionError):
        value = None
    finally:
        body.close()
    if not isinstance(value, call.shape) or (isinstance(value, dict) and set(value) == {"error"}):
        stand_in = identify(bytes(data[:4096]), len(data))
        what = site.redact(stand_in.detail) if stand_in else "broken or unexpected JSON"
        raise Fault("server", f"{url.host} sent {what} instead of the file list")
    return value, response
