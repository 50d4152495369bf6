"""Decides which names from a file list may become files."""

import re
import unicodedata
from collections.abc import Iterable

from fetchsafe.core.errors import ListingError

STATE_FOLDER = ".fetchsafe"
LONGEST_PATH = 4096

_LEAVES = re.compile(r"(?:^|[/\\])\.{1,2}(?:[/\\]|$)|^[/\\]|^[A-Za-z]:[/\\]|//|/$|^$|[\x00\ud800-\udfff]")
# Writing into these would plant a git hook or forge records. Windows ignores a name's trailing dots and spaces.
_GIT = re.compile(r"(?:^|[/\\])\.git[. ]*(?:[/\\]|$)", re.IGNORECASE)
_NOTES = re.compile(r"(?:^|[/\\])(?:\.fetchsafe|\.cache[/\\]huggingface)[. ]*(?:[/\\]|$)", re.IGNORECASE)
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\\\x00-\x1f]|[. ](?:/|$)|(?:^|/)(?:con|prn|aux|nul|com[1-9]|lpt[1-9]) *(?:[./]|$)', re.IGNORECASE
)


def is_safe(path: str) -> bool:
    """Whether a name from a file list may be written: it stays in its folder, and out of git's, hf's and our state."""
    return is_listable(path) and not is_reserved(path)


def is_listable(path: str) -> bool:
    """Whether a repo on the Hub can have this name."""
    return len(path) <= LONGEST_PATH and not _LEAVES.search(path) and not _GIT.search(path)


def is_reserved(path: str) -> bool:
    """Whether a name lies among our notes or hf's. A repo has such names if someone uploaded a download folder."""
    return _NOTES.search(path) is not None


def is_litter(path: str) -> bool:
    """Whether this is a file that file managers drop into folders, such as `.DS_Store`."""
    name = path.rpartition("/")[2]
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db", "desktop.ini")


def is_forbidden_on_windows(path: str) -> bool:
    return _NOT_ON_WINDOWS.search(path) is not None


def folded(path: str) -> str:
    """A key that is equal for all names that a case-insensitive disk takes for one."""
    return unicodedata.normalize("NFC", path).casefold()


def refuse_unsafe(paths: Iterable[str]) -> None:
    for path in paths:
        if not is_listable(path):
            raise ListingError(
                f"the repo's file list holds an unsafe name, {path[:200]!r}; nothing was written",
                "the Hub does not serve such names: check --endpoint and HF_ENDPOINT",
            )


def refuse_collisions(paths: Iterable[str], *, folds_case: bool) -> None:
    """Refuse names that this disk cannot tell apart."""
    files: dict[str, str] = {}
    folders: dict[str, str] = {}
    for path in paths:
        key = folded(path) if folds_case else path
        rival = files.get(key) or folders.get(key)
        files[key] = path
        while not rival and (key := key.rpartition("/")[0]) and key not in folders:
            rival = files.get(key)
            folders[key] = path
        if rival:
            raise ListingError(
                f"{rival!r} and {path!r} would collide on this disk; nothing was written",
                "leave one out with --exclude, or use a disk that tells upper case from lower",
            )
