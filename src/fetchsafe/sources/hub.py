"""The endpoint's two listing routes: a revision's commit, and that commit's files."""

import json
import time
from dataclasses import dataclass
from random import Random
from typing import Any
from urllib.parse import quote

import httpx

from fetchsafe.core.errors import ListingError
from fetchsafe.core.faults import PATIENCE, Backoff, Fault
from fetchsafe.core.model import Digest, Entry, Manifest, RepoId, is_hash
from fetchsafe.core.units import MIB, counted, human_duration
from fetchsafe.formats.standins import identify
from fetchsafe.http.pipes import Watch
from fetchsafe.names.paths import is_reserved, refuse_unsafe
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.sources.refusals import gated, refusal
from fetchsafe.sources.site import Site

LARGEST_PAGE = 64 * MIB
LARGEST_FILE = 2**50
_FULL_PAGE = 1000
_MOST_NAMED = 3
_FIRST_SILENCE = 10.0
_CHECK_ENDPOINT = "check --endpoint and any proxy"
_UNREACHABLE_HINT = "check the network, or list from a mirror with --endpoint URL (its digests are then taken on trust)"


@dataclass(frozen=True)
class Pin:
    commit: str
    restricted: bool = False
    """Gated or private: no mirror can have it."""
    some_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listing:
    manifest: Manifest
    masked: dict[str, int]
    """Sizes of the files whose digests the Hub withholds."""


