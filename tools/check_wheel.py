"""Build the wheel, check what it ships, and run it from a clean environment outside the checkout."""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from mock_hub import MockHub
from tools.dev import ROOT, python_in

FILES = {"config.json": b'{"model_type": "tiny"}', "data/rows.csv": b"a,b\n1,2\n"}


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"wheel check failed: {complaint}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, MockHub() as hub:
        scratch = Path(name)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-qq", "--no-deps", "-w", name, str(ROOT)], check=True)
        (wheel,) = scratch.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
        strays = [item for item in names if not item.startswith(("fetchsafe/", "fetchsafe-"))]
        require(not strays, f"it ships {strays}")
        require("fetchsafe/py.typed" in names, "it lacks py.typed")
        require(any(item.endswith("/LICENSE") for item in names), "it lacks the licence")

        venv.create(scratch / "clean", with_pip=True)
        python = python_in(scratch / "clean")
        subprocess.run([python, "-m", "pip", "install", "-qq", "--no-compile", str(wheel)], check=True)
        hub.add_repo("org/model", FILES)
        variables = os.environ | hub.env | {"HF_HOME": str(scratch / "home"), "HF_TOKEN": "", "NO_PROXY": "*"}
        for command in (
            [str(Path(python).with_name("fetchsafe")), "get", "org/model", "--local-dir", "model"],
            [python, "-m", "fetchsafe", "verify", "model"],
        ):
            subprocess.run(command, cwd=scratch, env=variables, check=True)
        require(all((scratch / "model" / path).read_bytes() == data for path, data in FILES.items()), "wrong files")
    print(f"{wheel.name} works in a clean environment")


if __name__ == "__main__":
    main()
