"""The system calls that differ between Linux, macOS and Windows, each with one meaning on all three."""

import contextlib
import errno
import os
import stat
import struct
import sys

WINDOWS = sys.platform == "win32"
MACOS = sys.platform == "darwin"

_ACCESS_DENIED, _SHARING_VIOLATION, _INVALID_NAME, _FILE_IS_MAPPED = 5, 32, 123, 1224
_UNTRUSTED_LINK, _LINK_TYPE_DISABLED = 448, 1463
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_JUNCTION_TAG = 0xA0000003
_FIDEDUPERANGE, _FS_IOC_FIEMAP, _F_LOG2PHYS_EXT = 0xC0189436, 0xC020660B, 65
_DEDUPE_HEAD = struct.Struct("=QQH6x")  # offset, length, number of targets
_DEDUPE_TARGET = struct.Struct("=qQQi4x")  # descriptor, offset, bytes done, status
_FIEMAP = struct.Struct("=QQIII4xQQ40x")  # offset, length, flags, extents found and wanted; one's offset and address

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _READ, _WRITE, _DELETE, _READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x10000, 0x80
    _SHARE_ALL, _SHARE_ALL_BUT_WRITING = 7, 5
    _CREATE_NEW, _OPEN_EXISTING = 1, 3
    _FOLDERS_TOO, _LINK_ITSELF = 0x02000000, 0x00200000
    _STATUS_DELETE_PENDING = -0x3FFFFFAA
    _FSCTL_SET_SPARSE = 0x900C4
    _TICKS_BEFORE_1970 = 116_444_736_000_000_000

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_ssize_t
    _last_status = ctypes.WinDLL("ntdll").RtlGetLastNtStatus

    def _handle(fd: int) -> wintypes.HANDLE:
        return wintypes.HANDLE(msvcrt.get_osfhandle(fd))

    def _open(path: str, access: int, share: int = _SHARE_ALL, how: int = _OPEN_EXISTING, flags: int = 0) -> int:
        if "\0" in path:
            raise ValueError("embedded null character")
        handle = _kernel.CreateFileW(path, wintypes.DWORD(access), share, None, how, flags, None)
        if handle != -1:
            return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
        code = ctypes.get_last_error()
        if code == _ACCESS_DENIED and _last_status() == _STATUS_DELETE_PENDING:
            # A deleted file keeps its name until its last reader closes it.
            number = errno.EEXIST if how == _CREATE_NEW else errno.ENOENT
            raise OSError(number, os.strerror(number), path)
        raise Held(path) if code == _SHARING_VIOLATION else _windows_error(code, path)

    def _windows_error(code: int, path: str | None = None) -> OSError:
        return OSError(0, ctypes.FormatError(code).rstrip(". "), path, code)

    def _is_refused_as_held(path: str, access: int, share: int, flags: int) -> bool:
        try:
            os.close(_open(path, access, share, flags=flags))
        except OSError as error:
            return isinstance(error, Held)
        return False


class Held(PermissionError):
    """Windows refuses to open, rename or remove a file for as long as another program has it open."""

    def __init__(self, path: str) -> None:
        super().__init__(errno.EBUSY, "another program has it open", path)


def _windows_code(error: OSError) -> int | None:
    return getattr(error, "winerror", None)


def open_file(path: str, *, writable: bool = False, new: bool = False) -> int:
    """A descriptor for bytes. Others may still rename or remove the file, which Python's own `open` bars on Windows."""
    if sys.platform == "win32":
        access = _READ | _WRITE if writable or new else _READ
        return _open(os.fspath(path), access, how=_CREATE_NEW if new else _OPEN_EXISTING)
    flags = os.O_RDWR | os.O_NOFOLLOW if writable or new else os.O_RDONLY
    return os.open(path, flags | (os.O_CREAT | os.O_EXCL if new else 0), 0o666)


