"""Runs a command line as a user would: in a child process."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.hints import assert_hints_fit

_TIMEOUT = 120

# The interpreter whose `hf` is the witness: another one, when ours has an old huggingface_hub.
WITNESS_PYTHON = os.environ.get("FETCHSAFE_TEST_HF_PYTHON", sys.executable)


def hf_beside(python):
    """On Windows, a Python that is in no virtual environment has its programs in Scripts."""
    folder = os.path.dirname(python)
    return shutil.which("hf", path=os.pathsep.join([folder, os.path.join(folder, "Scripts")]))


def find_script(name):
    path = hf_beside(WITNESS_PYTHON) if name == "hf" else shutil.which(name, path=sysconfig.get_path("scripts"))
    if path is None:
        pytest.skip(f"{name} is not installed beside this Python")
    return path


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"still not so after {timeout} s")
        time.sleep(0.01)


def sizes_now(folder, pattern):
    """Of files that a running command may rename between our listing and our stat."""
    sizes = []
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sizes


@dataclass(repr=False)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


class Child:
    """A running command. Its output goes to files, so it never blocks on a pipe and can be read at any time."""

    def __init__(self, argv, folder, env, cwd, stdin):
        self._folder = folder
        (folder / "stdin").write_bytes(stdin.encode("utf-8") if isinstance(stdin, str) else stdin or b"")
        variables = {**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})}
        with (
            (folder / "stdin").open("rb") as given,
            (folder / "stdout").open("wb") as stdout,
            (folder / "stderr").open("wb") as stderr,
        ):
            self.process = _start(
                [str(word) for word in argv],
                env={name: str(value) for name, value in variables.items() if value is not None},
                cwd=cwd,
                stdin=given,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process.poll() is None

    @property
    def stdout(self):
        return self._read("stdout")

    @property
    def stderr(self):
        return self._read("stderr")

    def wait(self, timeout=_TIMEOUT):
        try:
            return Result(self.process.wait(timeout), self.stdout, self.stderr)
        except subprocess.TimeoutExpired:
            result = self.kill()
        return pytest.fail(f"{self.process.args} still ran after {timeout} s\n{result}")

    def kill(self):
        """kill -9, and wait."""
        self.process.kill()
        return Result(self.process.wait(), self.stdout, self.stderr)

    def terminate(self):
        self.process.terminate()
        return self.wait()

    def interrupt(self):
        """Ctrl-C, and wait."""
        if sys.platform == "win32":
            pytest.skip("Windows cannot send Ctrl-C to one process")
        self.process.send_signal(signal.SIGINT)
        return self.wait()

    def _read(self, name):
        return (self._folder / name).read_bytes().decode("utf-8", "replace").replace("\r\n", "\n")


def _start(argv, **options):
    # A shell's background jobs ignore SIGINT, and so would their children. A handler is not inherited.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.Popen(argv, **options)


class Command:
    """Call it to run and wait. In `env`, None removes a variable. Leaving the `with` kills what still runs."""

    def __init__(self, argv, cwd):
        self._argv = argv
        self._cwd = cwd
        self._children = []
        self._scratch = Path(tempfile.mkdtemp(prefix="test-output-"))

    def __call__(self, *args, env=None, cwd=None, stdin=None, timeout=_TIMEOUT):
        result = self.spawn(*args, env=env, cwd=cwd, stdin=stdin).wait(timeout)
        if self._argv[-1] == "fetchsafe":
            assert_hints_fit(args, result.stdout + result.stderr)
        return result

    def spawn(self, *args, env=None, cwd=None, stdin=None):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        child = Child([*self._argv, *args], folder, env, cwd or self._cwd, stdin)
        self._children.append(child)
        return child

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for child in self._children:
            child.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)
