"""The kinds of source, by the scheme of their address. A new kind is one module and one line here."""

import importlib
from typing import Protocol, cast

from fetchsafe.core.model import RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import ByteSource, Registry
from fetchsafe.sources.site import Network

MODULES = {
    "http": "fetchsafe.sources.hub",
    "https": "fetchsafe.sources.hub",
    "ollama": "fetchsafe.sources.ollama",
    "modelscope": "fetchsafe.sources.modelscope",
    "modelscope-ai": "fetchsafe.sources.modelscope",
}


class SourceKind(Protocol):
    """What such a module provides. One that is no registry needs only `byte_source`."""

    def endpoint_of(self, address: str) -> str:
        """The URL of the server that an address stands for."""

    def registry(self, network: Network, address: str, settings: Settings, monitor: Monitor) -> Registry: ...

    def byte_source(
        self, network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None
    ) -> ByteSource:
        """`token_from` is given only where `address` is a registry, which then gets its own kind of token."""


def kind_of(address: str) -> SourceKind:
    return cast(SourceKind, importlib.import_module(MODULES[address.partition("://")[0].lower()]))