class Hub:
    def __init__(self, site: Site, monitor: Monitor, timeout: float) -> None:
        self.site = site
        self._monitor = monitor
        self._timeout = timeout

    def pin(self, repo: RepoId, revision: str, patience: float = PATIENCE) -> Pin:
        info, _ = self._json(self._url(repo, "revision", revision), repo, revision, dict, patience)
        commit = info.get("sha")
        if not is_hash(commit) or (is_hash(revision) and commit != revision):
            raise _incomplete(repo, f"the endpoint names no commit, or another one, for {revision!r}")
        siblings = info.get("siblings")
        names = [item.get("rfilename") for item in siblings if isinstance(item, dict)] if type(siblings) is list else []
        return Pin(commit, bool(info.get("gated") or info.get("private")), tuple(n for n in names if type(n) is str))

    def listing(self, repo: RepoId, pin: Pin, ref: str | None = None, patience: float = PATIENCE) -> Listing:
        """`ref` stands in for the commit at endpoints that know branches only."""
        first = self._url(repo, "tree", ref or pin.commit).copy_with(query=b"recursive=true&expand=false")
        entries: dict[str, Entry] = {}
        masked: dict[str, int] = {}
        seen: set[str] = set()
        queries = {first.query}
        url = first
        while True:
            page, links = self._json(url, repo, pin.commit, list, patience)
            for item in page:
                path = _read_item(item, repo, entries, masked)
                if path in seen:
                    raise _incomplete(repo, f"the endpoint repeats a page of it, or lists {path!r} twice")
                seen.add(path)
            if "next" not in links:
                break
            # Mirrors pass on links that name the origin. Only the cursor is taken, so the token stays here.
            query = links["next"]["url"].partition("?")[2].encode("ascii", "replace")
            if query in queries or not page:
                raise _incomplete(repo, "the endpoint's pages lead nowhere or in a circle")
            queries.add(query)
            try:
                url = first.copy_with(query=query)
            except httpx.InvalidURL:
                raise _incomplete(repo, "the link to its next page is invalid") from None
        refuse_unsafe([*entries, *masked])
        # A proxy that strips the Link header would otherwise pass off page one as the whole.
        if unlisted := next((name for name in pin.some_files if name not in seen), None):
            raise _incomplete(repo, f"the repo has {unlisted!r}, and the listing lacks it")
        if url == first and len(page) == _FULL_PAGE and self._loses_links(first, repo, pin.commit, patience):
            raise _incomplete(repo, "its first page is full, and the link to the next one is lost on the way")
        reserved = sorted(filter(is_reserved, [*entries, *masked]))
        for path in reserved:
            entries.pop(path, None)
            masked.pop(path, None)
        if reserved:
            more = f" and {counted(len(reserved) - _MOST_NAMED, 'more file')}" if reserved[_MOST_NAMED:] else ""
            why = "fetchsafe and hf keep their own notes under .fetchsafe/ and .cache/huggingface/"
            self._monitor.say_once("warning", f"{repo}: leaving out {', '.join(reserved[:_MOST_NAMED])}{more}: {why}")
        return Listing(Manifest(repo, pin.commit, entries, whole=not (masked or reserved)), masked)

    def gated(self, repo: RepoId) -> Fault:
        return gated(self.site, repo)

    def _loses_links(self, first: httpx.URL, repo: RepoId, commit: str, patience: float) -> bool:
        """The Hub cuts `siblings` too, so it cannot vouch for a full page. A shorter page has to link to the rest."""
        try:
            page, links = self._json(first.copy_add_param("limit", _FULL_PAGE // 2), repo, commit, list, patience)
        except Fault as fault:
            if fault.final:
                return False  # an endpoint that knows no limit
            raise
        return len(page) < _FULL_PAGE and "next" not in links

    def _url(self, repo: RepoId, route: str, revision: str) -> httpx.URL:
        return httpx.URL(f"{self.site.base}/api/{repo.type}s/{quote(repo.id)}/{route}/{quote(revision, safe='')}")

    def _json(self, url: httpx.URL, repo: RepoId, revision: str, shape: type, patience: float) -> tuple[Any, Any]:
        backoff, jitter = Backoff(), Random()
        while True:
            began = time.monotonic()
            silence = min(_FIRST_SILENCE, self._timeout, patience) * 2**backoff.failures
            if not self.site.has_answered:
                silence = min(silence, max(patience - backoff.spent, 1))
            try:
                return self._try(url, repo, revision, shape, Watch(self._monitor.check, min(silence, 120)))
            except Fault as fault:
                now = time.monotonic()
                backoff.fail(now, now - began, fault.wait, jitter)
                if self.site.has_answered:
                    spent = backoff.exhausted(patience) or (patience < PATIENCE and backoff.spent > patience)
                else:
                    # A refused connection or an unknown name will not change in half a minute.
                    spent = backoff.spent > (patience if fault.kind == "stalled" else patience / 6)
                if fault.final:
                    raise
                if spent:
                    verb = "cannot list files" if self.site.has_answered else "cannot reach the endpoint"
                    raise Fault(fault.kind, f"{verb}: {fault.detail}", hint=fault.hint or _UNREACHABLE_HINT) from None
                pause = backoff.not_before - now
                message = f"{fault.detail}; trying again in {human_duration(pause)}"
                self._monitor.say("wait" if fault.slows_everyone else "retry", message)
                self._monitor.sleep(pause)

    def _try(self, url: httpx.URL, repo: RepoId, revision: str, shape: type, watch: Watch) -> tuple[Any, Any]:
        response = self.site.get(url, watch, {"Accept-Encoding": "gzip"})
        if response.status_code != 200:
            raise refusal(response, self.site, repo, revision)
        body = bytearray()
        try:
            if url.scheme == "https" and response.url.scheme != "https":
                detail = "the listing was redirected to plain HTTP, where it could be forged"
                raise Fault("server", detail, hint=_CHECK_ENDPOINT, final=True)
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > LARGEST_PAGE:
                    detail = "a page of the listing is over 64 MiB"
                    raise Fault("listing", detail, hint=_CHECK_ENDPOINT, final=True, error=ListingError)
            value = json.loads(body)
        except (httpx.DecodingError, ValueError, RecursionError):
            value = None
        finally:
            response.close()
        if not isinstance(value, shape) or (isinstance(value, dict) and set(value) == {"error"}):
            stand_in = identify(bytes(body[:4096]), len(body))
            what = self.site.redact(stand_in.detail) if stand_in else "broken or unexpected JSON"
            raise Fault("server", f"{url.host} sent {what} instead of the listing")
        return value, response.links


def _read_item(item: Any, repo: RepoId, entries: dict[str, Entry], masked: dict[str, int]) -> str:
    if not isinstance(item, dict) or not isinstance(path := item.get("path"), str):
        raise _incomplete(repo, "an entry has no name")
    if item.get("type") == "directory":
        return path
    lfs = item.get("lfs")
    facts = lfs if isinstance(lfs, dict) else item
    size, digest = facts.get("size", item.get("size")), facts.get("oid")
    if item.get("type") != "file" or type(size) is not int or not 0 <= size <= LARGEST_FILE:
        raise _incomplete(repo, f"the entry {path!r} has no valid type or size")
    if isinstance(digest, str) and set(digest) == {"*"}:
        masked[path] = size
        return path
    try:
        parsed = Digest.of(digest, lfs=facts is lfs)
    except ValueError:
        raise _incomplete(repo, f"it has no digest for {path!r}") from None
    pointer_id, xet_hash = (item.get("oid"), item.get("xetHash")) if parsed.is_lfs else (None, None)
    entries[path] = Entry(path, size, parsed, _hash_or_none(pointer_id), _hash_or_none(xet_hash))
    return path


def _hash_or_none(value: Any) -> str | None:
    return value if is_hash(value) else None


def _incomplete(repo: RepoId, why: str) -> ListingError:
    hint = "list from another --endpoint; --mirror URL can still supply the bytes"
    return ListingError(f"the listing of {repo} is unusable or incomplete: {why}", hint)
