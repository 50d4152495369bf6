"""The errors that the server answers with, chosen for what huggingface_hub does about each.

After most errors it falls back on whatever files it has, and so may pass off a part of a repo as the whole. It stops
only at `RevisionNotFound` and `EntryNotFound`. It notes a file as absent only if the latter names a commit.
"""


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
    """Only for a name that the commit's whole listing lacks."""
    return Refusal(404, "EntryNotFound", f"the repo has no {path}", headers={"X-Repo-Commit": commit})


def not_in_cache(message: str, hint: str = "") -> Refusal:
    return Refusal(404, "EntryNotFound", message, hint)


def not_proven(message: str, hint: str) -> Refusal:
    return Refusal(409, "EntryNotFound", message, hint)


def not_listed(message: str, hint: str, *, is_whole_repo: bool) -> Refusal:
    """transformers looks into optional folders, and gives up at `RevisionNotFound` there."""
    return Refusal(404, "RevisionNotFound" if is_whole_repo else "NotListed", message, hint)
