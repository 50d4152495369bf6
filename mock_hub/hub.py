"""The object that a test holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mock_hub import tls
from mock_hub.connection import Connection
from mock_hub.content import Source
from mock_hub.listener import HOST, Listener
from mock_hub.log import Log
from mock_hub.repo import Repo
from mock_hub.routes import Routes
from mock_hub.rules import Fault, Rule, Rulebook


class MockHub:
    def __init__(
        self,
        *,
        tls: bool = False,
        direct: bool = False,
        prefix: str = "",
        page_size: int = 1000,
        mirror_of: MockHub | None = None,
        port: int = 0,
        send_buffer: int | None = 128 * 1024,
    ) -> None:
        self.log = Log()
        self._tls = tls
        self._send_buffer = send_buffer
        self._ports = {"hub": port, "cdn": 0}
        self._listeners: list[Listener] = []
        self._rulebook = Rulebook()
        self._routes: Routes = Routes(
            prefix=f"/{prefix.strip('/')}".rstrip("/"),
            page_size=page_size,
            direct=direct,
            repos=mirror_of._routes.repos if mirror_of else {},
        )

    def start(self) -> MockHub:
        """Listen; after a `stop`, on the same ports again."""
        context = tls.server_context() if self._tls else None
        for origin, port in self._ports.items():
            listener = Listener(origin, port, self._serve, context, self._send_buffer)
            self._listeners.append(listener)
            self._ports[origin] = listener.port
        scheme = "https" if self._tls else "http"
        self._routes.url = f"{scheme}://{HOST}:{self._ports['hub']}{self._routes.prefix}"
        # Another host name, since huggingface_hub 1.x takes any port of the endpoint's host for the Hub itself.
        self._routes.cdn.url = f"{scheme}://localhost:{self._ports['cdn']}"
        return self

    def stop(self) -> None:
        while self._listeners:
            self._listeners.pop().stop()

    def __enter__(self) -> MockHub:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return self._routes.url

    @property
    def cdn_url(self) -> str:
        return self._routes.cdn.url

    @property
    def ca_file(self) -> Path:
        return tls.ca_file()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a client here."""
        return {"HF_ENDPOINT": self.url} | ({"SSL_CERT_FILE": str(self.ca_file)} if self._tls else {})

    @property
    def page_size(self) -> int:
        return self._routes.page_size

    @page_size.setter
    def page_size(self, entries: int) -> None:
        self._routes.page_size = entries

    @property
    def direct(self) -> bool:
        return self._routes.direct

    @direct.setter
    def direct(self, direct: bool) -> None:
        self._routes.direct = direct

    def add_repo(self, id: str, files: Mapping[str, Source], **options: Any) -> Repo:
        """Publish a repo with one commit on main. The options are those of `Repo`."""
        repo = Repo(id, **options)
        repo.commit(files)
        self._routes.repos[repo.type, id.lower()] = repo
        return repo

    def rename_repo(self, repo: Repo, new_id: str) -> None:
        self._routes.repos[repo.type, new_id.lower()] = repo
        repo.id = new_id

    def delete_repo(self, repo: Repo) -> None:
        for key in [key for key, known in self._routes.repos.items() if known is repo]:
            del self._routes.repos[key]

    def file_url(self, repo: Repo, path: str, revision: str = "main") -> str:
        kind = "" if repo.type == "model" else f"{repo.type}s/"
        return f"{self.url}/{kind}{repo.id}/resolve/{quote(revision, safe='')}/{quote(path)}"

    def inject(
        self,
        fault: Fault,
        *,
        route: str | Iterable[str] | None = None,
        file: str | None = None,
        method: str | None = None,
        times: int | None = None,
        every: int = 1,
        skip: int = 0,
    ) -> Rule:
        """Switch a fault on: of the requests in scope, spare `skip`, then strike each `every`th, `times` times."""
        routes = (route,) if isinstance(route, str) else tuple(route or fault.routes)
        rule = Rule(fault, routes, file, method, times, every, skip)
        self._rulebook.add(rule)
        return rule

    def heal(self) -> None:
        """Switch every fault off. Answers that are under way stay as they are."""
        self._rulebook.clear()

    def _serve(self, connection: Connection) -> None:
        self.log.count_connection(+1)
        try:
            while True:
                self._exchange(connection)
        finally:
            self.log.count_connection(-1)

    def _exchange(self, connection: Connection) -> None:
        request = connection.read_request()
        healthy = self._routes.answer(request)
        record = self.log.begin(request)
        try:
            response = self._rulebook.apply(request, healthy, record.faults)
            record.status, record.offset = response.status, response.offset
            connection.send(request, response, partial(self.log.count_bytes, record))
        finally:
            self.log.end(record)
