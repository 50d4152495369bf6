"""Asks for LFS files' URLs a hundred at a time, by git-lfs's batch route, because a resolve for each is rationed.

The route only saves requests. A file that it refuses, omits or gets wrong is resolved like any other, and no fault of
the route is ever raised or shown.
"""

import contextlib
import json
import re
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from random import Random
from typing import Any, NamedTuple
from urllib.parse import quote

import anyio

from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import MIB
from fetchsafe.http.client import Post, skim
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.sources.allowance import Allowance
from fetchsafe.sources.api_calls import ApiCall, ask_once
from fetchsafe.sources.protocols import FileHandle, Reply, Silences
from fetchsafe.sources.replies import asked_wait, common_refusal, describe, open_reply, range_headers
from fetchsafe.sources.site import Site

_MEDIA_TYPE = "application/vnd.git-lfs+json"
# No link fetches larger files faster than they may be resolved.
_LARGEST_FILE = 256 * MIB
_BATCHES_AHEAD = 2
# Files that a mirror or another process fetches leave their URLs unused, so only the latest batches are kept.
_BATCHES_KEPT = 8
_UNSTATED_LIFETIME = 600.0
_LONGEST_LIFETIME = 86400.0
_USED_SHARE_OF_LIFETIME = 0.8
# The route is dropped once this many files, and most of all so far, have had to be resolved in spite of it.
_MOST_FALLBACKS = 50
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
# Headers that frame a request or choose its bytes are not the server's to set.
_OUR_HEADERS = ("Host", "Connection", "Content-Length", "Transfer-Encoding", "Range", "Accept-Encoding")


def is_batched(entry: Entry) -> bool:
    return entry.digest.is_lfs and entry.size <= _LARGEST_FILE


class _Link(NamedTuple):
    """Where one file is, and the headers that the server wants sent there."""

    url: Url
    headers: dict[str, str]


@dataclass(slots=True, eq=False)
class _Batch:
    """The files of one call."""

    entries: list[Entry]
    actions: dict[str, Any] | None = None
    """The answer's download actions, by digest. None while there is no answer."""
    good_until: float = 0.0
    """By the wall clock, which goes on while the machine sleeps. 0 until the first answer."""
    asking: anyio.Event | None = None


class Batches:
    """The URLs of one download's LFS files, each of which is handed out once."""

    def __init__(self, site: Site, repo: RepoId, entries: list[Entry], tuning: Tuning) -> None:
        self.site, self._tuning = site, tuning
        self._url = Url(f"{site.base}/{quote(repo.url_path)}.git/info/lfs/objects/batch")
        size = tuning.batch_size
        self._batches = [_Batch(entries[start : start + size]) for start in range(0, len(entries), size)]
        self._coming = {entry.digest.hex: at for at, batch in enumerate(self._batches) for entry in batch.entries}
        self._answered: deque[_Batch] = deque()
        self._backoff = Backoff()
        self._taken = self._fallbacks = 0
        self.is_dropped = False
        self.allowance: Allowance | None = None
        """The one that the calls count towards, if the endpoint has named it."""

    @property
    def calls(self) -> int:
        return len(self._batches)

    async def begin(self) -> None:
        """Ask for the first batch, which shows whether the endpoint has the route."""
        await self._ask(self._batches[0])

    async def take(self, entry: Entry) -> _Link | None:
        """The file's link, if there is one. Its caller also asks for a batch ahead, so that few files ever wait."""
        if (number := self._coming.get(oid := entry.digest.hex)) is None:
            return None
        batch = self._batches[number]
        while batch.asking:
            await batch.asking.wait()
        if batch.actions is None or time.time() > batch.good_until:
            await self._ask(batch)
        if batch.actions is None or self._coming.pop(oid, None) is None:
            return None
        self._taken += 1
        action = batch.actions.pop(oid, None)
        for ahead in self._batches[number + 1 : number + 1 + _BATCHES_AHEAD]:
            if not (ahead.good_until or ahead.asking):
                await self._ask(ahead)
                break
        return _link_of(action, self.site) if action else None

    def note_resolved(self, entry: Entry) -> None:
        """Resolve has delivered this file. If a batch has answered for it, that answer was of no use."""
        self._fallbacks += entry.digest.hex not in self._coming
        self.is_dropped |= self._fallbacks >= _MOST_FALLBACKS and 2 * self._fallbacks > self._taken

    async def _ask(self, batch: _Batch) -> None:
        """One try, unless the route is paused. Meanwhile the files of a batch without an answer are resolved."""
        batch.actions, began = None, time.monotonic()
        if self.is_dropped or began < self._backoff.not_before:
            return
        batch.asking = asking = anyio.Event()
        try:
            objects, response = await self._call([entry for entry in batch.entries if entry.digest.hex in self._coming])
        except Fault as fault:
            self._pause_after(fault, began)
        else:
            self._keep(batch, objects, response)
        finally:
            batch.asking = None
            asking.set()

    async def _call(self, entries: list[Entry]) -> tuple[list[Any], Response]:
        objects = [{"oid": entry.digest.hex, "size": entry.size} for entry in entries]
        content = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects}).encode()
        call = ApiCall(self._url, object, _refusal, Post(content, _MEDIA_TYPE), headers={"Accept": _MEDIA_TYPE})
        with anyio.move_on_after(self._tuning.api_silence):
            answer, response = await ask_once(self.site, call, self._tuning.api_silence)
            match answer:
                case {"objects": list(answered)} if answer.get("transfer") in (None, "basic"):
                    return answered, response
            raise Fault("server", "the answer is no batch", final=True)
        raise Fault("stalled", "the batch took too long")

    def _pause_after(self, fault: Fault, began: float) -> None:
        now = time.monotonic()
        self._backoff.fail(now, now - began, fault.wait, Random(), self._tuning)
        if not (self._answered or fault.slows_everyone):
            self.is_dropped |= fault.final or self._backoff.exhausted(0)

    def _keep(self, batch: _Batch, objects: list[Any], response: Response) -> None:
        batch.actions, shortest, sent_at = {}, _LONGEST_LIFETIME, _server_time(response)
        for each in objects:
            match each:
                case {"oid": str(oid), "actions": {"download": dict(action)}} if oid in self._coming:
                    if (lifetime := _lifetime(action, sent_at)) > 0:
                        batch.actions[oid], shortest = action, min(shortest, lifetime)
        batch.good_until = time.time() + shortest * _USED_SHARE_OF_LIFETIME
        if batch not in self._answered:
            self._answered.append(batch)
        if len(self._answered) > _BATCHES_KEPT:
            self._answered.popleft().actions = None
        self._backoff.forgive()
        if wait := asked_wait(response.headers):  # this call was the last that the allowance had room for
            self._backoff.not_before = time.monotonic() + wait
        self.allowance = Allowance.read(response.headers)


