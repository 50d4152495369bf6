"""ModelScope, at `modelscope://` and, for its international site, `modelscope-ai://`."""

from fetchsafe.core.model import RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.modelscope.access import site_for
from fetchsafe.sources.modelscope.files import Files
from fetchsafe.sources.modelscope.listings import ScopeRegistry
from fetchsafe.sources.network import Network
from fetchsafe.sources.protocols import ByteSource, Registry


def registry(network: Network, address: str, settings: Settings, monitor: Monitor) -> Registry:
    return ScopeRegistry(site_for(network, address, settings), settings, monitor)


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return Files(site_for(network, address, token_from), repo, ref)
