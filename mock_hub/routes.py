"""What a healthy Hub answers."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, unquote, urlencode

from mock_hub import access, lfs, listing
from mock_hub.cdn import Cdn
from mock_hub.messages import Headers, Request, Response, hub_error, json_response, redirect
from mock_hub.repo import Commit, Repo

_TYPE = r"(?P<type>model|dataset|space|kernel)s"
# Lazy, so that in `gpt2/resolve/main/x` the id is `gpt2`.
_ID = r"(?P<id>[^/]+(?:/[^/]+)??)"
_COMMITS_PER_PAGE = 50
_PATTERNS = (
    ("content", re.compile(rf"/api/resolve-cache/{_TYPE}/(?P<id>[^/]+/[^/]+)/(?P<revision>[^/]+)/(?P<path>.+)")),
    ("tree", re.compile(rf"/api/{_TYPE}/{_ID}/tree/(?P<revision>[^/]+)(?:/(?P<path>.*))?")),
    ("paths-info", re.compile(rf"/api/{_TYPE}/{_ID}/paths-info/(?P<revision>[^/]+)")),
    ("treesize", re.compile(rf"/api/{_TYPE}/{_ID}/treesize/(?P<revision>[^/]+)")),
    ("commits", re.compile(rf"/api/{_TYPE}/{_ID}/commits/(?P<revision>[^/]+)")),
    ("refs", re.compile(rf"/api/{_TYPE}/(?P<id>[^/]+/[^/]+)/refs(?P<revision>)")),
    ("revision", re.compile(rf"/api/{_TYPE}/{_ID}(?:/revision/(?P<revision>[^/]+))?")),
    ("batch", re.compile(rf"/(?:{_TYPE}/)?{_ID}\.git/info/lfs/objects/batch(?P<revision>)")),
    ("resolve", re.compile(rf"/(?:{_TYPE}/)?{_ID}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")),
)


@dataclass
class Routes:
    prefix: str
    page_size: int
    direct: bool
    repos: dict[tuple[str, str], Repo]
    """By type and lower-case id. A renamed repo stays here under its former ids too."""
    url: str = ""
    cdn: Cdn = field(default_factory=Cdn)

    def answer(self, request: Request) -> Response:
        if request.origin == "cdn":
            return self.cdn.answer(request)
        if request.path.startswith(f"{self.prefix}/"):
            request.hub_target = request.target.removeprefix(self.prefix)
            for route, pattern in _PATTERNS:
                if match := pattern.fullmatch(request.path, len(self.prefix)):
                    return self._answer_route(request, route, match)
        return hub_error(404, "No such route")

    def _answer_route(self, request: Request, route: str, match: re.Match[str]) -> Response:
        path = unquote(match.groupdict().get("path") or "")
        request.routes = (route,)
        request.revision = unquote(match["revision"] or "main")
        if route in ("resolve", "content"):
            request.file = path

        if refusal := access.refuse_token(request):
            return refusal
        repo = self.repos.get((match["type"] or "model", match["id"].lower()))
        if repo is None:
            return access.not_found(request)
        if refusal := access.refuse_listing(request, repo):
            return refusal
        if repo.id.lower() != match["id"].lower():
            return redirect(307, request.target[: match.start("id")] + repo.id + request.target[match.end("id") :])
        if route == "batch":
            return access.refuse_files(request, repo) or lfs.answer_batch(request, repo, self.cdn)
        commit = repo.find(request.revision)
        if commit is None:
            return hub_error(404, f"Invalid rev id: {quote(request.revision)}", "RevisionNotFound")

        if route == "revision":
            blobs = request.query.get("blobs", "").lower() in ("true", "1")
            return json_response(listing.revision_document(repo, commit, self.page_size, blobs=blobs))
        if route == "treesize":
            return json_response({"path": "/", "size": sum(blob.size for blob in commit.files.values())})
        if route == "commits":
            return json_response([{"id": sha} for sha in repo.log(commit)[:_COMMITS_PER_PAGE]])
        if route == "refs":
            refs = [{"name": name, "targetCommit": sha} for name, sha in repo.refs.items()]
            branches = [ref for ref in refs if ref["name"] in repo.branches]
            return json_response({"branches": branches, "tags": [ref for ref in refs if ref not in branches]})
        if route == "tree":
            return self._tree(request, repo, commit, path.strip("/"))
        if route == "paths-info":
            return self._paths_info(request, repo, commit)
        return access.refuse_files(request, repo) or self._file(request, repo, commit, path)

    def _paths_info(self, request: Request, repo: Repo, commit: Commit) -> Response:
        if request.method != "POST":
            return hub_error(405, "Method not allowed")
        paths = set(parse_qs(request.body.decode()).get("paths", ()))
        entries = [entry for entry in commit.tree if entry["path"] in paths]
        return json_response([*map(listing.masked, entries)] if access.refuse_files(request, repo) else entries)

    def _tree(self, request: Request, repo: Repo, commit: Commit, folder: str) -> Response:
        recursive = request.query.get("recursive", "").lower() in ("true", "1")
        entries = listing.entries_under(commit, folder, recursive=recursive)
        if folder and not entries:
            return hub_error(404, "Entry not found", "EntryNotFound")
        cursor, limit = request.query.get("cursor", "0"), request.query.get("limit", str(self.page_size))
        if not (cursor.isdecimal() and limit.isdecimal()):
            return hub_error(400, "Invalid cursor or limit")
        stop = int(cursor) + min(int(limit), self.page_size)
        page = entries[int(cursor) : stop]
        if access.refuse_files(request, repo):
            page = [listing.masked(entry) for entry in page]
        response = json_response(page)
        if stop < len(entries):
            query = urlencode({**request.query, "cursor": stop})
            response.headers["Link"] = f'<{self.url}{request.path.removeprefix(self.prefix)}?{query}>; rel="next"'
        return response

    def _file(self, request: Request, repo: Repo, commit: Commit, path: str) -> Response:
        headers = {"X-Repo-Commit": commit.sha}
        blob = request.blob = commit.files.get(path)
        if blob is None:
            response = hub_error(404, "Entry not found", "EntryNotFound")
            response.headers.update(headers)
            return response

        headers["Accept-Ranges"] = "bytes"
        if "resolve" in request.routes:
            linked = {**headers, "X-Linked-Etag": f'"{blob.etag}"'}
            if blob.lfs and not self.direct:
                linked |= {"X-Linked-Size": str(blob.size), "X-Xet-Hash": blob.xet_hash}
                return redirect(302, self.cdn.sign(blob, request), linked)
            if not (self.direct or repo.private or repo.gated or "/" not in repo.id or blob.size == 0):
                location = f"{self.prefix}/api/resolve-cache/{repo.type}s/{repo.id}/{commit.sha}/{quote(path)}"
                return redirect(307, f"{location}?etag=%22{blob.etag}%22", linked)
            request.routes = ("resolve", "content")

        headers["ETag"] = f'"{blob.etag}"'
        headers["Content-Type"] = "application/octet-stream" if blob.lfs else "text/plain; charset=utf-8"
        response = Response(200, Headers(headers))
        response.set_file(blob.content, request.span(blob.size))
        return response
