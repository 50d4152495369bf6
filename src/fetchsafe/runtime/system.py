"""What this system offers the process: cores, threads, memory and optional packages."""

import contextlib
import importlib.util
import mmap
import os
import sys

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import shell_word
from fetchsafe.core.units import MIB

# The address space that a thread takes: its stack, and the heap that glibc reserves for it.
_THREAD_SIZE = 72 * MIB
_MOST_THREADS = 96
# What each tool leaves in an environment that it manages, and how it installs there again.
_INSTALLERS = {"pipx_metadata.json": "pipx install --force", "uv-receipt.toml": "uv tool install --force"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def soft_limit(name: str) -> int:
    """What `ulimit` allows of a resource, such as "NOFILE"."""
    if sys.platform != "win32":
        with contextlib.suppress(ImportError, AttributeError):
            import resource

            if (soft := resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]) > 0:
                return soft
    return sys.maxsize


def allow_many_open_files() -> None:
    """Raise `ulimit -n` as far as a process may by itself. macOS refuses the larger number."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (10_240, 65_536):
            with contextlib.suppress(ValueError, OSError):
                if 0 < soft < wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def memory_allowance() -> int:
    """The bytes of memory that `ulimit -v` and `ulimit -d` allow."""
    return min(soft_limit("AS"), soft_limit("DATA"))


def thread_allowance() -> int:
    """How many worker threads may run: up to a third of `ulimit -u` and of `ulimit -v`, which login nodes set low."""
    return max(min(soft_limit("NPROC") // 3, soft_limit("AS") // 3 // _THREAD_SIZE, _MOST_THREADS), 1)


def no_thread() -> UsageError:
    return UsageError("the system refuses to start a thread", "raise ulimit -u and ulimit -v, or end other programs")


def page_aligned(size: int) -> memoryview:
    """A buffer that starts on a page. A large bytearray starts 16 bytes in, where AMD CPUs copy 3.5 times slower."""
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        hint = f'in your clone of fetchsafe, run: {_installer()} ".[{extra}]"'
        raise UsageError(f"this command needs {module}, which is not installed", hint)


def _installer() -> str:
    """The command that installs into this very environment."""
    for mark, command in _INSTALLERS.items():
        if os.path.exists(os.path.join(sys.prefix, mark)):
            return command
    python = shell_word(sys.executable, os.name == "nt")
    return f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
