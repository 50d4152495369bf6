"""The Hugging Face Hub, and the mirrors and caches that speak its protocol."""

from fetchsafe.core.model import RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.hub.files import HubFiles
from fetchsafe.sources.hub.listings import HubRegistry
from fetchsafe.sources.network import Network
from fetchsafe.sources.protocols import ByteSource, Registry


def registry(network: Network, address: str, settings: Settings, monitor: Monitor) -> Registry:
    return HubRegistry(network.site(address, settings), settings, monitor)


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return HubFiles(network.site(address, token_from), repo, ref)
