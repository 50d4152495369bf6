"""The second origin, which serves LFS files to whoever holds a signed URL."""

import hashlib
import hmac
import itertools
import secrets
import time
from urllib.parse import urlencode

from mock_hub.blob import Blob
from mock_hub.messages import Headers, Request, Response, cdn_error


class Cdn:
    def __init__(self) -> None:
        self.url = ""
        self._key = secrets.token_bytes(16)
        self._serials = itertools.count()
        self._blobs: dict[str, Blob] = {}

    def sign(self, blob: Blob, request: Request, file: str | None = None) -> str:
        """The URL notes its age, the route that gave it and the Range seen there. Only faults act on those."""
        path = f"/xet-bridge/{blob.xet_hash}"
        self._blobs[path] = blob
        claims = {
            "file": file or request.file,
            "via": request.routes[0],
            "revision": request.revision,
            "issued": time.monotonic(),
            "serial": next(self._serials),
            "range": request.headers.get("Range", ""),
            # Escapes that a client must pass on untouched, or the signature breaks.
            "response-content-disposition": "inline; filename*=UTF-8''file",
        }
        target = f"{path}?{urlencode(claims)}"
        return f"{self.url}{target}&Signature={self._signature(target)}"

    def answer(self, request: Request) -> Response:
        request.routes = ("content",)
        request.hub_target = request.target
        request.file = request.query.get("file")
        request.revision = request.query.get("revision")
        target, _, signature = request.target.rpartition("&Signature=")
        if signature != self._signature(target):
            return cdn_error(403, "Auth failed: invalid signature")
        blob = request.blob = self._blobs[request.path]
        headers = {"ETag": f'"{blob.xet_hash}"', "Accept-Ranges": "bytes", "Content-Type": "application/octet-stream"}
        response = Response(200, Headers(headers))
        response.set_file(blob.content, request.span(blob.size))
        return response

    def _signature(self, target: str) -> str:
        return hmac.new(self._key, target.encode(), hashlib.sha256).hexdigest()
