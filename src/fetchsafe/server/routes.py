"""The Hub's routes that downloaders use."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from fetchsafe.core.model import REPO_TYPES, RepoId
from fetchsafe.server import refusals
from fetchsafe.server.files import Proofs, send_file
from fetchsafe.server.snapshots import Snapshot, Snapshots

PAGE = 1000
# Without `siblings`, huggingface_hub asks for the tree. It would take a shortened list for the whole.
_MOST_SIBLINGS = 10_000

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Routes:
    """The handlers of the routes, which answer from one cache."""

    def __init__(self, snapshots: Snapshots, proofs: Proofs) -> None:
        self._snapshots, self._proofs = snapshots, proofs

    def table(self) -> list[web.RouteDef]:
        """The routes, in the order in which they are tried. That matters, because a repo id has one part or two."""
        kinds, revision = "{type:" + "|".join(REPO_TYPES) + "}s", "{revision:[^/]+}"
        api, resolve = f"/api/{kinds}/ID", f"ID/resolve/{revision}/{{path:.+}}"
        routes: list[tuple[Callable[[str, Handler], web.RouteDef], str, Handler]] = [
            (web.get, f"{api}/revision/{revision}", self._info),
            (web.get, f"{api}/tree/{revision}{{folder:(?:/.*)?}}", self._tree),
            (web.post, f"{api}/paths-info/{revision}", self._paths_info),
            (web.get, f"{api}/refs", self._refs),
            (web.get, f"{api}/auth-check", self._auth_check),
            (web.get, api, self._info),
            (web.get, f"/{kinds}/{resolve}", self._resolve),
            (web.get, f"/{resolve}", self._resolve),
        ]
        ids = "{id:[^/]+/[^/]+}", "{id:[^/]+}"
        return [route(path.replace("ID", id), handler) for route, path, handler in routes for id in ids]

    async def _snapshot(self, request: web.Request) -> Snapshot:
        revision = request.match_info.get("revision", "main")
        return await asyncio.to_thread(self._snapshots.find, _repo(request), revision)

    async def _resolve(self, request: web.Request) -> web.StreamResponse:
        return await send_file(request, await self._snapshot(request), request.match_info["path"], self._proofs)

    async def _info(self, request: web.Request) -> web.Response:
        snapshot = await self._snapshot(request)
        info: dict[str, Any] = {"id": snapshot.repo.id, "sha": snapshot.commit, "tags": []}
        info["private"] = snapshot.is_private
        if snapshot.is_listed and len(snapshot.entries) <= _MOST_SIBLINGS:
            tree, with_sizes = snapshot.tree(is_whole_repo=True), _is_set(request, "blobs")
            info["siblings"] = [tree.sibling(path, with_sizes=with_sizes) for path in snapshot.entries]
        return web.json_response(info)

    async def _tree(self, request: web.Request) -> web.Response:
        skip, limit = _number(request, "cursor", 0), min(_number(request, "limit", PAGE) or PAGE, PAGE)
        snapshot, folder = await self._snapshot(request), request.match_info["folder"].strip("/")
        tree = await asyncio.to_thread(snapshot.tree, is_whole_repo=not folder)
        if not tree.has_folder(folder):
            raise refusals.not_in_repo(f"folder {folder}", snapshot.commit)
        items, has_more = tree.page(folder, skip, limit, recursive=_is_set(request, "recursive"))
        link = {"Link": f'<{request.url.update_query(cursor=skip + limit)}>; rel="next"'} if has_more else {}
        return web.json_response(items, headers=link)

    async def _paths_info(self, request: web.Request) -> web.Response:
        paths = await _asked_paths(request)
        tree = await asyncio.to_thread((await self._snapshot(request)).tree, is_whole_repo=False)
        return web.json_response([tree.item(path) for path in paths if path in tree])

    async def _refs(self, request: web.Request) -> web.Response:
        """Every ref is listed as a branch, since a cache does not tell tags from branches."""
        refs = await asyncio.to_thread(self._snapshots.refs, _repo(request))
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
            for name, commit in refs.items()
            if not name.startswith("refs/")
        ]
        return web.json_response({"branches": branches, "tags": [], "converts": [], "pullRequests": []})

    async def _auth_check(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._snapshots.refs, _repo(request))
        return web.Response(text="OK")


def _repo(request: web.Request) -> RepoId:
    return RepoId(request.match_info["id"], request.match_info.get("type", "model"))


def _is_set(request: web.Request, name: str) -> bool:
    return request.query.get(name, "").lower() in ("1", "true")


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch("[0-9]{1,12}", text):
        raise refusals.bad_request(f"{name} must be a whole number")
    return int(text)


async def _asked_paths(request: web.Request) -> list[str]:
    """The paths of a paths-info request. huggingface_hub sends a form, and huggingface.js sends JSON."""
    try:
        if request.content_type == "application/json":
            paths = (await request.json())["paths"]
        elif request.content_type == "application/x-www-form-urlencoded":
            paths = (await request.post()).getall("paths", [])
        else:
            paths = None
    except (ValueError, TypeError, LookupError, RecursionError):
        paths = None
    if not (isinstance(paths, list) and len(paths) <= PAGE and all(isinstance(path, str) for path in paths)):
        raise refusals.bad_request(f"send up to {PAGE:,} paths, as a form or as JSON")
    return paths
