"""Run or test fetchsafe from a checkout. Needs only Python: it sets up `.venv` itself.

python tools/dev.py run get org/model    the command itself
python tools/dev.py test [PYTEST ARGS]   the tests
python tools/dev.py quick [PYTEST ARGS]  the tests that are not slow and need no network
python tools/dev.py lowest [PYTEST ARGS] the tests, on the oldest dependencies that we declare (use Python 3.10)
python tools/dev.py fleet [PYTEST ARGS]  the tests on real Ray nodes, in namespaces with loopback alone
python tools/dev.py windows [PYTEST ARGS] the tests, on Windows builds of Python under Wine; --help says more
python tools/dev.py lint                 ruff, mypy and import-linter
python tools/dev.py wheel                build the wheel, and try it in a clean environment
python tools/dev.py add PACKAGE...       install more into .venv, such as ".[judges]"
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Older clients, and the caches that they made, are still everywhere. The tests find each through its variable.
OLDER_CLIENTS = {
    "FETCHSAFE_TEST_OLD_PYTHON": (".venv-hub0", "huggingface_hub==0.36.*"),
    "FETCHSAFE_TEST_HUB1_PYTHON": (".venv-hub1", "huggingface_hub==1.*"),
}


def python_in(folder: Path) -> str:
    return str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def call(*command: str, **options: object) -> None:
    if code := subprocess.call(command, **options):
        sys.exit(code)


def environment(name: str, *requirements: str) -> str:
    """The interpreter of a virtual environment that has the requirements."""
    folder = ROOT / name
    python = python_in(folder)
    wanted = (ROOT / "pyproject.toml").read_bytes() + repr((str(ROOT), requirements)).encode()
    receipt = folder / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if not (receipt.exists() and os.path.exists(python)):
        print(f"Setting up {name}: {' '.join(requirements)}", file=sys.stderr)
        if not os.path.exists(python):
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        call(python, "-m", "pip", "install", "-qq", *requirements, cwd=ROOT, stdout=sys.stderr)
        receipt.touch()
    return python


def run(arguments: list[str]) -> None:
    command = [environment(".venv", "-e", "."), "-m", "fetchsafe", *arguments]
    if os.name == "nt":
        call(*command)
    else:
        os.execv(command[0], command)  # so that signals reach fetchsafe itself


def test(arguments: list[str]) -> None:
    run_tests(environment(".venv", "-e", ".[test]"), arguments)


def quick(arguments: list[str]) -> None:
    test(["-m", "not slow and not network", *arguments])


def lowest(arguments: list[str]) -> None:
    declared = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("dependencies = [")[2].partition("]")[0]
    pins = [f"{name}=={floor}" for name, floor in re.findall(r'"([\w-]+)>=([\d.]+)', declared)]
    # The witness stays the current client, in an environment of its own.
    os.environ["FETCHSAFE_TEST_HF_PYTHON"] = environment(".venv-hub", "huggingface_hub", "numpy", "safetensors")
    run_tests(environment(".venv-lowest", "-e", ".[test]", *pins), arguments)


def run_tests(python: str, arguments: list[str]) -> None:
    # Where PYTHONDONTWRITEBYTECODE is set, each of the tests' children would compile the source afresh.
    call(python, "-m", "compileall", "-q", "src", cwd=ROOT)
    variables = os.environ | {name: environment(*client) for name, client in OLDER_CLIENTS.items()}
    # The tests wait on sockets and children for much of their time, so there are more workers than cores.
    workers = str(min((os.cpu_count() or 1) + 2, 12))
    call(python, "-m", "pytest", "-q", "-n", workers, "--dist", "worksteal", *arguments, cwd=ROOT, env=variables)


def fleet(arguments: list[str]) -> None:
    python = environment(".venv", "-e", ".[test,ray]")
    tests = [python, "-m", "pytest", "-q", "tests/cluster", *arguments]
    call(python, "-m", "tests.cluster.namespaces", *tests, cwd=ROOT)


def windows(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python tools/dev.py windows", epilog="Others go to pytest.", allow_abbrev=False)
    parser.add_argument("--python", action="append", help="a version to run on (default: 3.13, then 3.10)")
    parser.add_argument("--part", action="store_true", help="only the tests in tools/wine/part.txt, as CI does")
    parser.add_argument("--chaos", metavar="RUNS", help="this many chaos runs, in place of the tests")
    options, for_pytest = parser.parse_known_args(arguments)
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not all(map(shutil.which, ("wine", "micromamba"))):
        print("SKIPPED: the tests for Windows need wine and micromamba, on x86-64 Linux")
        return
    import wine

    command = ["pytest", "-q", "-n", str(min(os.cpu_count() or 1, 8)), "--dist", "worksteal", *for_pytest]
    # On Windows, a test that times out ends its worker without a word.
    command += ["-o", "faulthandler_timeout=150"]
    command += ["@tools/wine/part.txt"] if options.part else []
    command = ["tests.chaos", "--runs", options.chaos, "--jobs", "2"] if options.chaos else command
    uv = str(Path(environment(".venv-uv", "uv>=0.14")).with_name("uv"))
    with wine.server():
        pythons = [wine.Python(version, uv) for version in options.python or ("3.13", "3.10")]
        sys.exit(max([python.run("-m", *command) for python in pythons]))


def lint(_: list[str]) -> None:
    tools = Path(environment(".venv", "-e", ".[lint]")).parent
    for tool, *arguments in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
        call(str(tools / tool), *arguments, cwd=ROOT)


def wheel(_: list[str]) -> None:
    call(environment(".venv", "-e", ".[test]"), "-m", "tools.check_wheel", cwd=ROOT)


def add(requirements: list[str]) -> None:
    environment(".venv", *requirements)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("fetchsafe needs Python 3.10 or later")
    tasks = {task.__name__: task for task in (run, test, quick, lowest, fleet, windows, lint, wheel, add)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](sys.argv[2:])
