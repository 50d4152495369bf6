"""ModelScope on loopback. Its routes go by the names of the Hub's, so that the same faults apply."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from mock_hub.hub import MockHub
from mock_hub.messages import Headers, Request, Response, data_response, json_response, redirect
from mock_hub.repo import Commit, Repo
from mock_hub.routes import Routes

SCOPE_TOKEN = "ms-mock-token-that-opens-every-repo"
CUT_AT = 3000
_API = re.compile(r"/api/v1/(?P<type>model|dataset)s/(?P<id>[^/]+/[^/]+)/repo(?P<listing>/files|/tree)?")
_GIT = re.compile(r"/(?:(?P<type>dataset)s/)?(?P<id>[^/]+/[^/]+)\.git/info/refs")


def _error(status: int, message: str, code: int | None = None) -> Response:
    return json_response({"Code": code or status, "Success": False, "Message": message, "Data": None}, status)


@dataclass
class _Routes(Routes):
    tells_commits: bool = True
    without_digest: set[str] = field(default_factory=set)

    def answer(self, request: Request) -> Response:
        if request.origin == "cdn":
            return self.cdn.answer(request)
        request.hub_target = request.target
        if not (match := _API.fullmatch(request.path) or _GIT.fullmatch(request.path)):
            return _error(404, "no such route")
        route = "revision" if match.re is _GIT else "tree" if match["listing"] else "resolve"
        request.routes, request.revision = (route,), request.query.get("Revision", "master")
        request.file = request.query.get("FilePath")
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", SCOPE_TOKEN):
            return _error(400, "the token is invalid", 10010103009)
        repo = self.repos.get((match["type"] or "model", unquote(match["id"]).lower()))
        if repo is None or (repo.private and not token):
            return _error(404, "not found")
        if route == "revision":
            return self._refs(request, repo)
        # A `Repo` calls its default branch main.
        commit = None if request.revision == "main" else repo.find(request.revision.replace("master", "main"))
        if commit is None and route == "tree" and not re.fullmatch("[0-9a-f]{40}", request.revision):
            return json_response({"Code": 200, "Success": True, "Message": "success", "Data": {"Files": None}})
        if commit is None:
            return _error(404, "not found")
        return self._listing(request, repo, commit) if route == "tree" else self._bytes(request, commit)

    def _refs(self, request: Request, repo: Repo) -> Response:
        if not (self.tells_commits and request.headers.get("User-Agent", "").startswith("git/")):
            return _error(403, "forbidden")
        names = {"heads/master" if name == "main" else f"tags/{name}": sha for name, sha in repo.refs.items()}
        lines = [f"{repo.head} HEAD\0multi_ack\n", *(f"{sha} refs/{name}\n" for name, sha in names.items())]
        packets = b"".join(b"%04x%s" % (len(line) + 4, line) for line in map(str.encode, lines))
        return data_response(200, b"001e# service=git-upload-pack\n0000" + packets + b"0000")

    def _listing(self, request: Request, repo: Repo, commit: Commit) -> Response:
        query = request.query
        root = f"{query.get('Root', '').strip('/')}/".lstrip("/")
        paths = sorted(entry["path"] for entry in commit.tree if entry["path"].startswith(root))
        if query.get("Recursive") != "True":
            paths = [path for path in paths if "/" not in path[len(root) :]]
        size = int(query.get("PageSize", 100)) if repo.type == "dataset" else CUT_AT
        start = (int(query.get("PageNumber", 1)) - 1) * size if repo.type == "dataset" else 0
        files = [self._item(repo, commit, path) for path in paths[start : start + size]]
        return json_response({"Code": 200, "Success": True, "Message": "success", "Data": {"Files": files or None}})

    def _item(self, repo: Repo, commit: Commit, path: str) -> dict[str, object]:
        item = {"Path": path, "Name": path.rpartition("/")[2], "Type": "tree", "Size": 0, "Sha256": "", "IsLFS": False}
        if blob := commit.files.get(path):
            while (parent := repo.commits.get(commit.parent or "")) and parent.files.get(path) is blob:
                commit = parent
            digest = "" if path in self.without_digest else blob.content.sha256
            item |= {"Type": "blob", "Size": blob.size, "Sha256": digest, "IsLFS": blob.lfs}
        return item | {"Revision": commit.sha, "CommittedDate": len(repo.log(commit))}

    def _bytes(self, request: Request, commit: Commit) -> Response:
        blob = request.blob = commit.files.get(request.file or "")
        if blob is None:
            return _error(500, "failed to get the file")
        if blob.lfs and not self.direct:
            return redirect(302, self.cdn.sign(blob, request))
        request.routes = ("resolve", "content")
        response = Response(200, Headers({"Content-Type": "application/octet-stream"}))
        response.set_file(blob.content, request.span(blob.size))
        response.status = 200 if response.status == 206 else response.status
        return response


class MockModelScope(MockHub):
    """A repo's `main` is served as `master`."""

    def __init__(self) -> None:
        super().__init__()
        self._routes = self._scope = _Routes("", CUT_AT, False, {})

    @property
    def tells_commits(self) -> bool:
        """False closes the git route."""
        return self._scope.tells_commits

    @tells_commits.setter
    def tells_commits(self, tells: bool) -> None:
        self._scope.tells_commits = tells

    @property
    def without_digest(self) -> set[str]:
        """Paths that are listed with none."""
        return self._scope.without_digest

    @property
    def env(self) -> dict[str, str]:
        """Without the second, the real client probes a cloud address."""
        return {"MODELSCOPE_ENDPOINT": self.url, "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}
