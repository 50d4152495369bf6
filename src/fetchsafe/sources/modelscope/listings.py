"""ModelScope as a registry. Its git route tells a revision's commit; without that, the listing is the pin."""

import hashlib
import re
from functools import partial
from urllib.parse import quote

import httpx

from fetchsafe.core.errors import ListingError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId, is_hash, is_listing_pin, listing_pin
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.api_calls import ApiCalls, Question
from fetchsafe.sources.hub.tree import Tree
from fetchsafe.sources.modelscope.access import CHECK_ENDPOINT, no_revision, refusal
from fetchsafe.sources.modelscope.folders import Folders, Item
from fetchsafe.sources.protocols import Listing, Patience, Pin, Subset
from fetchsafe.sources.site import Site

_REF = re.compile(rb"([0-9a-f]{40}) refs/(heads|tags)/([^\s\0]+)")
_OF_NO_BYTES = hashlib.sha256().hexdigest()
_AS_GIT = {"User-Agent": "git/2.43.0 (fetchsafe)"}


class ScopeRegistry:
    """Always lists a repo whole."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self.name = site.base
        self._site, self._monitor, self._calls = site, monitor, ApiCalls(site, settings, monitor)
        self._listed_to_pin: Listing | None = None

    async def pin(self, repo: RepoId, revision: str, patience: Patience) -> Pin:
        if is_listing_pin(revision):
            raise no_revision(repo, revision)
        if is_hash(revision):
            await self._folders(repo, revision, patience).page("", recursive=False)
            return Pin(revision, revision)
        if refs := await self._refs(repo, patience):
            name = revision.removeprefix("refs/heads/").removeprefix("refs/tags/")
            if not (commit := refs.get(f"heads/{name}") or refs.get(f"tags/{name}^{{}}") or refs.get(f"tags/{name}")):
                raise no_revision(repo, revision)
            return Pin(commit, commit)
        self._listed_to_pin = await self._list(repo, revision, None, patience)
        return Pin(self._listed_to_pin.manifest.commit, revision)

    async def listing(self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None = None) -> Listing:
        known = self._listed_to_pin
        if known and (known.manifest.repo, known.manifest.commit) == (repo, pin.commit):
            return known
        return await self._list(repo, pin.ref, None if is_listing_pin(pin.commit) else pin.commit, patience)

    async def history(self, repo: RepoId, branch: str, patience: Patience) -> list[str]:
        """The commits that last changed a file at the top, the newest first, and then the tags."""
        items, _ = await self._folders(repo, branch, patience).page("", recursive=False)
        items.sort(key=lambda item: -date if type(date := item.get("CommittedDate")) is int else 0)
        tags = (commit for name, commit in (await self._refs(repo, patience)).items() if name.startswith("tags/"))
        return list(dict.fromkeys([*(item["Revision"] for item in items if is_hash(item.get("Revision"))), *tags]))

    def _folders(self, repo: RepoId, ref: str, patience: Patience) -> Folders:
        return Folders(self._site, repo, ref, partial(self._calls.ask, patience=patience))

    async def _list(self, repo: RepoId, ref: str, commit: str | None, patience: Patience) -> Listing:
        tree = Tree(repo)
        tree.add(list(map(_as_on_the_hub, await self._folders(repo, ref, patience).everything())))
        is_whole = not (tree.leave_out_reserved(self._monitor) or tree.masked)
        why_masked = None
        if tree.masked:
            detail = f"ModelScope gives no digest for {min(tree.masked)!r} of {repo}, so it cannot be verified"
            why_masked = Fault("listing", detail, hint="leave it out with --exclude", final=True, error=ListingError)
        manifest = Manifest(repo, commit or listing_pin(tree.entries), tree.entries, is_whole, frozenset(tree.masked))
        return Listing(manifest, frozenset(), tree.masked, why_masked)

    async def _refs(self, repo: RepoId, patience: Patience) -> dict[str, str]:
        """Commits by `heads/NAME` and `tags/NAME`. Empty if the route is closed, as it may be to a token."""

        async def closed(response: httpx.Response) -> Fault:
            fault = await refusal(self._site, repo, "", response)
            return fault if fault.slows_everyone else Fault("not-found", fault.detail, final=True)

        def parse(data: bytearray) -> dict[str, str]:
            lines = _REF.findall(data) if data.endswith(b"0000") else []
            return {(b"/".join(name)).decode("utf-8", "replace"): commit.decode("ascii") for commit, *name in lines}

        url = httpx.URL(f"{self._site.base}/{quote(repo.url_path)}.git/info/refs?service=git-upload-pack")
        question = Question(url, dict, closed, parse=parse, headers=_AS_GIT, hint=CHECK_ENDPOINT)
        try:
            return dict((await self._calls.ask(question, patience))[0])
        except Fault as fault:
            if fault.kind != "not-found":
                raise
            return {}


def _as_on_the_hub(item: Item) -> Item:
    """Every file has a plain SHA-256, as the Hub's LFS files do. An absent one is masked."""
    size, kind = item.get("Size"), item.get("Type")
    digest = str(item.get("Sha256") or (_OF_NO_BYTES if size == 0 else "*")).lower()
    kind = "directory" if kind == "tree" else "file" if kind == "blob" else None
    return {"path": item["Path"], "type": kind, "lfs": {"size": size, "oid": digest}}
