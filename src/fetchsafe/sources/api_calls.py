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
from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.formats.standins import identify
from fetchsafe.http.body import body_of
from fetchsafe.http.client import Form
from fetchsafe.runtime.monitor import Monitor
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
        self._tuning, self._timeout = settings.tuning, settings.api_timeout

    async def ask(self, question: Question, patience: Patience) -> tuple[Any, httpx.Response]:
        site, backoff, jitter = self._site, Backoff(), Random()
        while True:
            began = time.monotonic()
            silence = min(self._tuning.api_silence, self._timeout, patience.seconds) * 2 ** min(backoff.failures, 16)
            if not site.has_answered:
                silence = min(silence, max(patience.seconds - backoff.spent, 1))
            try:
                return await ask_once(site, question, min(silence, _LONGEST_SILENCE))
            except Fault as caught:
                if caught.final:
                    raise
                fault = caught
            now = time.monotonic()
            backoff.fail(now, now - began, fault.wait, jitter, self._tuning)
            if self._is_spent(backoff, patience, fault):
                verb = "cannot list files" if site.has_answered else "cannot reach the endpoint"
                raise Fault(
                    fault.kind, f"{verb}: {fault.detail}", hint=fault.hint or question.hint or _UNREACHABLE_HINT
                )
            pause = backoff.not_before - now
            message = f"{fault.detail}; trying again in {human_duration(pause)}"
            self._monitor.say("wait" if fault.slows_everyone else "retry", message)
            await anyio.sleep(pause)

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
