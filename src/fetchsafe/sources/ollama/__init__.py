"""Registries that speak Ollama's protocol, at `ollama://HOST`. They serve bytes by digest, and never get a token."""

from fetchsafe.core.model import RepoId
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.network import Network
from fetchsafe.sources.ollama.blobs import Blobs, base_url
from fetchsafe.sources.protocols import ByteSource


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return Blobs(network.site(base_url(address)), repo)
