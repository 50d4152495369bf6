"""A long-lived child that runs fetchsafe's command line, or huggingface_hub, once for each line of JSON that it reads.

It is run as a script, by any interpreter, so it imports nothing of the tests.
"""

import contextlib
import faulthandler
import importlib
import itertools
import json
import os
import pkgutil
import signal
import socket
import sys
import traceback

_PATIENCE = 120
_NOBODY = 65534
_DISK_CALLS = ("pwrite", "write", "fsync", "rename", "replace", "symlink", "link", "unlink", "mkdir", "ftruncate")


def hf(**options):
    from huggingface_hub import snapshot_download

    # A new process would not remember the listings, and would save them again.
    if listings := sys.modules.get("huggingface_hub._tree_cache"):
        listings._IN_MEMORY_TREE_CACHE.clear()
    try:
        snapshot_download(max_workers=1, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def fetchsafe(words, cwd, output):
    """The exit code. What the command prints goes to files in the folder `output`."""
    from fetchsafe.cli.main import main

    os.chdir(cwd)
    with (
        open(os.path.join(output, "stdout"), "w", encoding="utf-8") as stdout,
        open(os.path.join(output, "stderr"), "w", encoding="utf-8", buffering=1) as stderr,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        faulthandler.dump_traceback_later(_PATIENCE, exit=True, file=stderr)
        try:
            return main(words)
        except SystemExit as end:
            return end.code or 0
        except Exception:
            traceback.print_exc()
            return 70
        finally:
            faulthandler.cancel_dump_traceback_later()
            os.chdir(output)  # Windows cannot remove a process's working folder


def loaded_modules():
    return list(sys.modules)


def _imported_late():
    """Another user may not be allowed to read this Python or this checkout."""
    [root] = importlib.import_module("fetchsafe").__path__
    for package in ("check", "cli", "commands", "download", "formats", "sources", "stores"):
        yield from (each.name for each in pkgutil.walk_packages([f"{root}/{package}"], f"fetchsafe.{package}."))
    yield from ("anyio._backends._asyncio", "encodings.idna", "encodings.utf_8_sig", "psutil")


def fetchsafe_apart(modules, die_at=None, elsewhere=False, other_user=False, **command):
    """Runs the command in a process of its own. Loading `modules` here spares each such process the time."""
    for name in [*modules, *(_imported_late() if other_user else ())]:
        if name not in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    if hasattr(os, "fork") and (child := os.fork()):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if elsewhere:
        socket.gethostname = lambda: "another-container"
    if other_user:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    if die_at is not None:
        _die_before_disk_call(die_at)
    return os._exit(fetchsafe(**command))


def _die_before_disk_call(number):
    counter = itertools.count()

    def wrap(real):
        def call(*args, **kwargs):
            if next(counter) >= number:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
            return real(*args, **kwargs)

        return call

    for name in _DISK_CALLS:
        if hasattr(os, name):
            setattr(os, name, wrap(getattr(os, name)))


def _serve():
    questions, answers = sys.stdin, sys.stdout
    with open(os.devnull, encoding="ascii") as sys.stdin, contextlib.redirect_stdout(sys.stderr):
        for line in questions:
            name, options = json.loads(line)
            print(json.dumps(globals()[name](**options)), file=answers, flush=True)


if __name__ == "__main__":
    del sys.path[0]  # our modules' names must not hide anyone else's
    _serve()
