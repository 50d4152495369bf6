"""The command contract: help, errors, JSON, signals and completion."""

import os
import shutil
import subprocess

import pytest

from fetchsafe import __version__
from fetchsafe.cli.parser import build
from mock_hub import faults
from tests.support.builders import MIB, random_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.process import sizes_now, wait_until

COMMANDS = list(build()[1])


def test_the_version_flag_prints_the_name_and_version(cli):
    assert cli("--version").stdout == f"fetchsafe {__version__}\n"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_fits_two_screens_and_has_examples_and_exit_codes(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(*command, "--help")
    lines = result.stdout.splitlines()
    assert result.code == 0
    assert len(lines) <= 48 and max(map(len, lines)) <= 80
    assert "examples:" in lines and "exit codes:" in lines


def test_help_does_not_load_the_engine(fetchsafe):
    imports = fetchsafe("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "argparse" in imports
    assert not any(name in imports for name in ("httpx", "rich", "huggingface_hub", "fetchsafe.ops"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["get"],
        ["verify"],
        ["fetch", "org/model"],
        ["get", "org/model", "--tokn", "secret-value"],
        ["get", "org/model", "--connections", "0"],
        ["get", "org/model", "--limit-rate", "fast"],
        ["get", "org/model", "--type", "bucket"],
        ["get", "org/model", "--revision", "../../x"],
        ["get", "org/model", "--endpoint", "https://user:secret-value@"],
        ["get", "a/b/c/../d"],
    ],
)
def test_a_wrong_command_line_is_one_line_a_hint_and_a_json_document(cli, arguments):
    result = cli(*arguments, "--json")
    error, hint = result.stderr.splitlines()
    assert result.code == 2
    assert error.startswith("error: ") and hint.startswith("hint: ")
    assert (result.json["schema"], result.json["status"], result.json["findings"]) == (1, "error", [])
    assert "secret-value" not in result.stdout + result.stderr


def test_quiet_prints_the_path_alone(hub, cli, tmp_path):
    hub.add_repo("org/model", {"a.txt": "a"})
    result = cli("get", "org/model", "--local-dir", "out", "--quiet")
    assert (result.stdout, result.stderr) == (f"{tmp_path / 'out'}\n", "")


def test_a_failed_download_reports_each_file_in_json(hub, cli):
    hub.add_repo("org/model", {"good.txt": "good", "bad.txt": "always wrong"})
    hub.inject(faults.corrupt(0), file="bad.txt")
    result = cli("get", "org/model", "--json")
    assert (result.code, result.json["status"], result.json["error"]["kind"]) == (3, "incomplete", "wrong-bytes")
    assert {file["path"]: file["state"] for file in result.json["files"]} == {
        "bad.txt": "failed",
        "good.txt": "fetched",
    }


def test_names_are_never_markup_or_escapes(hub, cli):
    hub.add_repo("org/model", {"[bold]a\x1b[2J.txt": "a"})
    if os.name == "nt":
        pytest.skip("Windows has no such names")
    result = cli("get", "org/model", "--dry-run")
    assert "[bold]a" in result.stdout and "\x1b" not in result.stdout


@pytest.mark.parametrize("how", ["interrupt", "terminate", "kill"])
def test_a_stopped_download_resumes_with_other_flags_and_another_endpoint(hub, make_hub, fetchsafe, tmp_path, how):
    files = {"big.bin": random_bytes(6 * MIB)}
    hub.add_repo("org/model", files)
    hub.inject(faults.stall(at=4 * MIB))
    child = fetchsafe.spawn("get", "org/model", "--local-dir", "out", "--connections", "1", "--json")
    wait_until(lambda: 4 * MIB in sizes_now(tmp_path, "out/.fetchsafe/partial/*.part"))
    getattr(child, how)()
    stopped = child.wait()
    if how != "kill" and os.name != "nt":
        assert (stopped.code, stopped.json["status"]) == (130, "interrupted")
        assert "Traceback" not in stopped.stderr
    assert not (tmp_path / "out/big.bin").exists()

    other = make_hub(mirror_of=hub)
    assert fetchsafe("get", "org/model", "--local-dir", "out", "--endpoint", other.url).code == 0
    assert_holds(tmp_path / "out", files)
    # A kill may land between the last write and its entry in the journal.
    assert 2 * MIB <= other.log.bytes_served() <= (3 if how == "kill" else 2) * MIB


def test_an_interrupted_run_still_says_what_it_set_aside(hub, fetchsafe, tmp_path):
    hub.add_repo("org/model", {"config.json": b"{}", "big.bin": random_bytes(2 * MIB)})
    hub.inject(faults.stall(at=MIB), file="big.bin")
    config = write_files(tmp_path / "out", {"config.json": b'{"mine": true}'}) / "config.json"
    child = fetchsafe.spawn("get", "org/model", "--local-dir", "out", "--quiet")
    wait_until(lambda: config.read_bytes() == b"{}")
    stopped = child.interrupt()
    (kept,) = (tmp_path / "out/.fetchsafe").rglob("*config.json*")
    assert kept.read_bytes() == b'{"mine": true}'
    assert stopped.code == 130 and f"config.json was set aside, as {kept}" in stopped.stderr


@pytest.mark.skipif(not shutil.which("bash") or os.name == "nt", reason="needs bash")
@pytest.mark.parametrize(
    ("words", "expected"), [("ver", "verify"), ("get --local", "--local-dir"), ("get --weights safe", "safetensors")]
)
def test_bash_completion(cli, words, expected):
    script = cli("completion", "bash").stdout
    function = script.rpartition("-F ")[2].split()[0]
    ask = f"COMP_WORDS=(fetchsafe {words}); COMP_CWORD={len(words.split())}; {function}; echo ${{COMPREPLY[@]}}"
    assert subprocess.run(["bash"], input=f"{script}\n{ask}".encode(), capture_output=True).stdout.split() == [
        expected.encode()
    ]


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_zsh_completion_is_valid_and_knows_every_command(cli):
    script = cli("completion", "zsh").stdout
    assert subprocess.run(["zsh", "-n"], input=script.encode()).returncode == 0
    assert all(f"_shtab_fetchsafe_{name}_options" in script for name in COMMANDS)


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX Ctrl-C")
def test_an_interrupted_forced_download_says_to_drop_the_flag(hub, fetchsafe):
    hub.add_repo("org/model", {"big.bin": random_bytes(2 * MIB)})
    hub.inject(faults.stall(at=MIB))
    child = fetchsafe.spawn("get", "org/model", "--force-download")
    hub.log.wait_for_bytes(MIB)
    assert "hint: run it again without --force-download to continue" in child.interrupt().stderr
