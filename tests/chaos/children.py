"""fetchsafe in a child process that starts fast, on a machine with faults.

On Linux the children are forked from a process that has imported fetchsafe already.
"""

import errno
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from tests.download.tuning import SHORT_PAUSES, tuned

# Every call by which fetchsafe changes the disk.
_STEPS = ("pwrite", "write", "fsync", "rename", "replace", "symlink", "link", "unlink", "mkdir", "ftruncate")

if sys.platform == "linux":
    _context = multiprocessing.get_context("forkserver")
    _ours = [
        "api",
        "commands.get",
        "sources.hub",
        "download.engine",
        "cli.main",
        "cli.commands",
        "cli.progress",
        "cli.reports",
    ]
    _context.set_forkserver_preload(
        [__name__, "pytest", "psutil", "httpx", "anyio._backends._asyncio", *(f"fetchsafe.{name}" for name in _ours)]
    )
else:
    _context = multiprocessing.get_context("spawn")


def _before_each_step(action, steps=_STEPS):
    def wrap(real):
        def step(*args, **kwargs):
            action()
            return real(*args, **kwargs)

        return step

    for name in steps:
        if hasattr(os, name):
            setattr(os, name, wrap(getattr(os, name)))


def _die_at(step):
    counter = itertools.count()
    _before_each_step(lambda: next(counter) >= step and os.kill(os.getpid(), getattr(signal, "SIGKILL", 9)))


def _fill_disk_at(step):
    counter = itertools.count()

    def refuse():
        if next(counter) >= step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _before_each_step(refuse, ("pwrite", "write", "fsync", "symlink"))


def _break_flock(how):
    import fcntl

    def flock(*_):
        if how == "unsupported":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.flock = flock


def _run(arguments, folder, env, tuning, die_at, disk_full_at, flock):
    from fetchsafe.cli.main import main

    os.environ.clear()
    os.environ.update(env)
    if die_at is not None:
        _die_at(die_at)
    if disk_full_at is not None:
        _fill_disk_at(disk_full_at)
    if flock and sys.platform != "win32":
        _break_flock(flock)
    with (
        open(folder / "stdout", "w", encoding="utf-8") as sys.stdout,
        open(folder / "stderr", "w", encoding="utf-8", buffering=1) as sys.stderr,
        tuned(**SHORT_PAUSES | tuning),
    ):
        code = main(arguments)
    os._exit(code)


class Get:
    """`fetchsafe get --json …`, running. `flock` may be "no-op" or "unsupported"."""

    def __init__(self, scratch, *arguments, env=(), tuning=(), die_at=None, disk_full_at=None, flock=None):
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        (self._folder / "stderr").touch()
        variables = {**os.environ, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", **dict(env)}
        words = ["get", "--json", *map(str, arguments)]
        faults = die_at, disk_full_at, flock
        self.process = _context.Process(target=_run, args=(words, self._folder, variables, dict(tuning), *faults))
        self.process.start()

    def wait(self, timeout=100):
        """The exit code, "killed", or "hung"."""
        self.process.join(timeout)
        if self.process.exitcode is None:
            self.kill()
            return "hung"
        return "killed" if self.process.exitcode in (9, -9) else self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(encoding="utf-8")

    @property
    def json(self):
        return json.loads((self._folder / "stdout").read_text(encoding="utf-8"))
