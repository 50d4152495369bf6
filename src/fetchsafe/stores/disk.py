"""Paths, stats, reading and writing, and the errors of a disk. runtime/portable.py has the calls beneath."""

import contextlib
import errno
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import RepoId
from fetchsafe.core.text import shell_word
from fetchsafe.core.units import MIB
from fetchsafe.runtime import portable
from fetchsafe.runtime.settings import default_cache_dir
from fetchsafe.runtime.tuning import TUNING

WINDOWS = portable.WINDOWS
CLONES_WHOLE_FILES = portable.MACOS
"""Blocks are shared by `portable.clone`, and not by `File.share_with`."""

_LONG_PATH = "\\\\?\\"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_MOST_LINKS = 40
_RERUN = "run the same command again"
_ADDRESSES = 8
_LONGEST_PAUSE = 0.5
_BRIEF_WAIT = 1.0

T = TypeVar("T")

_gave_up_waiting_at = float("-inf")
_flushed_at: dict[int, float] = {}
"""On macOS, for each device, when the last sync that emptied its drive's cache began."""

UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)
_CAUSES = {
    code: (why, hint)
    for codes, why, hint in [
        (
            [errno.EFBIG],
            "FAT32 holds under 4 GiB a file, and ulimit -f may allow less",
            "use another disk, or raise that limit",
        ),
        ([errno.EROFS], "the disk is mounted read-only", "mount it for writing, or use another disk"),
        (
            [errno.EACCES, errno.EPERM],
            "read-only, or not yours",
            "check its permissions and that no program has it open, or use another folder",
        ),
        ([errno.ENAMETOOLONG], "for this file system", "use a folder with a shorter path, or another disk"),
        ([errno.EILSEQ], "the file system does not allow this name", "use another disk"),
        ([errno.EINVAL], "the file system does not allow this name or this use", "use another disk"),
        ([errno.EMLINK], "the folder holds as many folders as it can", "use another folder or disk"),
        ([errno.ENOTDIR, errno.EEXIST], "a file is in a folder's place", "move that file, or use another folder"),
        ([errno.ELOOP], "a link is in the way, or leads in a circle", "remove the link, or use another folder"),
        ([errno.EMFILE, errno.ENFILE], "", "raise ulimit -n, or use fewer connections"),
        (
            [errno.EBUSY, errno.ETXTBSY],
            "",
            "stop the program that uses it, or use another folder",
        ),
        ([errno.EIO], "the disk or its connection is failing", "check the disk, its cable and the system's log"),
        (
            [errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ENODEV],
            "the mount has lost its disk or its server",
            f"mount it again, and {_RERUN}",
        ),
    ]
    for code in codes
}


class Stat(NamedTuple):
    """The facts that show a file to be unchanged: if they are all the same, so are its bytes."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def stat_of(path: str | int) -> Stat | None:
    """The stat of the regular file that a path or a descriptor leads to, or None if there is none."""
    try:
        found, changed_ns = portable.stat_and_change_time(path)
    except OSError as error:
        if portable.means_no_file(error):
            return None
        raise
    if not stat.S_ISREG(found.st_mode):
        return None
    return Stat(found.st_size, found.st_mtime_ns, changed_ns, found.st_ino)


def once_released(action: Callable[[], T]) -> T:
    """Repeat `action` while another program, such as a virus scanner, holds its file. Raises Held in the end.

    After one wait has run out, the next are brief, so that a loaded model does not cost a wait for each shard.
    """
    global _gave_up_waiting_at
    began = time.monotonic()
    while True:
        try:
            return action()
        except OSError as error:
            if (held := portable.held_file(error)) is None:
                raise
        now, limit = time.monotonic(), TUNING.get().held_file_wait
        if now - began > (min(limit, _BRIEF_WAIT) if began - _gave_up_waiting_at < limit else limit):
            _gave_up_waiting_at = now
            raise portable.Held(held)
        time.sleep(min(0.005 + (now - began) / 2, _LONGEST_PAUSE))


def long_path(absolute: str, windows: bool = WINDOWS) -> str:
    """The spelling that lifts Windows' limit of 260 characters."""
    if not windows or absolute.startswith(_LONG_PATH):
        return absolute
    return _LONG_PATH + ("UNC" + absolute[1:] if absolute.startswith("\\\\") else absolute)


