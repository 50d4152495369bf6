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

_HUB_WINDOW = 300
# By bucket, and by whether the request has a token, which is taken for a free account's.
_HUB_QUOTAS = {("api", False): 500, ("api", True): 1000, ("resolvers", False): 3000, ("resolvers", True): 5000}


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


class _Window:
    """Allows so many requests in each fixed window of seconds, and answers 429 to the rest."""

    def __init__(self, quota: int, seconds: float, spent: int = 0) -> None:
        self._quota, self._seconds, self._spent = quota, seconds, spent
        self._lock = threading.Lock()
        self._end, self._used = -math.inf, 0

    def count(self, bucket: str, response: Response) -> Response:
        with self._lock:
            now = time.monotonic()
            if now >= self._end:
                self._end, self._used, self._spent = now + self._seconds, self._spent, 0
            self._used += 1
            left, reset = self._quota - self._used, math.ceil(self._end - now)
        if left < 0:
            response = hub_error(429, "Too Many Requests")
        response.headers["RateLimit"] = f'"{bucket}";r={max(left, 0)};t={reset}'
        policy = f'"fixed window";"{bucket}";q={self._quota};w={math.ceil(self._seconds)}'
        response.headers["RateLimit-Policy"] = policy
        return response


def rate_limit(quota: int, window: float) -> Fault:
    """Allow so many requests in each fixed window of seconds, and answer 429 to the rest."""
    allowance = _Window(quota, window)

    def strike(request: Request, response: Response) -> Response:
        return allowance.count(_bucket(request), response)

    return Fault("rate_limit", Stage.REPLACE, strike, ("resolve",))


def allowances(*, speed: float = 1, batch_counts_as: str = "api", spent: Mapping[str, int] | None = None) -> Fault:
    """The Hub's allowances, on a clock that runs `speed` times as fast. `spent` is used up before the first request."""
    windows = {
        (bucket, has_token): _Window(quota, _HUB_WINDOW / speed, (spent or {}).get(bucket, 0))
        for (bucket, has_token), quota in _HUB_QUOTAS.items()
    }

    def strike(request: Request, response: Response) -> Response:
        bucket = batch_counts_as if "batch" in request.routes else _bucket(request)
        return windows[bucket, "Authorization" in request.headers].count(bucket, response)

    return Fault("allowances", Stage.REPLACE, strike, tuple(route for route in ROUTES if route != "content"))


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
