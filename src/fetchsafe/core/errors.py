"""Every failure that stops a command. Each has one line that names the cause, and a hint for the next step."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fetchsafe.core.report import Report


class FetchsafeError(Exception):
    """A failure that stops a command."""

    kind = "error"
    exit_code = 3

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.report: Report | None = None
        """What was done and found before the failure, where the work had begun."""


class UsageError(FetchsafeError):
    """An argument, a setting or a lock file is wrong, or the selection is empty."""

    kind = "usage"
    exit_code = 2


class NoSuchFileError(UsageError):
    """The repo has no file or folder of a name that was asked for."""

    other_repos: tuple[str, ...] = ()
    """Those of the absent names that look like repos."""


class NotFoundError(FetchsafeError):
    """The repo, the revision or the local target is not there. A private repo looks the same."""

    kind = "not-found"


class AccessError(FetchsafeError):
    """The token is bad, the repo is gated or disabled, or an allowance is spent."""

    kind = "access"


class NetworkError(FetchsafeError):
    """The source could not be reached, or kept failing."""

    kind = "network"


class ListingError(FetchsafeError):
    """The list of files is unsafe, may be incomplete, or has no digests."""

    kind = "listing"


class IntegrityError(FetchsafeError):
    """Every attempt at a file brought the wrong bytes."""

    kind = "wrong-bytes"


class DiskError(FetchsafeError):
    """The destination is full, read-only or otherwise unusable."""

    kind = "disk"


class BrokenUpstreamError(FetchsafeError):
    """The files match the Hub's digests, and one of them cannot load."""

    kind = "broken-upstream"
    exit_code = 4
