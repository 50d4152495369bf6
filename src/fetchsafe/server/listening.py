"""Puts the server together and listens. Admits or refuses each request, and turns every failure into an answer."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from fetchsafe.core.errors import UsageError
from fetchsafe.core.units import KIB, MIB
from fetchsafe.runtime.settings import Settings
from fetchsafe.server.access import CALLER, NOBODY, Admission, RepoPatterns
from fetchsafe.server.activity import Activity
from fetchsafe.server.clients import busy_status
from fetchsafe.server.files import Files
from fetchsafe.server.locks import Locks
from fetchsafe.server.proofs import Proofs
from fetchsafe.server.pulls import Pulls
from fetchsafe.server.refusals import Busy, Refusal
from fetchsafe.server.room import Room
from fetchsafe.server.routes import Handler, Routes, json_response
from fetchsafe.server.snapshots import Snapshots
from fetchsafe.server.upstream import Revisions, Upstream

_LONGEST_LINE = 16 * KIB
_MOST_HEADERS = 64
_LARGEST_BODY = MIB
_LONGEST_IDLE = 30.0
_PLAIN_IN_HEADER = " /:,'=@()"
_HEALTH = "/healthz"


class Address(NamedTuple):
    """Where to listen."""

    host: str
    port: int
    tls: ssl.SSLContext | None = None


class Pulling(NamedTuple):
    """How to fetch what the cache lacks."""

    settings: Settings
    token_for: RepoPatterns
    max_size: int | None


@contextlib.asynccontextmanager
async def listening(
    cache_dir: str, address: Address, access: Admission, locks: Locks, pulling: Pulling | None, activity: Activity
) -> AsyncIterator[str]:
    """Serve for as long as the context lasts. Yields the server's URL."""
    async with contextlib.AsyncExitStack() as stack:
        cached, proofs = Snapshots(cache_dir), stack.enter_context(contextlib.closing(Proofs()))
        revisions = pulls = None
        if pulling:
            upstream = stack.enter_context(contextlib.closing(Upstream(pulling.settings, pulling.token_for)))
            revisions = stack.enter_context(contextlib.closing(Revisions(upstream, cached, activity)))
            room = Room(cache_dir, pulling.max_size, locks, activity)
            pulls = stack.enter_context(contextlib.closing(Pulls(upstream, revisions, room, activity)))
        routes = Routes(access, locks, revisions, cached, Files(proofs, pulls, activity))
        runner = _runner(routes, access, activity)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, port, tls = address
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
        except (OSError, ValueError) as error:
            message = f"cannot listen on port {port} of {host}: {getattr(error, 'strerror', None) or error}"
            raise UsageError(message, "choose another --port or --host") from None
        yield f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


def _runner(routes: Routes, access: Admission, activity: Activity) -> web.AppRunner:
    @web.middleware
    async def around_each(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await _answer(request, handler, access)
        except Refusal as refusal:
            activity.refusal(request, refusal)
            return _as_response(refusal)

    app = web.Application(middlewares=[around_each], client_max_size=_LARGEST_BODY)
    app.add_routes([web.get(_HEALTH, _health), web.get("/metrics", partial(_metrics, activity)), *routes.table()])
    return web.AppRunner(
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


async def _answer(request: web.Request, handler: Handler, access: Admission) -> web.StreamResponse:
    """Raises Refusal for whatever goes wrong."""
    CALLER.set(NOBODY)
    if unknown := request.match_info.http_exception:  # before the key: hf tries some unknown routes without one
        raise Refusal(unknown.status, "NoRoute", "this server has only the Hub's routes for downloading")
    try:
        if request.path != _HEALTH:
            CALLER.set(access.admit(request.headers.get("Authorization", ""), request.host))
        return await handler(request)
    except Busy as busy:
        raise Refusal(busy_status(request), "Busy", str(busy), headers={"Retry-After": "1"}) from None
    except web.HTTPClientError as error:
        raise Refusal(error.status, "BadRequest", f"this server does not take that request: {error.reason}") from None
    except (Refusal, web.HTTPException, ConnectionError):
        raise
    except OSError as error:
        message = f"the cache cannot be read: {error.strerror}"
        raise Refusal(500, "Unreadable", message, f"check {error.filename or 'the disk'}") from None
    except Exception as error:
        message = f"a fault in fetchsafe itself: {type(error).__name__}"
        raise Refusal(500, "Internal", message, "please report it") from None


def _as_response(refusal: Refusal) -> web.Response:
    in_header = quote(refusal.message[:500], safe=_PLAIN_IN_HEADER, errors="replace")
    headers = refusal.headers | {"X-Error-Code": refusal.code, "X-Error-Message": in_header}
    return json_response({"error": refusal.message[:500]}, status=refusal.status, headers=headers)


async def _health(_: web.Request) -> web.Response:
    """The Hub is not asked: a server that is cut off from it still serves what it has."""
    return web.Response(text="OK")


async def _metrics(activity: Activity, request: web.Request) -> web.Response:
    encode, media_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(activity.registry), headers={"Content-Type": media_type})
