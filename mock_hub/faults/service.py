"""Refusals, limits, redirects, and a repo that changes under the client."""

import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from http.client import responses

from mock_hub.content import Source
from mock_hub.messages import Request, Response, cdn_error, hub_error, redirect
from mock_hub.repo import Repo
from mock_hub.rules import ROUTES, Fault, Stage


def status(
    code: int,
    *,
    retry_after: int | str | None = None,
    rate_limit_reset: int | None = None,
    error_code: str | None = None,
    message: str | None = None,
) -> Fault:
    """Answer with an error. `retry_after` is seconds or an HTTP date; `rate_limit_reset` adds a spent RateLimit."""
    text = message or responses.get(code, "Error")

    def strike(request: Request, response: Response) -> Response:
        refusal = cdn_error(code, text) if request.origin == "cdn" else hub_error(code, text, error_code)
        if retry_after is not None:
            refusal.headers["Retry-After"] = str(retry_after)
        if rate_limit_reset is not None:
            refusal.headers["RateLimit"] = f'"{_bucket(request)}";r=0;t={rate_limit_reset}'
        return refusal

    return Fault("status", Stage.REPLACE, strike, ROUTES)


def _bucket(request: Request) -> str:
    return "api" if request.file is None else "resolvers"


def rate_limit(quota: int, window: float) -> Fault:
    """Allow so many requests in each fixed window of seconds, and answer 429 to the rest."""
    lock = threading.Lock()
    window_end = -math.inf
    used = 0

    def strike(request: Request, response: Response) -> Response:
        nonlocal window_end, used
        with lock:
            now = time.monotonic()
            if now >= window_end:
                window_end, used = now + window, 0
            used += 1
            left, reset = quota - used, math.ceil(window_end - now)
        if left < 0:
            response = hub_error(429, "Too Many Requests")
        response.headers["RateLimit"] = f'"{_bucket(request)}";r={max(left, 0)};t={reset}'
        response.headers["RateLimit-Policy"] = f'"fixed window";"{_bucket(request)}";q={quota};w={math.ceil(window)}'
        return response

    return Fault("rate_limit", Stage.REPLACE, strike, ("resolve",))


def _cdn_refuses(name: str, code: int, message: str, when: Callable[[Request, Response], bool]) -> Fault:
    return Fault(
        name,
        Stage.REPLACE,
        lambda request, response: cdn_error(code, message),
        applies=lambda request, response: (
            request.origin == "cdn" and response.status != 403 and when(request, response)
        ),
    )


def expire_urls(*, seconds: float = math.inf, uses: float = math.inf) -> Fault:
    """Answer 403 to a signed URL that is too old, or has been used so many times."""
    used: Counter[str] = Counter()

    def has_expired(request: Request, response: Response) -> bool:
        used[request.target] += 1
        return used[request.target] > uses or time.monotonic() - float(request.query["issued"]) > seconds

    return _cdn_refuses("expire_urls", 403, "Request has expired", has_expired)


def bind_range(*, always: bool = False) -> Fault:
    """A URL that was resolved with a Range serves only that one. If `always`, one resolved without serves none."""

    def differs(request: Request, response: Response) -> bool:
        signed = request.query.get("range", "")
        return bool(signed or always) and signed != request.headers.get("Range", "")

    return _cdn_refuses("bind_range", 403, "Auth failed: invalid range", differs)


def cdn_refusal(code: int = 400, *, longer_than: int = -1) -> Fault:
    """The CDN refuses however fresh the URL: every request, or those for more than so many bytes."""
    return _cdn_refuses("cdn_refusal", code, responses[code], lambda _, response: response.length > longer_than)


def redirect_to(endpoint: str, code: int = 307) -> Fault:
    """Send the client to the same place on another endpoint, with no metadata. A hub's own URL makes a loop."""
    return Fault(
        "redirect_to",
        Stage.REPLACE,
        lambda request, _: redirect(code, endpoint + request.hub_target),
        ("resolve",),
        applies=lambda request, _: request.origin == "hub",
    )


def commit_gone() -> Fault:
    """Know branches but no commit hash, like a mirror that lags, or a repo that was squashed."""
    return Fault(
        "commit_gone",
        Stage.REPLACE,
        lambda request, _: hub_error(404, f"Invalid rev id: {request.revision}", "RevisionNotFound"),
        ROUTES,
        applies=lambda request, _: (
            request.origin == "hub" and bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", request.revision or ""))
        ),
    )


def move_branch(
    repo: Repo, changes: Mapping[str, Source | None], *, branch: str = "main", squash: bool = False
) -> Fault:
    """Commit, once, just after a request is answered. With `squash` the former head is gone."""
    unspent = threading.Lock()

    def strike(request: Request, response: Response) -> None:
        if unspent.acquire(blocking=False):
            former = repo[branch].sha
            repo.commit(changes, branch=branch)
            if squash:
                repo.forget(former)

    return Fault("move_branch", Stage.DELAY, strike, ROUTES, applies=lambda request, _: not unspent.locked())


def call(function: Callable[[Request, Response], Response | None]) -> Fault:
    """Run a function of your own, which may change the response or return another."""
    return Fault("call", Stage.RESHAPE, function, ROUTES)
