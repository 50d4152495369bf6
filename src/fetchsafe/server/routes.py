"""The Hub's routes that downloaders use."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import REPO_TYPES, RepoId
from fetchsafe.names.reference import check_revision, is_repo_id
from fetchsafe.server import refusals
from fetchsafe.server.access import CALLER, Admission
from fetchsafe.server.clients import hf_major_version, kept_waiting
from fetchsafe.server.files import Files
from fetchsafe.server.locks import Locks
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot, Snapshots
from fetchsafe.server.upstream import Revisions

PAGE = 1000
# Without `siblings`, huggingface_hub asks for the tree. It would take a shortened list for the whole.
_MOST_SIBLINGS = 10_000
_TRUE = ("1", "true")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# As compact as the Hub's: hfd.sh without jq searches the text for `"type":"`.
json_response = partial(web.json_response, dumps=partial(json.dumps, separators=(",", ":")))


class Routes:
    """The handlers of the routes. A revision is looked up in the lock, or else at the Hub, or else in the cache."""

    def __init__(self, access: Admission, locks: Locks, hub: Revisions | None, cached: Snapshots, files: Files) -> None:
        self._access, self._locks, self._hub, self._cached, self._files = access, locks, hub, cached, files

    def table(self) -> list[web.RouteDef]:
        """The routes, in the order in which they are tried. That matters, because a repo id has one part or two."""
        kinds, revision = "{type:" + "|".join(REPO_TYPES) + "}s", "{revision:[^/]+}"
        api, resolve = f"/api/{kinds}/ID", f"ID/resolve/{revision}/{{path:.+}}"
        routes: list[tuple[Callable[[str, Handler], web.RouteDef], str, Handler]] = [
            (web.get, f"{api}/revision/{revision}", self._info),
            (web.get, f"{api}/tree/{revision}{{folder:(?:/.*)?}}", self._tree),
            (web.post, f"{api}/paths-info/{revision}", self._paths_info),
            (web.get, f"{api}/commits/{revision}", self._commits),
            (web.get, f"{api}/refs", self._refs),
            (web.get, f"{api}/auth-check", self._auth_check),
            (web.get, api, self._info),
            (web.get, f"/{kinds}/{resolve}", self._resolve),
            (web.get, f"/{resolve}", self._resolve),
        ]
        ids = "{id:[^/]+/[^/]+}", "{id:[^/]+}"
        of_repos = [route(path.replace("ID", id), handler) for route, path, handler in routes for id in ids]
        return [*of_repos, web.get(f"/api/{kinds}", self._repos)]

    def _repo(self, request: web.Request) -> RepoId:
        """Every route of a repo begins here. A refusal says nothing of whether the repo exists."""
        repo = RepoId(request.match_info["id"], request.match_info.get("type", "model"))
        if not is_repo_id(repo.id):
            raise Refusal(404, "RepoNotFound", f"this cache has no {repo.type} {repo.id}")
        if not self._access.may_see(CALLER.get(), repo):
            raise refusals.not_allowed(repo)
        return repo

    async def _snapshot(self, request: web.Request) -> Snapshot:
        repo, revision = self._repo(request), request.match_info.get("revision", "main")
        if locked := self._locks.of(repo):
            return locked.require(revision)
        if self._hub and _is_revision(revision):
            snapshot = await kept_waiting(request, self._hub.find(repo, revision))
            if (now := snapshot.renamed_to) and not self._access.may_see(CALLER.get(), now):
                raise refusals.not_allowed(repo, f"it is now {now}, which the key or --allow leaves out")
            return snapshot
        return await asyncio.to_thread(self._cached.find, repo, revision)

    async def _named_commits(self, request: web.Request) -> dict[str, str]:
        """The refs that are served. The Hub's other branches and tags are served too, to a client that names one."""
        if locked := self._locks.of(repo := self._repo(request)):
            return locked.refs
        if not self._hub:
            return await asyncio.to_thread(self._cached.refs, repo)
        main, refs = await self._snapshot(request), {}
        with contextlib.suppress(Refusal):
            refs = await asyncio.to_thread(self._cached.refs, repo)
        return refs | {"main": main.commit}

    async def _resolve(self, request: web.Request) -> web.StreamResponse:
        return await self._files.answer(request, await self._snapshot(request), request.match_info["path"])

    async def _repos(self, request: web.Request) -> web.Response:
        """What the cache or the lock has, and the caller may see. The Hub is not searched."""
        here = [*await asyncio.to_thread(self._cached.repos), *(locked.repo for locked in self._locks.all())]
        kind, caller = request.match_info["type"], CALLER.get()
        ids = sorted({repo.id for repo in here if repo.type == kind and self._access.may_see(caller, repo)})
        author, search = request.query.get("author", "").lower(), request.query.get("search", "").lower()
        ids = [id for id in ids if search in id.lower() and author in ("", id.lower().rpartition("/")[0])]
        return json_response([{"id": id} for id in ids[: _number(request, "limit", 0) or None]])

    async def _info(self, request: web.Request) -> web.Response:
        snapshot = await self._snapshot(request)
        info: dict[str, Any] = {"id": snapshot.repo.id, "sha": snapshot.commit, "tags": []}
        info["private"] = snapshot.file_list.private
        if snapshot.is_listed and len(snapshot.entries) <= _MOST_SIBLINGS:
            tree, with_sizes = snapshot.tree(is_whole_repo=True), _is_set(request, "blobs")
            info["siblings"] = [tree.sibling(path, with_sizes=with_sizes) for path in snapshot.entries]
        return json_response(info)

    async def _tree(self, request: web.Request) -> web.Response:
        skip, limit = _number(request, "cursor", 0), min(_number(request, "limit", PAGE) or PAGE, PAGE)
        snapshot, folder = await self._snapshot(request), request.match_info["folder"].strip("/")
        tree = await asyncio.to_thread(snapshot.tree, is_whole_repo=not folder)
        if not tree.has_folder(folder):
            raise snapshot.lacks(f"folder {folder}")
        items, has_more = tree.page(folder, skip, limit, recursive=_is_set(request, "recursive"))
        if snapshot.is_selection:
            _mark_as_selection(request, items)
        link = {"Link": f'<{request.url.update_query(cursor=skip + limit)}>; rel="next"'} if has_more else {}
        return json_response(_expanded(items, snapshot) if _is_set(request, "expand") else items, headers=link)

    async def _paths_info(self, request: web.Request) -> web.Response:
        paths, is_expanded = await _asked_paths(request)
        snapshot = await self._snapshot(request)
        tree = await asyncio.to_thread(snapshot.tree, is_whole_repo=False)
        items = [tree.item(path) for path in paths if path in tree]
        return json_response(_expanded(items, snapshot) if is_expanded else items)

    async def _commits(self, request: web.Request) -> web.Response:
        """A history of one commit, which HfFileSystem needs to describe a repo's root."""
        return json_response([_last_commit(await self._snapshot(request)) | {"message": "", "authors": []}])

    async def _refs(self, request: web.Request) -> web.Response:
        """Every ref is listed as a branch, since a cache does not tell tags from branches."""
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
            for name, commit in (await self._named_commits(request)).items()
            if not name.startswith("refs/")
        ]
        return json_response({"branches": branches, "tags": [], "converts": [], "pullRequests": []})

    async def _auth_check(self, request: web.Request) -> web.Response:
        await self._named_commits(request)
        return web.Response(text="OK")


