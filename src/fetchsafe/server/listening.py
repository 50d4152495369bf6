"""Listens, admits or refuses each request, and turns every failure into an answer."""

import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote

from aiohttp import web

from fetchsafe.core.errors import UsageError
from fetchsafe.core.units import KIB, MIB
from fetchsafe.server.access import Admission
from fetchsafe.server.files import Proofs
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.routes import Handler, Routes
from fetchsafe.server.snapshots import Snapshots

# Each request takes a socket and a file, and a process may usually have 1,024 open.
MOST_REQUESTS = 400
_LONGEST_LINE = 16 * KIB
_MOST_HEADERS = 64
_LARGEST_BODY = MIB
_LONGEST_IDLE = 30.0
_REPEAT_GAP = 60.0
_PLAIN_IN_HEADER = " /:,'=@()"

Log = Callable[[str, str], None]
"""Takes a message and a hint."""


class _Middleware:
    """Checks each request's key and the load on the server, and turns errors into responses."""

    def __init__(self, access: Admission, log: Log) -> None:
        self._access, self._log = access, log
        self._requests = 0
        self._logged: set[str] = set()
        self._logged_since = time.monotonic()

    async def answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._requests += 1
        try:
            self._access.require(request.headers.get("Authorization", ""), request.host)
            if self._requests > MOST_REQUESTS:
                raise Refusal(503, "Busy", f"over {MOST_REQUESTS} requests at once", headers={"Retry-After": "1"})
            return await handler(request)
        except Refusal as refusal:
            return self._refuse(refusal)
        except (web.HTTPException, ConnectionError):
            raise
        except OSError as error:
            message = f"the cache cannot be read: {error.strerror}"
            return self._refuse(Refusal(500, "Unreadable", message, f"check {error.filename or 'the disk'}"))
        except Exception as error:
            message = f"a fault in fetchsafe itself: {type(error).__name__}"
            return self._refuse(Refusal(500, "Internal", message, "please report it"))
        finally:
            self._requests -= 1

    def _refuse(self, refusal: Refusal) -> web.Response:
        if time.monotonic() - self._logged_since > _REPEAT_GAP:
            self._logged, self._logged_since = set(), time.monotonic()
        if refusal.hint and refusal.message not in self._logged:
            self._logged.add(refusal.message)
            self._log(refusal.message, refusal.hint)
        in_header = quote(refusal.message[:500], safe=_PLAIN_IN_HEADER, errors="replace")
        headers = refusal.headers | {"X-Error-Code": refusal.code, "X-Error-Message": in_header}
        return web.json_response({"error": refusal.message[:500]}, status=refusal.status, headers=headers)


@contextlib.asynccontextmanager
async def listening(
    cache_dir: str, host: str, port: int, access: Admission, tls: ssl.SSLContext | None, log: Log
) -> AsyncIterator[str]:
    """Serve for as long as the context lasts. Yields the server's URL."""
    middleware, proofs = _Middleware(access, log), Proofs()

    @web.middleware
    async def around_each(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await middleware.answer(request, handler)

    app = web.Application(middlewares=[around_each], client_max_size=_LARGEST_BODY)
    app.add_routes(Routes(Snapshots(cache_dir), proofs).table())
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=logging.Logger("silent", logging.CRITICAL + 1),  # it would quote malformed headers, the key's too
        max_line_size=_LONGEST_LINE,
        max_field_size=_LONGEST_LINE,
        max_headers=_MOST_HEADERS,
        auto_decompress=False,
        keepalive_timeout=_LONGEST_IDLE,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
        except (OSError, ValueError) as error:
            message = f"cannot listen on port {port} of {host}: {getattr(error, 'strerror', None) or error}"
            raise UsageError(message, "choose another --port or --host") from None
        yield f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        proofs.close()
