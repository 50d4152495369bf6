"""The errors that the server answers with, chosen for what huggingface_hub and the loaders do about each.

After most errors huggingface_hub falls back on whatever files it has, and so may pass off a part of a repo as the
whole. It stops only at `RevisionNotFound` and `EntryNotFound`, and notes a file as absent if the latter names a commit.
Loaders take `EntryNotFound` to mean that an optional file does not exist, and go on without it.
"""

from fetchsafe.core.errors import AccessError, DiskError, NetworkError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.names.roles import is_payload


class Refusal(Exception):
    """An error for the client. One with a `hint` is the operator's to mend, and is logged as a warning."""

    def __init__(
        self, status: int, code: str, message: str, hint: str = "", headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.hint, self.headers = status, code, message, hint, headers or {}

    @property
    def is_outage(self) -> bool:
        """The Hub has given no usable answer, so nothing is known about what exists."""
        return self.status >= 500


class Busy(Exception):
    """A limit is reached. Each client is refused with the status that it retries."""


def bad_request(message: str) -> Refusal:
    return Refusal(400, "BadRequest", message)


def not_allowed(repo: RepoId, hint: str = "") -> Refusal:
    return Refusal(403, "RepoNotFound", f"this cache does not let you read {repo}", hint)


def not_in_repo(path: str, commit: str) -> Refusal:
    """For a name that the commit's whole file list lacks."""
    return Refusal(404, "EntryNotFound", f"the repo has no {path}", headers={"X-Repo-Commit": commit})


def maybe_not_in_repo(message: str) -> Refusal:
    """For a name that only a part of the file list lacks. It may be a loader's probe for an optional file."""
    return Refusal(404, "EntryNotFound", message)


def withheld(status: int, name: str, message: str, hint: str) -> Refusal:
    """For a file that the repo has, and that is absent or not verified here. No loader may go on without it."""
    return Refusal(status, "EntryNotFound" if is_payload(name) else "RevisionNotFound", message, hint)


def not_listed(message: str, hint: str, *, is_whole_repo: bool) -> Refusal:
    """For a file list that was not saved. transformers lists optional folders, where it must not be stopped."""
    return Refusal(404, "RevisionNotFound" if is_whole_repo else "NotListed", message, hint)


def from_upstream(repo: RepoId, fault: Fault, *, has_token: bool) -> Refusal:
    """For what the Hub has said to the server. Only its own word that something is absent is passed on as that."""
    if fault.kind in ("gated", "no-repo") and not has_token:
        why = "is gated" if fault.kind == "gated" else "was not found, or is private"
        detail = f"{repo} {why}, and this cache pulls it with no token"
        hint = f"to pull it with the server's token, add --use-token-for {repo}" if fault.kind == "gated" else ""
    else:
        detail, hint = fault.detail, fault.hint
    if fault.kind == "no-revision":
        return Refusal(404, "RevisionNotFound", detail)
    if fault.kind == "no-repo":
        return Refusal(404, "RepoNotFound", detail)
    if fault.error is AccessError:
        return Refusal(403, "GatedRepo" if fault.kind == "gated" else "UpstreamDenied", detail, hint)
    if fault.error is DiskError:
        return Refusal(507, "NoRoom", detail, hint)
    if fault.error is NetworkError:
        return Refusal(503, "UpstreamDown", f"this cache cannot get {repo} from its source: {detail}", hint)
    return Refusal(502, "UpstreamFault", detail, hint)


def not_pulled(name: str, why: Refusal) -> Refusal:
    """For a listed file that could not be fetched. Whatever the Hub has said of it, it is not reported as absent."""
    status, code = (502, "UpstreamFault") if why.status == 404 else (why.status, why.code)
    return Refusal(status, code, f"could not pull {name}: {why.message}", why.hint)
