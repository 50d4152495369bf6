"""A registry that `ollama pull --insecure` accepts, with a hub's log and faults."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from mock_hub.blob import Blob
from mock_hub.content import InMemory
from mock_hub.hub import MockHub
from mock_hub.listener import HOST
from mock_hub.messages import Request, Response, data_response, json_response, redirect
from mock_hub.routes import Routes

_ROUTE = re.compile(r"/v2/(?P<id>[^/]+/[^/]+)/(?P<kind>manifests|blobs)/(?P<key>[^/]+)")


@dataclass
class _RegistryRoutes(Routes):
    manifests: dict[tuple[str, str], bytes] = field(default_factory=dict)
    blobs: dict[tuple[str, str], Blob] = field(default_factory=dict)

    def answer(self, request: Request) -> Response:
        match = _ROUTE.fullmatch(request.path)
        if request.origin == "cdn" or not match:
            return super().answer(request)
        key = match["id"], match["key"]
        if match["kind"] == "manifests":
            request.routes, request.revision = ("revision",), match["key"]
            return data_response(200, self.manifests[key]) if key in self.manifests else _unknown("MANIFEST")
        request.routes, request.file = ("resolve",), match["key"].replace(":", "-")
        if not (blob := self.blobs.get(key)):
            return _unknown("BLOB")
        if request.method == "HEAD":
            response = data_response(200, b"")
            response.set_file(blob.content, None)
            return response
        # Ollama takes a redirect for the CDN's only if it leads to another host name.
        return redirect(307, self.cdn.sign(blob, request).replace(HOST, "localhost", 1))


def _unknown(what: str) -> Response:
    return json_response({"errors": [{"code": f"{what}_UNKNOWN", "message": f"{what.lower()} unknown"}]}, 404)


class OllamaRegistry(MockHub):
    """In the log and for faults, a blob's file name is `sha256-<hex>`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._routes = self._registry = _RegistryRoutes("", 1000, False, {})

    @property
    def host(self) -> str:
        """What a model's name begins with."""
        return self.url.partition("://")[2]

    def add_model(self, id: str, tag: str, manifest: bytes, blobs: list[bytes]) -> None:
        self._registry.manifests[id, tag] = manifest
        for data in blobs:
            self._registry.blobs[id, f"sha256:{hashlib.sha256(data).hexdigest()}"] = Blob(InMemory(data), lfs=True)
