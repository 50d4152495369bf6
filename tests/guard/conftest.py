"""Programs to run under `fetchsafe run`, in environments that do not have fetchsafe."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.process import WITNESS_PYTHON

OLDER = {"0.x": os.environ.get("FETCHSAFE_TEST_OLD_PYTHON"), "1.x": os.environ.get("FETCHSAFE_TEST_HUB1_PYTHON")}


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """Reaches the packages beside the witness's huggingface_hub, but not their .pth files, and so not fetchsafe."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=os.name != "nt")
    where = "import huggingface_hub; print(huggingface_hub.__path__[0])"
    packages = Path(subprocess.check_output([WITNESS_PYTHON, "-c", where], text=True).strip()).parent
    paths = sysconfig.get_paths(
        "venv" if sys.version_info >= (3, 11) else sysconfig.get_default_scheme(), {"base": folder}
    )
    Path(paths["purelib"], "borrowed.pth").write_text(f"{packages}\n", "utf-8")
    python = Path(paths["scripts"], "python")
    assert subprocess.run([python, "-I", "-c", "import fetchsafe"], capture_output=True).returncode
    return python


@pytest.fixture(params=["0.x", "1.x", "2.x"])
def any_python(request, bare_python):
    return OLDER.get(request.param, bare_python) or pytest.skip(f"no huggingface_hub {request.param} is given")


@pytest.fixture
def run(fetchsafe, bare_python):
    """Runs Python source. `run.spawn` does not wait."""

    def spawn(source, *flags, python=bare_python, **options):
        return fetchsafe.spawn("run", *flags, "--", python, "-c", source, **options)

    def wait(*arguments, **options):
        return spawn(*arguments, **options).wait()

    wait.spawn = spawn
    return wait


@pytest.fixture
def judges():
    if sys.executable != WITNESS_PYTHON or not all(
        map(importlib.util.find_spec, ["transformers", "torch", "datasets"])
    ):
        pytest.skip("the judges are not installed")
