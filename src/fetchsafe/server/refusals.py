"""The errors that the server answers with, chosen for what huggingface_hub and the loaders do about each.

After most errors huggingface_hub falls back on whatever files it has, and so may pass off a part of a repo as the
whole. It stops only at `RevisionNotFound` and `EntryNotFound`, and notes a file as absent if the latter names a commit.
Loaders take `EntryNotFound` to mean that an optional file does not exist, and go on without it.
"""

from fetchsafe.names.roles import role_of


class Refusal(Exception):
    """An error for the client. One with a `hint` is the operator's to mend, and is logged."""

    def __init__(
        self, status: int, code: str, message: str, hint: str = "", headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.hint, self.headers = status, code, message, hint, headers or {}


def bad_request(message: str) -> Refusal:
    return Refusal(400, "BadRequest", message)


def not_in_repo(path: str, commit: str) -> Refusal:
    """For a name that the commit's whole file list lacks."""
    return Refusal(404, "EntryNotFound", f"the repo has no {path}", headers={"X-Repo-Commit": commit})


def maybe_not_in_repo(message: str) -> Refusal:
    """For an absent file of a commit whose file list was not saved. It may be a loader's probe for an optional one."""
    return Refusal(404, "EntryNotFound", message)


def withheld(status: int, name: str, message: str, hint: str) -> Refusal:
    """For a file that the repo has, and that is absent or not verified here. No loader may go on without it."""
    is_required = role_of(name) in ("weights", "data")
    return Refusal(status, "EntryNotFound" if is_required else "RevisionNotFound", message, hint)


def not_listed(message: str, hint: str, *, is_whole_repo: bool) -> Refusal:
    """For a file list that was not saved. transformers lists optional folders, where it must not be stopped."""
    return Refusal(404, "RevisionNotFound" if is_whole_repo else "NotListed", message, hint)
