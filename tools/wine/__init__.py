"""conda-forge's Windows CPython under Wine, with the packages of pyproject.toml and this checkout's source.

All of it is made once, in the user's cache folder, and brought up to date when pyproject.toml changes.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from . import random_dll

ROOT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fetchsafe-wine"
PREFIX = HOME / "prefix"

# An installer on Linux writes shell scripts, where Windows needs programs.
_MAKE_LAUNCHERS = """
import importlib.metadata, sysconfig
from distlib.scripts import ScriptMaker
maker = ScriptMaker(None, sysconfig.get_path("scripts"))
maker.clobber, maker.variants = True, {""}
[hf] = importlib.metadata.entry_points(group="console_scripts", name="hf")
maker.make_multiple([f"hf = {hf.value}", "fetchsafe = fetchsafe.cli.main:run"])
"""


@contextlib.contextmanager
def server() -> Iterator[None]:
    """Keep Wine running, and end it with all its programs afterwards. Runs take turns, since they share it."""
    PREFIX.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            start_server()
            yield
        finally:
            subprocess.call(["wineserver", "--kill"], env=_variables())


def start_server() -> None:
    # Wine's services would hold the pipes of the first command, so they start apart from it.
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.call(["wineserver", "--persistent"], env=_variables(), **quiet)
    subprocess.check_call(["wine", "winecfg", "-v", "win10"], env=_variables(), **quiet)
    (PREFIX / "drive_c/windows/system32" / random_dll.NAME).write_bytes(random_dll.contents())


class Python:
    """Creating one sets it up, with the program `uv`. Wine's server must be running."""

    def __init__(self, version: str, uv: str) -> None:
        self._version = version
        self._folder = HOME / f"python{version}"
        self._packages = self._folder / "Lib/site-packages"
        wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
        receipt = self._folder / "installed"
        if not receipt.exists():
            self._install_python()
            receipt.touch()
        # Beside the standard library, where the tests' virtual environments find it too.
        shutil.copy2(Path(__file__).with_name("shims.py"), self._folder / "Lib/sitecustomize.py")
        (self._packages / "fetchsafe.pth").write_bytes(b"import os, sys; sys.path.append(os.environ['WINE_SOURCE'])\n")
        if receipt.read_text(encoding="ascii") != wanted:
            self._install_packages(uv)
            receipt.write_text(wanted, encoding="ascii")

    def run(self, *arguments: str) -> int:
        variables = _variables() | {
            "WINEPATH": f"Z:{self._folder};Z:{self._folder}/Library/bin",
            "WINE_SOURCE": f"Z:{ROOT}/src".replace("/", "\\"),
            "PYTHONPYCACHEPREFIX": f"Z:{HOME}/bytecode",
        }
        command = ["wine", str(self._folder / "python.exe"), *arguments]
        # Wine 8 cannot hand Python a Unix file as stdout, so the output comes through a pipe.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=variables, bufsize=0, **streams) as child:
            while output := child.stdout.read(4096):
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        return child.returncode

    def _install_python(self) -> None:
        print(f"Setting up Python {self._version} for Windows in {HOME}", file=sys.stderr)
        shutil.rmtree(self._folder, ignore_errors=True)
        places = ["--root-prefix", str(HOME / "mamba"), "--prefix", str(self._folder)]
        wanted = ["--platform", "win-64", "--channel", "conda-forge", f"python={self._version}"]
        subprocess.check_call(["micromamba", "create", "--quiet", "--yes", *places, *wanted])
        # Packages for any system land here, and Wine would take it for Lib.
        shutil.rmtree(self._folder / "lib", ignore_errors=True)

    def _install_packages(self, uv: str) -> None:
        # uv, since pip would read the requirements' markers for Linux.
        system = ["--python-platform", "windows", "--python-version", self._version, "--only-binary", ":all:"]
        place = ["--python", sys.executable, "--target", str(self._packages)]
        wanted = ["--requirements", "pyproject.toml", "--extra", "test", "--extra", "serve", "distlib"]
        subprocess.check_call([uv, "pip", "install", "--quiet", "--system-certs", *system, *place, *wanted], cwd=ROOT)
        if self.run("-c", _MAKE_LAUNCHERS):
            sys.exit(f"Python {self._version} for Windows does not run under this Wine")


def _variables() -> dict[str, str]:
    # Settings for this machine's Python and Hugging Face client do not suit the Windows ones.
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
    return kept | {
        "WINEPREFIX": str(PREFIX),
        # No .NET or browser, which Wine would download, no menu entries, and no mount manager, which slows each stat.
        # Microsoft's C runtime, since Wine's sets no errno when a lock is held.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,mountmgr.sys=;ucrtbase=n,b",
        "WINEDEBUG": "-all",
        "LC_ALL": "C.UTF-8",
    }
