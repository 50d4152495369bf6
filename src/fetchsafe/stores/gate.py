"""The one route by which a file is overwritten, removed or moved away.

`give_up` takes a proof that the bytes are no one's work, and tests it at the last moment. Without a proof that holds,
the file is set aside, or else left as it is. tests/stores/test_gate.py shows that no other module renames or removes.
"""

import contextlib
import errno
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from fetchsafe.runtime import portable
from fetchsafe.stores import disk, open_files

_BOOKKEEPING = re.compile(
    r"/\.fetchsafe/(?:stamps\.jsonl|(?:records|blocks|files|pulled)/[^/]+|partial/[^/]+\.journal)$"
    r"|/\.cache/huggingface/(?:trees/[^/]+|download/.+\.metadata)$"
    r"|/[a-z]+s--[^/]+/(?:refs|trees|\.no_exist)/"
    r"|/blobs/(?:sha256-[0-9a-f]{64}-partial-\d+|[0-9a-f]{2}/[0-9a-f]{64}\.refs)$"
    r"|\.claim$|\.aria2$|/\.[0-9a-f]{16}\.tmp$"
)

Proof = Callable[[str], bool]
"""Says whether what is at a path right now is no one's work."""


class Refused(OSError):
    """The file may be someone's work, and stays where it is."""


def is_bookkeeping(path: str) -> bool:
    """Proof for a temporary file of ours, and for the notes that we, hf, Ollama and aria2c keep."""
    return _BOOKKEEPING.search(path.replace(os.sep, "/")) is not None


def is_link(path: str) -> bool:
    """Proof for a link: what it leads to stays as it is."""
    return os.path.islink(path)


def is_own_partial(path: str) -> bool:
    """Proof for a partial of ours. The caller has made sure that it is not the only copy of a user's file."""
    return path.endswith(".part") and os.path.dirname(path).endswith(f".fetchsafe{os.sep}partial")


@dataclass(frozen=True)
class Examined:
    """Proof that a file's bytes were found to be dispensable. It lapses if the file changes, or has a writer."""

    stat: disk.Stat | None
    found: Literal["kept", "repos-file", "earlier-version", "abandoned-partial", "carried-over", "given-up-by-user"]

    def __call__(self, path: str) -> bool:
        stat = disk.stat_of(path)
        return stat is not None and stat == self.stat and not open_files.is_open_for_writing(path, stat)


def can_be_adopted(path: str) -> bool:
    """Proof for making a file our partial, of which only holes are filled: it has one name, and no writer."""
    stat = None if os.path.islink(path) else disk.stat_of(path)
    if stat is None or os.stat(path).st_nlink > 1:
        return False
    return open_files.is_at_rest(stat) and not open_files.is_open_for_writing(path, stat)


def can_be_written_in_place(path: str) -> bool:
    """Whether it is a file that we may write, is no link, and has no other name and no writer."""
    stat = None if os.path.islink(path) else disk.stat_of(path)
    if stat is None or os.stat(path).st_nlink > 1:
        return False
    return os.access(path, os.W_OK) and not open_files.is_open_for_writing(path, stat)


def give_up(
    path: str,
    proof: Proof | None,
    *,
    replacement: str | None = None,
    becomes: str | None = None,
    aside: Callable[[], str] | None = None,
) -> str | None:
    """Remove what is at `path`, rename `replacement` onto it, or rename it to the unused name `becomes`.

    Where the proof does not hold, the file goes to the unused name that `aside` gives, which is then returned.
    Without `aside`, this raises Refused. A file that another program holds is waited for.
    """
    aside = aside and _asked_once(aside)
    # Each try tests the proof afresh: the program that held the file may have written to it.
    moved_to = disk.once_released(lambda: _try_to_give_up(path, proof, replacement, becomes, aside))
    return moved_to and disk.plain_path(moved_to)


def _asked_once(choose: Callable[[], str]) -> Callable[[], str]:
    """Like `functools.cache`, which takes longer to set up than a rename takes."""
    chosen: list[str] = []

    def once() -> str:
        chosen[:] = chosen or [choose()]
        return chosen[0]

    return once


def _try_to_give_up(
    path: str, proof: Proof | None, replacement: str | None, becomes: str | None, aside: Callable[[], str] | None
) -> str | None:
    if os.path.lexists(path) and not (proof and proof(path)) and os.path.lexists(path):
        if aside is None:
            raise Refused(errno.EEXIST, "it may be someone's work, and was left as it is", path)
        portable.require_removable(path)
        _set_aside(path, aside(), replacement)
        return aside()
    if replacement:
        _rename(replacement, path)
    elif becomes:
        if os.path.lexists(becomes):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), becomes)
        os.rename(path, becomes)
    else:
        with contextlib.suppress(FileNotFoundError):
            _even_if_read_only(path, lambda: os.unlink(path))
    return None


