"""Registries that speak Ollama's protocol, at `ollama://HOST`. They serve bytes by digest, and never get a token."""

import contextlib
import ipaddress
from urllib.parse import quote, urlsplit

from fetchsafe.core.errors import AccessError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.http.client import skim
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import ByteSource, Reply, Silences
from fetchsafe.sources.replies import cdn_refusal, common_refusal, describe, open_reply, range_headers
from fetchsafe.sources.site import Network, Site

_BY_HAND = "move the damaged blob out of blobs/, and then pull or create the model again with ollama"


def base_url(address: str) -> str:
    """A manifest does not tell whether its pull was insecure. A private address seldom has a certificate."""
    host, is_private = address.partition("://")[2], False
    with contextlib.suppress(ValueError):
        name = urlsplit(address).hostname or ""
        is_private = name == "localhost" or ipaddress.ip_address(name).is_private
    return f"{'http' if is_private else 'https'}://{host}"


class Blobs:
    """One model's blobs at one registry."""

    def __init__(self, site: Site, repo: RepoId) -> None:
        self.name, self._site, self._repo = site.base, site, repo

    @property
    def has_answered(self) -> bool:
        return self._site.has_answered

    def file(self, entry: Entry) -> "Blob | None":
        return Blob(self._site, self._repo, entry) if entry.digest.is_lfs else None


class Blob:
    """Every request begins at the registry, so a signed URL is never stale, nor bound to another range."""

    def __init__(self, site: Site, repo: RepoId, entry: Entry) -> None:
        self._site, self._repo, self._entry = site, repo, entry
        self._url = Url(f"{site.base}/v2/{quote(repo.id)}/blobs/{entry.digest}")

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        response = await self._site.request(self._url, silences.before_answer, range_headers(span))
        return await open_reply(self._site, response, self._entry, span, silences, self._refusal)

    async def _refusal(self, response: Response) -> Fault:
        await skim(response)
        if fault := common_refusal(response):
            return fault
        if not self._site.is_own(response.url):
            return cdn_refusal(response)
        answer = describe(response)
        if response.status_code in (401, 403):
            detail = f"{self._repo} needs a login that only Ollama has, or is not there ({answer})"
            return Fault("access", detail, hint=_BY_HAND, final=True, error=AccessError)
        detail = f"the registry does not have this blob of {self._repo} ({answer})"
        return Fault("not-found", detail, hint=_BY_HAND, final=True, error=NotFoundError)


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return Blobs(network.site(base_url(address)), repo)