def plain_path(path: str) -> str:
    return "\\" + path[7:] if path.startswith(_LONG_PATH + "UNC") else path.removeprefix(_LONG_PATH)


def under(folder: str, name: str) -> str:
    """Join a folder and a name that has forward slashes, as in a file list."""
    return folder.rstrip(os.sep) + os.sep + name.replace("/", os.sep)


def real_path(path: str) -> str:
    """The one spelling by which to compare paths. `os.path.realpath` keeps a long path long, and a plain one plain."""
    return long_path(os.path.realpath(path))


def is_inside(path: str, folder: str) -> bool:
    return (real_path(path) + os.sep).startswith(real_path(folder).rstrip(os.sep) + os.sep)


def nearest_folder(path: str) -> str:
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path


def folds_case(folder: str) -> bool:
    """Whether this disk takes `A` and `a` for one name, found out without writing: by trying a name that is there."""
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        for item in items:
            if item.name.isascii() and item.name.swapcase() != item.name:
                # Not by inode: FUSE gives each spelling one of its own.
                other = item.name.swapcase()
                return os.path.lexists(under(folder, other)) and other not in os.listdir(folder)
    parent = os.path.dirname(folder)
    return sys.platform != "linux" if parent == folder or os.path.ismount(folder) else folds_case(parent)


def is_special(path: str) -> bool:
    """Whether this leads to a device, a pipe or a socket, or like /dev/stdout to whatever a process has open."""
    with contextlib.suppress(OSError):
        for _ in range(_MOST_LINKS):
            folder = os.path.realpath(os.path.dirname(path))
            if folder == "/dev/fd" or folder.startswith("/proc/"):
                return True
            if not os.path.islink(path):
                return not (stat.S_ISREG(mode := os.stat(path).st_mode) or stat.S_ISDIR(mode))
            path = os.path.join(folder, os.readlink(path))
    return False


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def readable_names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return names_in(folder)
    return []


def is_link(item: os.DirEntry[str]) -> bool:
    """Whether this is a symlink or a junction."""
    return item.is_symlink() or portable.is_junction(item)


def is_real_folder(item: os.DirEntry[str]) -> bool:
    return item.is_dir(follow_symlinks=False) and not portable.is_junction(item)