def write_in_place(path: str, proof: Examined, stretches: Iterable[tuple[int, bytes]], length: int) -> None:
    """Write bytes at their offsets, and give the file this length. The caller has kept all that this overwrites."""
    if not (can_be_written_in_place(path) and proof(path)):
        raise Refused(errno.EBUSY, "it has changed or is in use, and was left as it is", path)
    with disk.File(path, writable=True) as file:
        if disk.stat_of(path) != proof.stat:
            raise Refused(errno.EBUSY, "it has changed, and was left as it is", path)
        for offset, data in stretches:
            file.write_at(offset, data)
        file.truncate(length)
        file.sync()


def share_blocks(path: str, twin: str, check: Callable[[], None]) -> None:
    """Give a file the blocks of its twin. The proof is the kernel's own comparison, with both files locked."""
    with disk.File(path) as file, disk.File(twin) as source:
        if not file.share_with(source, check):
            raise Refused(errno.EBUSY, "it has changed, and was left as it is", path)


def replace_by_twin(
    path: str, stat: disk.Stat, twin: str, twin_stat: disk.Stat, make: Callable[[str], None], scratch: str
) -> disk.Stat:
    """Replace a file with a link to its twin, or a clone of it, which `make` creates at a path in `scratch`.

    With these stats, both were found to have the same bytes. Returns the twin's stat, which a hard link changes.
    """
    if not Examined(twin_stat, "kept")(twin) or not Examined(stat, "repos-file")(path):
        raise Refused(errno.EBUSY, "it or its twin has changed or is in use, and was left as it is", path)
    temporary = disk.temporary_name(scratch)
    with contextlib.suppress(OSError), disk.File(twin) as file:
        file.sync()  # it may be a fresh copy, and is about to be the only one
    try:
        make(temporary)
        now = disk.stat_of(twin)
        is_same = now is not None and now._replace(ctime_ns=twin_stat.ctime_ns) == twin_stat
        give_up(path, Examined(stat, "repos-file") if is_same else None, replacement=temporary)
    finally:
        give_up(temporary, is_bookkeeping)
    return disk.stat_of(twin) or twin_stat


def take_owner_and_mode(new: str, old: str) -> None:
    """Give a file those of the one that it is to replace, as far as we may, and unless that would lock us out."""
    if sys.platform != "win32" and os.path.isfile(old) and not os.path.islink(old) and os.access(old, os.R_OK):
        with contextlib.suppress(OSError):
            found = os.stat(old)
            os.chmod(new, found.st_mode & 0o777)
            os.chown(new, -1, found.st_gid)  # any member of the group may do this, but only root the next
            os.chown(new, found.st_uid, -1)


def write_whole(
    path: str, data: bytes, scratch: str, *, durable: bool = False, proof: Proof | None = is_bookkeeping
) -> None:
    """Replace `path` in one step. The temporary file lives in `scratch`, where no other tool trips over it."""
    temporary = disk.temporary_name(scratch)
    try:
        with disk.File(temporary, new=True) as file:
            file.write_at(0, data)
            if durable:
                file.sync()
        give_up(path, proof, replacement=temporary)
    except BaseException:
        give_up(temporary, is_bookkeeping)
        raise


def _set_aside(path: str, aside: str, replacement: str | None) -> None:
    """Where links work, the file gets its second name first, so that a replacement leaves no moment of absence."""
    if (replacement or os.path.islink(path)) and _add_name(path, aside):
        try:
            _rename(replacement, path) if replacement else os.unlink(path)
        except OSError:
            with contextlib.suppress(OSError):
                if os.path.samefile(path, aside):
                    os.unlink(aside)
            raise
        return
    try:
        os.rename(path, aside)
    except OSError as error:
        if portable.held_file(error):
            raise
        shutil.move(path, aside)  # it copies to another disk
    if replacement:
        disk.once_released(lambda: _rename(replacement, path))


def _add_name(path: str, name: str) -> bool:
    """Returns whether the disk allows it."""
    with contextlib.suppress(OSError, NotImplementedError):
        if os.path.islink(path):
            # A relative link would lead nowhere from its new place.
            os.symlink(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)), name)
        elif not (os.path.lexists(name) and os.path.samefile(path, name)):  # an earlier try may have left it
            os.link(path, name)
        return True
    return False


def _rename(source: str, target: str) -> None:
    for pause in (0.0, 0.05, 0.2, 1.0):
        try:
            _even_if_read_only(target, lambda: os.replace(source, target))
            return
        except FileNotFoundError:
            if not os.path.lexists(source):
                raise
            os.makedirs(os.path.dirname(target), exist_ok=True)
        except PermissionError as error:
            if portable.held_file(error):
                raise
            time.sleep(pause)  # a Windows disk that is mounted elsewhere does not say that a file is held
    os.replace(source, target)


def _even_if_read_only(path: str, remove: Callable[[], None]) -> None:
    try:
        remove()
    except PermissionError:
        if not portable.clear_read_only(path):
            raise
        remove()