def _is_revision(text: str) -> bool:
    with contextlib.suppress(UsageError):
        return check_revision(text) == text
    return False


def _last_commit(snapshot: Snapshot) -> dict[str, Any]:
    return {"id": snapshot.commit, "title": "", "date": snapshot.date}


def _expanded(items: list[dict[str, Any]], snapshot: Snapshot) -> list[dict[str, Any]]:
    """No history is kept, so the commit that is served stands for the last one that changed each file."""
    return [item | {"lastCommit": _last_commit(snapshot)} for item in items]


def _mark_as_selection(request: web.Request, items: list[dict[str, Any]]) -> None:
    """Keep clients from saving a part of a commit's file list for good, which would hide its other files from them.

    fetchsafe reads `selection`. huggingface_hub saves no list that has an invalid Xet hash.
    """
    files = [item for item in items if item["type"] == "file"]
    for item in files:
        item["selection"] = True
    if files and hf_major_version(request):
        min(files, key=lambda item: "lfs" in item)["xetHash"] = "*"


def _is_set(request: web.Request, name: str) -> bool:
    return request.query.get(name, "").lower() in _TRUE


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch("[0-9]{1,12}", text):
        raise refusals.bad_request(f"{name} must be a whole number")
    return int(text)


async def _asked_paths(request: web.Request) -> tuple[list[str], bool]:
    """The paths of a paths-info request, and its `expand`. huggingface_hub sends a form, and huggingface.js JSON."""
    paths = expand = None
    try:
        if request.content_type == "application/json":
            document = await request.json()
            paths, expand = document["paths"], document.get("expand")
        elif request.content_type == "application/x-www-form-urlencoded":
            form = await request.post()
            paths, expand = form.getall("paths", []), form.get("expand")
    except (ValueError, TypeError, LookupError, RecursionError):
        paths = None
    if not (isinstance(paths, list) and len(paths) <= PAGE and all(isinstance(path, str) for path in paths)):
        raise refusals.bad_request(f"send up to {PAGE:,} paths, as a form or as JSON")
    return paths, str(expand).lower() in _TRUE
