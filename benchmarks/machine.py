"""Facts about this machine: where to put files, and what the figures were measured on."""

import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def file_system(folder: Path) -> str:
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text(encoding="utf-8").splitlines()]
        # Of several mounts on one point, the last is the one in effect.
        above = {point: kind for point, kind in mounts if folder.resolve().is_relative_to(point)}
        return above[max(above, key=len)]
    return "disk"


def memory_folder() -> Path:
    shared = Path("/dev/shm")
    return shared if os.access(shared, os.W_OK) else Path(tempfile.gettempdir())


def disk_folder() -> Path:
    usual = Path(tempfile.gettempdir())
    return Path("/var/tmp") if file_system(usual) == "tmpfs" else usual


def describe() -> str:
    facts = [f"{os.cpu_count()} cores", _processor(), platform.system(), f"Python {platform.python_version()}"]
    for package in ("fetchsafe", "huggingface_hub"):
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    with suppress(OSError):
        facts.append(subprocess.check_output(["aria2c", "--version"], encoding="utf-8").splitlines()[0])
    return ", ".join(facts)


def _processor() -> str:
    with suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        has_sha = "sha_ni" in fields["flags"].split()
        return f"{fields['model name']} {'with' if has_sha else 'without'} SHA instructions"
    return platform.machine()