async def _refusal(response: Response) -> Fault:
    await skim(response)
    return common_refusal(response) or Fault("server", describe(response), final=True)


def _server_time(response: Response) -> float:
    """An `expires_at` is by the server's clock, which ours may differ from."""
    from email.utils import parsedate_to_datetime  # slow to import

    with contextlib.suppress(ValueError, OverflowError, OSError):
        return parsedate_to_datetime(response.headers.get("date", "")).timestamp()
    return time.time()


def _lifetime(action: dict[str, Any], sent_at: float) -> float:
    """Seconds for which a URL holds. Servers write 0, or the year 1, where they state none."""
    match action:
        case {"expires_in": int(seconds)} if seconds:
            return seconds
        case {"expires_at": str(moment)} if not moment.startswith("0001-"):
            with contextlib.suppress(ValueError, OverflowError, OSError):
                return datetime.fromisoformat(moment.replace("Z", "+00:00")).timestamp() - sent_at
    return _UNSTATED_LIFETIME


def _link_of(action: dict[str, Any], site: Site) -> _Link | None:
    """None if the action cannot be followed, or would take a secret of ours to another host.

    Some servers copy the request's Authorization into each action.
    """
    try:
        url = Url(action["href"])
        headers = {name.title(): value for name, value in (action.get("header") or {}).items()}
        text = " ".join([action["href"], *headers, *headers.values()])
        is_usable = url.is_http and not url.login and all(map(_HEADER_NAME.fullmatch, headers))
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    if not is_usable or (site.redact(text) != text and not site.is_own(url)):
        return None
    return _Link(url, {name: value for name, value in headers.items() if name not in _OUR_HEADERS})


class BatchedFile:
    """One file, read by its link from a batch until anything goes wrong with that, and from then on by resolve.

    A handle is not told of a cut or of a wrong digest. But after either, bytes are asked for a second time.
    """

    def __init__(self, batches: Batches, entry: Entry, by_resolve: FileHandle) -> None:
        self._batches, self._entry, self._by_resolve = batches, entry, by_resolve
        self._link: _Link | None = None
        self._asked_until = 0
        self._is_resolved = False

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        if not self._is_resolved and (reply := await self._open_link(span, silences)):
            reply.is_from_batch = True
            return reply
        reply = await self._by_resolve.open(span, silences)
        if not self._is_resolved:
            self._is_resolved = True
            self._batches.note_resolved(self._entry)
        return reply

    async def _open_link(self, span: Span | None, silences: Silences) -> Reply | None:
        site, whole = self._batches.site, (0, self._entry.size)
        start, end = span or whole
        link = self._link = self._link or await self._batches.take(self._entry)
        if link and start >= self._asked_until:
            self._asked_until, span = end, None if span == whole else span
            ours = range_headers(span)

            def headers(hop: Url) -> dict[str, str]:
                return link.headers | ours if link.headers and hop.server == link.url.server else ours

            with contextlib.suppress(Fault):
                response = await site.request(link.url, silences.before_answer, headers)
                return await open_reply(site, response, self._entry, span, silences, _refusal)
        self._link = None
        return None
