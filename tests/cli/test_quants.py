"""Plain `get` of a repo with many quants lists them, and asks only a person."""

import asyncio
import io
import os
import sys

import pytest

import fetchsafe
from fetchsafe.cli import commands, quants
from tests.support.folders import read_files

SIZES = {"Q8_0": 3000, "Q2_K": 1000, "Q4_K_M": 2000}
FILES = {f"m-{name}.gguf": b"GGUF\x03" + bytes(size - 5) for name, size in SIZES.items()} | {"README.md": b"hi"}


@pytest.fixture
def get(hub, cli):
    hub.add_repo("org/m", FILES)
    return lambda *flags: cli("get", "org/m", "--local-dir", "out", *flags)


@pytest.fixture
def types(monkeypatch):
    def types(text, *, stdout_is_terminal=True, is_in_front=True):
        monkeypatch.delenv("CI", raising=False)
        monkeypatch.setattr(commands, "_can_ask", lambda: True)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: stdout_is_terminal, raising=False)
        monkeypatch.setattr(os, "tcgetpgrp", lambda _: os.getpgrp() if is_in_front else 0, raising=False)
        monkeypatch.setattr(quants, "_is_typed_within", lambda _: text is not None)
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))

    return types


def test_a_script_is_told_the_sizes_and_gets_all(get, tmp_path):
    assert "Q2_K (1.0 kB), Q4_K_M (2.0 kB), Q8_0 (3.0 kB); for one, name it, as in org/m:Q4_K_M" in get().stderr
    assert read_files(tmp_path / "out") == FILES
    assert "quants" not in get().stderr


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [("1\n", ["Q2_K"]), ("\n9\nq8_0\n", ["Q8_0"]), ("all\n", SIZES), ("", SIZES), (None, SIZES)],
)
def test_a_person_is_asked(get, types, tmp_path, typed, chosen):
    types(typed)
    assert "Which one?" in get().stderr
    assert set(read_files(tmp_path / "out")) == {"README.md", *(f"m-{name}.gguf" for name in chosen)}


@pytest.mark.parametrize("flags", [["--json"], ["--quiet"], ["--dry-run"], ["--include", "*"], ["README.md"], []])
def test_nobody_is_asked_where_a_script_may_be_waiting(get, types, flags):
    types("1\n", stdout_is_terminal=bool(flags))
    result = get(*flags)
    assert result.code == 0 and "Which one?" not in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX job control")
def test_a_background_job_is_not_asked(get, types):
    types("1\n", is_in_front=False)
    assert "all are selected" in get().stderr


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX terminal")
def test_the_question_gives_up_on_a_silent_terminal(monkeypatch):
    ours, theirs = os.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, encoding="ascii") as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        keyboard.write(b"1\n")
        assert quants.ask_for_quant({"Q2_K": 1}) == "Q2_K"
        monkeypatch.setattr(quants, "_PATIENCE", 0.01)
        assert quants.ask_for_quant({"Q2_K": 1}) is None
        keyboard.write(b"echo the next command\n")
        assert quants.ask_for_quant({"Q2_K": 1}) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_a_program_chooses_with_a_function(get, is_async):
    choice = {"choose_quant": lambda sizes: [name for name in sizes if sizes[name] < 2500][-1]}
    download = asyncio.run(fetchsafe.aget("org/m", **choice)) if is_async else fetchsafe.get("org/m", **choice)
    assert [file.path for file in download.files] == ["README.md", "m-Q4_K_M.gguf"]
