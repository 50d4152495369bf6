"""Real clients wait ten minutes for one cold file. CI leaves it out, since its name does not begin with `test_`.

python tools/dev.py test tests/server/long_wait.py -s
"""

import contextlib
import shutil
import sys
import time

import pytest

from mock_hub import faults
from tests.server.programs import NODE_FETCH, PYTHONS
from tests.support.builders import MIB, random_bytes
from tests.support.process import Command, hf_beside, wait_until

SECONDS, NAME = 600, "model-Q8_0.gguf"


@pytest.mark.timeout(2 * SECONDS)
def test_each_client_waits_ten_minutes_for_one_download(hub, fetchsafe, tmp_path):
    data = b"GGUF\x03" + bytes(19) + random_bytes(6 * MIB)
    repo = hub.add_repo("org/model-GGUF", {NAME: data})
    hub.inject(faults.throttle(len(data) / (SECONDS + 20), shared=True))
    server = fetchsafe.spawn("serve", "--pull", "--port=0", "--cache-dir=store")
    wait_until(lambda: server.stdout.endswith("\n"))
    url = f"{(endpoint := server.stdout.strip())}/{repo.id}/resolve/main/{NAME}"
    hfs = {f"hf {version}": python and hf_beside(python) for version, python in PYTHONS.items()}
    commands = {name: [hf, "download", repo.id] for name, hf in hfs.items()} | {
        "fetchsafe": [sys.executable, "-m", "fetchsafe", "get", repo.id, "--allow-broken-upstream"],
        "node": [shutil.which("node"), "-e", NODE_FETCH, url, NAME],
        "curl": [shutil.which("curl"), "-fsO", url],
        "wget": [shutil.which("wget"), "-q", "--tries=1", url],
        "aria2c": [shutil.which("aria2c"), "-q", "--max-tries=1", url],
        "llama.cpp": [shutil.which("llama-completion"), "-hf", f"{repo.id}:Q8_0"],  # which then finds no model in it
    }
    print("\nnot installed:", [name for name, argv in commands.items() if not argv[0]])

    with contextlib.ExitStack() as stack:
        began, children, results = time.monotonic(), {}, {}
        for name in (name for name, argv in commands.items() if argv[0]):
            (home := tmp_path / name).mkdir()
            env = {"HF_ENDPOINT": endpoint, "MODEL_ENDPOINT": endpoint, "HF_HUB_CACHE": home}
            children[name] = stack.enter_context(Command(commands[name], home)).spawn(env=env)
        for name, child in children.items():
            ended = child.wait(SECONDS * 1.5)
            is_right = [path.read_bytes() for path in (tmp_path / name).rglob(NAME)] == [data]
            results[name] = is_right and (ended.code == 0 or name == "llama.cpp")
            print(f"{name}: exit {ended.code}, right bytes: {is_right}, {time.monotonic() - began:.0f} s")
            print(ended.stderr[-600:] * (not results[name]), end="")

    assert all(results.values()), results
    assert time.monotonic() - began > SECONDS and hub.log.bytes_served() <= 1.05 * len(data)
