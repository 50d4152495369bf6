"""What a person sees while a download runs, in a terminal and in a log."""

import os
import re
import subprocess
import sys

import pytest

from fetchsafe.cli import progress
from fetchsafe.cli.screen import Line, fitted, start_line
from fetchsafe.runtime.monitor import Notice, Progress
from mock_hub import faults
from tests.support.builders import MIB, random_bytes

pytestmark = pytest.mark.slow


def test_a_log_gets_a_line_now_and_then(capsys, monkeypatch):
    now = 0.0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    display = progress.Display(quiet=False, bars=True)
    for tick in range(36_000):
        now = tick / 10
        display(Progress("downloading", tick * 10**6, 72 * 10**9, 1, 30, tick * 10**6))
    lines = capsys.readouterr().err.splitlines()
    assert 30 < len(lines) < 100
    figures = r"3\d\.\d of 72\.0 GB, 1/30 files, 10\.0 MB/s, ETA 1 h 0\d min"
    assert re.fullmatch(rf"\d\d:\d\d:\d\d downloading: {figures}", lines[-1])


def test_a_storm_of_retries_is_summed_up(capsys):
    display = progress.Display(quiet=False, bars=True)
    for number in range(500):
        display(Notice("retry", f"file {number}: reset"))
    assert 10 < len(capsys.readouterr().err.splitlines()) < 20


def test_a_long_detail_wraps_under_its_name_and_a_command_never_wraps():
    label, rest = fitted(Line("model.safetensors", "damaged  ", detail="word " * 30), 60)
    assert max(map(len, (label + rest).splitlines())) <= 60
    assert "\n" not in fitted(Line("fetchsafe repair " + "a b " * 40, "hint: ", verbatim=True), 60)[1]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_shows_speed_eta_files_and_retries(hub, tmp_path):
    hub.add_repo("org/model", {"[red]weights.bin": random_bytes(2 * MIB)})
    hub.inject(faults.throttle(MIB // 2))
    hub.inject(faults.cut(after=600_000), times=1)
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "fetchsafe", "get", "org/model", "--connections", "1"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises((OSError, StopIteration)):
            while True:
                screen += next(iter(lambda: terminal.read(4096), b""))
    assert child.returncode == 0
    assert all(
        word in screen.decode() for word in ("Downloading", "B/s", "ETA", "[red]weights.bin", "retry", "verified")
    )


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_notice_under_run_leaves_the_line_of_the_programs_bar(monkeypatch):
    import fcntl
    import struct
    import termios

    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w", encoding="utf-8") as stream:
        start_line(stream)
        stream.flush()
        assert shown.read(100) == b" " * 50 + b"\r"
