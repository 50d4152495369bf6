"""Times whole processes."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Argv = Sequence[str | Path]

_TIMEOUT = 3600


class RunFailed(Exception):
    """A tool is missing, failed, or left a wrong result."""


@dataclass(frozen=True)
class Sample:
    wall: float
    cpu: float
    rss: float
    server_cpu: float = 0.0
    served: float = 0.0
    """Bytes of files that the server sent, as a share of their size. 0 where it does not count them."""


def program(name: str, *, with_packages: bool = False) -> list[str | Path]:
    return [sys.executable, "-I", *([] if with_packages else ["-S"]), Path(__file__).parent / "programs" / f"{name}.py"]


def clean_environment(home: Path) -> dict[str, str]:
    """Default settings for every tool: no token, proxy, config file or warm cache."""
    kept = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH")
    return {name: os.environ[name] for name in kept if name in os.environ} | {
        "HOME": str(home),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }


def hiding_sha(env: dict[str, str]) -> dict[str, str]:
    """The environment in which neither OpenSSL, and so hashlib, nor stringzilla sees an x86 CPU's SHA instructions."""
    paths = filter(None, [str(Path(__file__).parent / "without_sha"), env.get("PYTHONPATH")])
    return env | {"OPENSSL_ia32cap": ":~0x20000000", "PYTHONPATH": os.pathsep.join(paths)}


def measure(commands: Sequence[Argv], env: Mapping[str, str], scratch: Path) -> tuple[Sample, str]:
    """Run commands one after the other. Returns their total cost and the last one's stdout."""
    samples = [_measure_one(argv, env, scratch) for argv in commands]
    total = Sample(sum(s.wall for s in samples), sum(s.cpu for s in samples), max(s.rss for s in samples))
    return total, _text(scratch / "stdout")


def _measure_one(argv: Argv, env: Mapping[str, str], scratch: Path) -> Sample:
    report = scratch / "usage"
    with (scratch / "stdout").open("wb") as stdout, (scratch / "stderr").open("wb") as stderr:
        launcher = subprocess.Popen(
            [*program("launch"), report, *argv],
            env=env,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        launcher.wait(_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise RunFailed(f"{argv[0]} still ran after {_TIMEOUT} s") from None
    finally:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
    if launcher.returncode:
        raise RunFailed(f"cannot start {argv[0]}; is it installed?")
    code, wall, cpu, rss = map(float, _text(report).split())
    if code:
        output = (_text(scratch / "stdout") + _text(scratch / "stderr"))[-1500:]
        raise RunFailed(f"{shlex.join(map(str, argv))} exited {code:.0f}\n{output}")
    return Sample(wall, cpu, rss)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