def stat_and_change_time(file: str | int) -> tuple[os.stat_result, int]:
    """Of a path or a descriptor. The change time is in nanoseconds; on Windows, `st_ctime` is the creation time."""
    if sys.platform == "win32":
        fd = file if isinstance(file, int) else _open(os.fspath(file), _READ_ATTRIBUTES, flags=_FOLDERS_TOO)
        try:
            found, times = os.fstat(fd), (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
            _kernel.GetFileInformationByHandleEx(_handle(fd), 0, times, ctypes.sizeof(times))
        finally:
            if fd != file:
                os.close(fd)
        created, _, _, changed, _ = times
        return found, ((changed or created) - _TICKS_BEFORE_1970) * 100  # FAT keeps no change time
    found = os.stat(file)
    return found, found.st_ctime_ns


def means_no_file(error: OSError) -> bool:
    """Whether this error from a stat says that the path leads to no file."""
    return error.errno in _NO_FILE or _windows_code(error) in (_INVALID_NAME, _UNTRUSTED_LINK, _LINK_TYPE_DISABLED)


def is_blocked_link(path: str) -> bool:
    """Whether Windows refuses to follow this link, as it may on a network share or in a remote login."""
    try:
        os.stat(path)
    except OSError as error:
        return _windows_code(error) in (_UNTRUSTED_LINK, _LINK_TYPE_DISABLED)
    return False


def is_junction(path: str | os.DirEntry[str]) -> bool:
    """Whether this is the kind of link to a folder that Python, on Windows, takes for a real folder."""
    if WINDOWS:
        with contextlib.suppress(OSError):
            found = os.lstat(path) if isinstance(path, str) else path.stat(follow_symlinks=False)
            return getattr(found, "st_reparse_tag", 0) == _JUNCTION_TAG
    return False


def has_writer_on_windows(path: str) -> bool:
    if sys.platform == "win32":
        return _is_refused_as_held(path, _READ, _SHARE_ALL_BUT_WRITING, 0)
    return False


def require_removable(path: str) -> None:
    """Raise Held if a program has the file open in a way that bars renaming or removing any of its names."""
    if sys.platform == "win32" and _is_refused_as_held(path, _DELETE, _SHARE_ALL, _LINK_ITSELF):
        raise Held(path)


def held_file(error: OSError) -> str | None:
    """The file that another program has open, if that is why an open, a rename or a removal has failed."""
    if isinstance(error, Held):
        return str(error.filename)
    paths = [path for path in (error.filename2, error.filename) if path]
    if _windows_code(error) in (_SHARING_VIOLATION, _FILE_IS_MAPPED):
        return next(filter(os.path.lexists, paths), None)
    # Replacing an open file, or removing a mapped one, is "access denied" although we have the right to remove it.
    if sys.platform == "win32" and _windows_code(error) == _ACCESS_DENIED:
        try:
            os.close(_open(paths[0], _DELETE, flags=_LINK_ITSELF))
        except OSError as refusal:
            return paths[0] if isinstance(refusal, Held) else None
        return paths[0]
    return None


def clear_read_only(path: str) -> bool:
    """Clear the attribute that keeps Windows from replacing or removing a file. Returns whether it was set."""
    with contextlib.suppress(OSError):
        if WINDOWS and stat.S_ISREG(mode := os.lstat(path).st_mode) and not mode & stat.S_IWRITE:
            os.chmod(path, mode | stat.S_IWRITE)
            return True
    return False


def allow_holes(fd: int) -> None:
    """Keep NTFS from writing zeros up to a write beyond the file's end. A disk that cannot do so just fills them in."""
    if sys.platform == "win32":
        _kernel.DeviceIoControl(_handle(fd), _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(wintypes.DWORD()), None)


def sync(fd: int) -> None:
    """Make a file's bytes outlast a power cut. On macOS, `fsync` leaves them in the drive's cache."""
    if MACOS:
        import fcntl

        try:
            fcntl.fcntl(fd, vars(fcntl)["F_FULLFSYNC"])
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as network disks answer
                raise
    os.fsync(fd)


def _linux_ioctl(fd: int, code: int, request: bytes) -> bytes:
    if sys.platform != "linux":
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
    import fcntl

    return fcntl.ioctl(fd, code, request)


def dedupe(source: int, target: int, offset: int, length: int) -> int:
    """Have Linux compare a range of two files, and share its blocks. Returns the bytes done, or 0 if they differ."""
    request = _DEDUPE_HEAD.pack(offset, length, 1) + _DEDUPE_TARGET.pack(target, offset, 0, 0)
    *_, count, status = _DEDUPE_TARGET.unpack_from(_linux_ioctl(source, _FIDEDUPERANGE, request), _DEDUPE_HEAD.size)
    if status < 0:
        raise OSError(-status, os.strerror(-status))
    return 0 if status else int(count)


def may_dedupe(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(_linux_ioctl(fd, _FIDEDUPERANGE, _DEDUPE_HEAD.pack(0, 0, 0)))
    return False


def clone(source: str, new: str) -> None:
    """On macOS, create a file that shares the blocks of `source`."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).clonefile(os.fsencode(source), os.fsencode(new), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), new)


def address_on_disk(fd: int, offset: int) -> int | None:
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            answer = fcntl.fcntl(fd, _F_LOG2PHYS_EXT, struct.pack("=Iqq", 0, 1, offset))
            return max(int(struct.unpack("=Iqq", answer)[2]), 0) or None
        *_, start, address = _FIEMAP.unpack(_linux_ioctl(fd, _FS_IOC_FIEMAP, _FIEMAP.pack(offset, 1, 0, 0, 1, 0, 0)))
        return int(address + offset - start) if address else None
    return None


def lock(fd: int) -> None:
    """Take a lock file as hf does, or raise OSError."""
    if sys.platform == "win32":
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def unlock(fd: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_UN)


def socket_error(code: int) -> OSError:
    """The error for a socket's SO_ERROR. Winsock's codes are not the C library's."""
    if sys.platform == "win32":
        return _windows_error(code)
    return OSError(code, os.strerror(code))


def exit_status(code: int) -> int:
    """What `sys.exit` needs in order to end with this code: on Windows it takes a signed 32-bit number."""
    return code - 2**32 if WINDOWS and code >= 2**31 else code


def redirected_encoding(usual: str) -> str:
    """The encoding for output to a pipe or a file. Windows' usual one lacks most of the world's letters."""
    return "utf-8" if WINDOWS and not os.environ.get("PYTHONIOENCODING") else usual


def matching_paths(word: str) -> list[str]:
    """A path from the command line, with its wildcards expanded where the shell leaves that to the program."""
    if not (WINDOWS and {"*", "?"}.intersection(word)):
        return [word]
    import glob

    return sorted(glob.glob(os.path.expanduser(word).replace("[", "[[]"))) or [word]


def unquoted(pattern: str) -> str:
    """A pattern from the command line without the single quotes that cmd passes on."""
    return pattern[1:-1] if WINDOWS and len(pattern) > 2 and pattern[0] == pattern[-1] == "'" else pattern
