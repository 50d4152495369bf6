"""Which server is ModelScope, which token it gets, and what its refusals mean."""

import contextlib
import json
import os

import httpx

from fetchsafe.core.errors import AccessError, ListingError, NotFoundError, UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId, is_hash
from fetchsafe.http.client import skim
from fetchsafe.http.proxies import PROXY_HINT
from fetchsafe.runtime.config import checked_url
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.hub.refusals import asked_wait
from fetchsafe.sources.network import Network
from fetchsafe.sources.site import Site

CHECK_ENDPOINT = "check the network, MODELSCOPE_ENDPOINT and any proxy"
_SITES = {"modelscope": "https://modelscope.cn", "modelscope-ai": "https://www.modelscope.ai"}
_TOKEN = "MODELSCOPE_API_TOKEN"
_BAD_TOKEN = 10010103009


def endpoint_of(address: str) -> str:
    """A variable takes the place of both sites. The second is the older client's."""
    for variable in ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"):
        if named := os.environ.get(variable, "").strip().strip("\"'"):
            try:
                return checked_url(named if "://" in named else f"https://{named}")
            except ValueError:
                raise UsageError(f"{variable} is not a URL", f"correct or unset {variable}") from None
    return _SITES[address.partition("://")[0]]


def site_for(network: Network, address: str, token_from: Settings | None) -> Site:
    """A token that was given as an argument is the Hub's, and never comes here."""
    is_anonymous = token_from is None or token_from.given_token is False
    return network.site_with(endpoint_of(address), None if is_anonymous else _read_token, cookie="m_session_id")


def _read_token() -> str | None:
    token = os.environ.get(_TOKEN, "").strip().lstrip("\ufeff")
    if not (token.isascii() and token.isprintable()) or " " in token or ";" in token:
        raise AccessError(f"{_TOKEN} holds characters that no token has", "copy it again")
    return token or None


async def refusal(site: Site, repo: RepoId, revision: str, response: httpx.Response) -> Fault:
    status, code, message = response.status_code, None, ""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        body = json.loads(await skim(response))
        code, message = body["Code"], site.redact(str(body["Message"]))[:200]
    answer = f"{response.url.netloc.decode('ascii')} answered HTTP {status}" + (f": {message}" if message else "")
    if code == _BAD_TOKEN:
        detail = f"ModelScope rejected the token as invalid or expired ({answer})"
        return Fault("bad-token", detail, hint=f"renew or unset {_TOKEN}", final=True, error=AccessError)
    if status in (408, 425, 429) or status >= 500:
        return Fault("rate-limited" if status == 429 else "server", answer, wait=asked_wait(response.headers))
    if status == 407:
        return Fault("proxy", "the proxy wants a user name and password", hint=PROXY_HINT, final=True)
    if status in (401, 403):
        hint = "check what the token's account may read" if site.has_token else f"set {_TOKEN}"
        return Fault("access", f"access to {repo} is denied ({answer})", hint=hint, final=True, error=AccessError)
    if status == 404 and is_hash(revision):
        return no_revision(repo, revision)
    if status == 404:
        detail = f"{repo} at {revision!r} was not found at {site.base}, or it is private"
        hint = f"check the name, --revision and {_TOKEN}; modelscope:// and modelscope-ai:// have different repos"
        return Fault("no-repo", detail, hint=hint, final=True, error=NotFoundError)
    return Fault("server", answer, hint=CHECK_ENDPOINT, final=True)


def no_revision(repo: RepoId, revision: str) -> Fault:
    hint = "check the name and --revision against the repo's page"
    return Fault("no-revision", f"{repo} has no revision {revision!r}", hint=hint, final=True, error=NotFoundError)


def incomplete(repo: RepoId, why: str) -> ListingError:
    hint = "try again later, or get the repo from the Hub"
    return ListingError(f"the file list of {repo} is unusable or incomplete: {why}", hint)
