"""Resumable, verified downloads of Hugging Face repos. Everything public is named here."""

import importlib
from typing import TYPE_CHECKING

from fetchsafe.core.version import __version__

if TYPE_CHECKING:
    from fetchsafe.api import (
        aaudit,
        aget,
        arepair,
        audit,
        aupdate,
        averify,
        clean,
        explain,
        fleet,
        get,
        get_many,
        install,
        list_models,
        lock,
        repair,
        update,
        verify,
    )
    from fetchsafe.core.errors import (
        AccessError,
        BrokenUpstreamError,
        DiskError,
        FetchsafeError,
        IntegrityError,
        ListingError,
        NetworkError,
        NoSuchFileError,
        NotFoundError,
        UsageError,
    )
    from fetchsafe.core.report import (
        Check,
        Cleaning,
        Download,
        Downloads,
        Explanation,
        Finding,
        Fleet,
        Inventory,
        LocalModel,
        Locking,
        Repair,
        Report,
        Update,
    )
    from fetchsafe.runtime.monitor import Notice, Progress

__all__ = [
    "AccessError",
    "BrokenUpstreamError",
    "Check",
    "Cleaning",
    "DiskError",
    "Download",
    "Downloads",
    "Explanation",
    "FetchsafeError",
    "Finding",
    "Fleet",
    "IntegrityError",
    "Inventory",
    "ListingError",
    "LocalModel",
    "Locking",
    "NetworkError",
    "NoSuchFileError",
    "NotFoundError",
    "Notice",
    "Progress",
    "Repair",
    "Report",
    "Update",
    "UsageError",
    "__version__",
    "aaudit",
    "aget",
    "arepair",
    "audit",
    "aupdate",
    "averify",
    "clean",
    "explain",
    "fleet",
    "get",
    "get_many",
    "install",
    "list_models",
    "lock",
    "repair",
    "update",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that `fetchsafe --help` does not pay for the download engine."""
        for module in ("core.errors", "core.report", "runtime.monitor", "api") if name in __all__ else ():
            if hasattr(found := importlib.import_module(f"fetchsafe.{module}"), name):
                return getattr(found, name)
        raise AttributeError(f"module 'fetchsafe' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