def walk_folders(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its subfolders' names, which the caller may prune. No link is followed."""
    for folder, names, _ in os.walk(top):
        yield folder, names
        names[:] = [name for name in names if not portable.is_junction(under(folder, name))]


def walk(
    folder: str, skip: Callable[[str], bool] = lambda _: False, prefix: str = ""
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything but folders, by relative name. Links to folders are not followed, so it cannot loop."""
    waiting = [(prefix, folder)]
    while waiting:
        prefix, path = waiting.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as items:
            for item in items:
                if not is_real_folder(item):
                    yield prefix + item.name, item
                elif not skip(prefix + item.name):
                    waiting.append((f"{prefix}{item.name}/", item.path))


class File:
    """Reads and writes at offsets, from any thread."""

    def __init__(self, path: str, *, writable: bool = False, new: bool = False) -> None:
        if writable:
            self._fd = once_released(lambda: portable.open_file(path, writable=True, new=new))
        else:
            self._fd = portable.open_file(path, new=new)
        self.path = path
        self._position = threading.Lock()
        self._sent_to_drive_at: float | None = None

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def mtime(self) -> float:
        return os.fstat(self._fd).st_mtime

    def read_into(self, offset: int, buffer: memoryview) -> int:
        filled = 0
        while filled < len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(self._fd, [buffer[filled:]], offset + filled)
            else:
                with self._position:
                    os.lseek(self._fd, offset + filled, os.SEEK_SET)
                    data = os.read(self._fd, len(buffer) - filled)
                count = len(data)
                buffer[filled : filled + count] = data
            if not count:
                break
            filled += count
        return filled

    def read_at(self, offset: int, length: int) -> bytes:
        buffer = memoryview(bytearray(length))
        return bytes(buffer[: self.read_into(offset, buffer)])

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._fd, data, offset)
            else:
                with self._position:
                    if offset > os.lseek(self._fd, 0, os.SEEK_END) + MIB:
                        portable.allow_holes(self._fd)
                    os.lseek(self._fd, offset, os.SEEK_SET)
                    count = os.write(self._fd, data)
            offset, data = offset + count, data[count:]

    def copy_from(self, source: "File", start: int, end: int, check: Callable[[], None], shift: int = 0) -> int:
        """Fill [start, end) from `shift` further on in `source`, by reflink if possible. Returns where it ended."""
        in_kernel = hasattr(os, "copy_file_range")
        while start < end:
            check()
            count = 0
            if in_kernel and sys.platform == "linux":
                with contextlib.suppress(OSError):  # a real failure, such as a full disk, recurs below
                    count = os.copy_file_range(source._fd, self._fd, min(end - start, 32 * MIB), start + shift, start)
                in_kernel = count > 0
            if not count:
                data = source.read_at(start + shift, min(end - start, MIB))
                if not data:
                    break
                self.write_at(start, data)
                count = len(data)
            start += count
        return start

    def share_with(self, source: "File", check: Callable[[], None]) -> bool:
        """Have Linux compare this file with `source`, and give it the same blocks. Returns False where they differ."""
        done, size = 0, self.size()
        while done < size:
            check()
            if not (count := portable.dedupe(source._fd, self._fd, done, min(size - done, 16 * MIB))):
                return False
            done += count
        return True

    def may_share_blocks(self) -> bool:
        """False if the file system is known to have no reflinks. It writes nothing, so only a try can prove a yes."""
        return CLONES_WHOLE_FILES or portable.may_dedupe(self._fd)

    def address_of(self, offset: int) -> int | None:
        """Where on the disk this byte lies, if the system tells. Files that share blocks have the same addresses."""
        return portable.address_on_disk(self._fd, offset)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._fd, size)

    def begin_sync(self) -> None:
        """Start writing back, so that the syncs of a batch share one journal commit. Write no more before `sync`."""
        with contextlib.suppress(OSError):
            if portable.MACOS:
                os.fsync(self._fd)
                self._sent_to_drive_at = time.monotonic()
            elif hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        sent_at, self._sent_to_drive_at = self._sent_to_drive_at, None
        began = time.monotonic()
        if sent_at and sent_at < _flushed_at.get(os.fstat(self._fd).st_dev, 0):
            return
        try:
            portable.sync(self._fd)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise
        if sent_at:
            _flushed_at[os.fstat(self._fd).st_dev] = began

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def storage_of(path: str) -> Hashable:
    """Equal for files that take the space of one: links of either kind, and reflinks where the system tells."""
    found = os.stat(path)
    with File(path) as file:
        last = max(found.st_size - 1, 0)
        addresses = tuple(file.address_of(last * number // (_ADDRESSES - 1)) for number in range(_ADDRESSES))
    if all(addresses):
        return found.st_dev, addresses
    return (found.st_dev, found.st_ino) if found.st_nlink > 1 else real_path(path)


def sync_all(files: list[File]) -> dict[File, OSError]:
    """Sync files so that they share one journal commit. Returns the errors."""
    errors = {}
    for file in files if len(files) > 1 else []:
        file.begin_sync()
    for file in files:
        try:
            file.sync()
        except OSError as error:
            errors[file] = error
    return errors


def read_small(path: str, limit: int) -> bytes | None:
    """A regular file's bytes, or None if there is none. Raises ValueError if it is larger than `limit`."""
    found = stat_of(path)
    if found is None:
        return None
    if found.size > limit:
        raise ValueError(f"it is larger than {limit:,} bytes")
    try:
        with File(path) as file:
            return file.read_at(0, file.size())
    except FileNotFoundError:
        return None


def temporary_name(folder: str) -> str:
    return under(folder, f".{os.urandom(8).hex()}.tmp")


def sync_folder(path: str) -> None:
    """Make renames durable, where the system lets a folder be opened."""
    with contextlib.suppress(OSError), File(path) as folder:
        folder.sync()


def require_spelling(name: str) -> None:
    """Raise DiskError if the locale's encoding, which Linux uses for file names, cannot spell this one."""
    if (encoding := sys.getfilesystemencoding()) != "utf-8":
        try:
            os.fsencode(name)
        except UnicodeEncodeError:
            detail = f"the locale's encoding, {encoding}, cannot spell the name {name}"
            raise DiskError(detail, "set PYTHONUTF8=1, and run the same command again") from None


def free_space(path: str) -> int:
    """The free bytes on the disk of `path`. A mount that reports no size, as buckets do, has room for anything."""
    usage = shutil.disk_usage(nearest_folder(path))
    return usage.free if usage.total else sys.maxsize


def what_can_go(*paths: str) -> str:
    """The end of a full disk's hint. It names the cache that one of these paths is in, unless that is the default."""
    folders = (each for path in map(Path, map(plain_path, paths)) for each in (path, *path.parents))
    cache = next((str(each.parent) for each in folders if RepoId.from_cache_folder(each.name)), None)
    named = f"{shell_word(cache, WINDOWS)} " if cache and cache != default_cache_dir() else ""
    return f"to see what can go: fetchsafe clean {named}--old-revisions --duplicates"


def free_some_space(*paths: str) -> str:
    return f"free some space and {_RERUN}; {what_can_go(*paths)}"


def lacking(operation: str, place: str, error: OSError) -> DiskError:
    detail = f"the file system at {plain_path(place)} cannot {operation} ({error.strerror}), which fetchsafe needs"
    return DiskError(detail, "download to a local disk, and copy the files from there")


def disk_error(error: OSError, place: str) -> DiskError:
    """An OSError as an error with a cause and a hint. The hint says to run again only where that can help."""
    where = plain_path(os.fsdecode(error.filename2 or error.filename or place))
    code, cause = error.errno, error.strerror or str(error)
    if isinstance(error, portable.Held):
        return DiskError(f"cannot use {where}: {cause}", f"close the program that has it open, and {_RERUN}")
    if code == errno.ENOSPC and _is_out_of_inodes(where):
        detail = f"the disk at {plain_path(place)} holds as many files as it can (no inodes are left); progress is kept"
        return DiskError(detail, f"delete files that you do not need, however small, and {_RERUN}")
    if code == errno.ENOSPC:
        detail = f"the disk is full at {plain_path(place)} ({cause}); progress is kept"
        return DiskError(detail, free_some_space(where, place))
    if code == errno.EDQUOT:
        detail = f"your quota is used up at {plain_path(place)} ({cause}); progress is kept"
        hint = f"delete files of your own or have the quota raised, and {_RERUN}; {what_can_go(where, place)}"
        return DiskError(detail, hint)
    if code in UNSUPPORTED:
        return lacking("rename or link a file" if error.filename2 else "do an ordinary file operation", where, error)
    why, hint = _CAUSES.get(code or 0, ("", "check that path and its disk, then run again"))
    return DiskError(f"cannot use {where}: {cause}" + (f" ({why})" if why else ""), hint)


def _is_out_of_inodes(path: str) -> bool:
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            counts = os.statvfs(nearest_folder(path))
            return counts.f_files > 0 and counts.f_favail == 0 and counts.f_bavail > 0
    return False
