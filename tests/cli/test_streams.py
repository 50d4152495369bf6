"""Closed and full standard streams, and hang-ups."""

import os
import signal
import subprocess
import sys

import pytest

from mock_hub import faults
from tests.support.builders import MIB, random_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.process import sizes_now, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name == "nt" or not os.path.exists("/dev/full"), reason="needs a POSIX shell and /dev/full"),
]

FILES = {"config.json": b"{}", "big.bin": random_bytes(2 * MIB)}
GET = "get org/model --local-dir out"


def start(line, folder, before="", **streams):
    argv = ["sh", "-c", f'{before} exec "$0" -m fetchsafe {line}', sys.executable]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen(argv, cwd=folder, stdin=subprocess.DEVNULL, encoding="utf-8", **streams)


def run(line, folder, **streams):
    child = start(line, folder, **streams)
    out, err = child.communicate(timeout=120)
    assert "Traceback" not in (err or "") and "Exception ignored" not in (err or "")
    return child.returncode, out, err


@pytest.fixture
def unread_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full", "<&- 2>&-", ""])
def test_a_download_that_retries_does_not_need_stderr(hub, tmp_path, unread_pipe, redirect):
    hub.add_repo("org/model", FILES)
    hub.inject(faults.status(503), file="big.bin", times=1)
    code, out, _ = run(f"{GET} {redirect}", tmp_path, stderr=unread_pipe)
    assert (code, out) == (0, f"{tmp_path / 'out'}\n")
    assert_holds(tmp_path / "out", FILES)


@pytest.mark.parametrize("redirect", [">&-", ">/dev/full", "--json >/dev/full", ""])
def test_a_success_whose_result_is_lost_exits_3_with_the_work_done(hub, tmp_path, unread_pipe, redirect):
    hub.add_repo("org/model", FILES)
    code, _, err = run(f"{GET} {redirect}", tmp_path, stdout=unread_pipe)
    assert code == 3
    assert ("could not be written to stdout" in err) == bool(redirect)
    assert_holds(tmp_path / "out", FILES)


@pytest.mark.parametrize("redirect", [">&- 2>&-", "--json >/dev/full 2>/dev/full", ""])
def test_a_failure_keeps_its_code(hub, tmp_path, unread_pipe, redirect):
    write_files(tmp_path / "m", {"model.safetensors": b""})
    assert run(f"verify m {redirect}", tmp_path, stdout=unread_pipe)[0] == 1
    assert run(f"get --nonsense {redirect}", tmp_path, stdout=unread_pipe)[0] == 2


def test_help_that_is_lost_is_no_success(tmp_path):
    assert run("--help >/dev/full", tmp_path)[0] == 3


@pytest.mark.parametrize("line", ["explain <&-", "explain - <&-", "explain 0>/dev/null"])
def test_a_log_that_cannot_be_read_from_stdin_is_a_usage_error(tmp_path, line):
    code, _, err = run(line, tmp_path)
    assert code == 2 and "log" in err


def has_begun(folder):
    return any(size >= MIB for size in sizes_now(folder, "out/.fetchsafe/partial/*.part"))


def test_a_hang_up_is_an_interruption(hub, tmp_path):
    hub.add_repo("org/model", FILES)
    hub.inject(faults.stall(at=MIB), file="big.bin")
    child = start(GET, tmp_path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    wait_until(lambda: has_begun(tmp_path))
    child.send_signal(signal.SIGHUP)
    assert "progress is kept" in child.communicate(timeout=120)[1]
    assert child.returncode == 130


def test_a_hang_up_that_was_ignored_stays_ignored(tmp_path):
    os.mkfifo(tmp_path / "log")
    child = start("explain log", tmp_path, before="trap '' HUP;")
    with open(tmp_path / "log", "wb"):  # opens once the command is reading
        child.send_signal(signal.SIGHUP)
    child.communicate(timeout=120)
    assert child.returncode in (2, 3)
