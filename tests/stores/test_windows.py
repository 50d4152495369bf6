"""What only Windows shows: files that others hold, its attributes, its shells and its error codes.

`python tools/dev.py windows` runs these under Wine. test_other_systems.py has what can be shown by substitution.
"""

import contextlib
import os
import stat
import subprocess
import sys
import threading

import pytest

import fetchsafe as api
from fetchsafe.runtime import portable
from fetchsafe.stores import disk, gate, writers
from fetchsafe.stores.state.claims import Claims
from tests.download.tuning import tuned
from tests.support.builders import KIB, MIB, shard_name, sharded_model
from tests.support.folders import assert_holds, write_files
from tests.support.systems import WINE

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or `tools/dev.py windows`")

MODEL = sharded_model(2, 96 * KIB)
SHARD = shard_name(2, 2)


@pytest.fixture
def model(hub, folder):
    hub.add_repo("org/model", MODEL)
    return api.get("org/model", local_dir=folder).path


@pytest.fixture(autouse=True)
def no_wait_has_run_out(monkeypatch):
    monkeypatch.setattr(disk, "_gave_up_waiting_at", float("-inf"))


@contextlib.contextmanager
def closed_after(seconds, file):
    timer = threading.Timer(seconds, file.close)
    timer.start()
    yield
    timer.join()


def test_a_path_and_its_open_file_have_one_stat(model):
    with (model / SHARD).open("rb") as file:
        assert disk.stat_of(file.fileno()) == disk.stat_of(str(model / SHARD))


def test_a_claim_is_released_while_another_process_reads_it(tmp_path):
    first, second = Claims(str(tmp_path)), Claims(str(tmp_path))
    assert first.take("key") is None
    with disk.File(str(tmp_path / "key.claim")):
        first.release("key")
    assert second.take("key") is None


@pytest.mark.slow
def test_three_gets_share_a_folder_and_leave_no_claim(hub, fetchsafe, folder):
    files = {f"{number}.txt": str(number) * 50 for number in range(100)}
    hub.add_repo("org/model", files)
    results = [child.wait() for child in [fetchsafe.spawn("get", "org/model", "--local-dir", folder) for _ in "123"]]
    assert [result.code for result in results] == [0, 0, 0], results
    assert_holds(folder, files)
    assert not list(folder.rglob("*.claim"))


@pytest.mark.slow
def test_a_repair_outwaits_a_scanner(model):
    os.truncate(model / SHARD, KIB)
    with closed_after(3, (model / SHARD).open("rb")):
        assert api.repair(model).ok
    assert_holds(model, MODEL)


@pytest.mark.parametrize("opener", [lambda path: open(path, "rb"), disk.File], ids=["plainly", "sharing"])  # noqa: SIM115
def test_a_repair_says_that_a_program_has_the_file_open_and_sets_nothing_aside(model, cli, opener):
    os.truncate(model / SHARD, KIB)
    with opener(str(model / SHARD)), tuned(held_file_wait=0.1):
        result = cli("repair", model)
    assert result.code and f"{SHARD}: another program has it open" in result.stdout + result.stderr, result
    assert (model / SHARD).stat().st_nlink == 1 and not list((model / ".fetchsafe").rglob(SHARD))
    assert cli("repair", model).code == 0


def test_what_is_written_during_the_wait_is_not_lost(tmp_path):
    path, new = (write_files(tmp_path, {name: name}) / name for name in ("old", "new"))
    examined = gate.Examined(disk.stat_of(str(path)), "kept")
    with path.open("rb") as reader:

        def proof(name):
            if not reader.closed and tries:
                reader.close()
                path.write_bytes(b"edited")
            tries.append(name)
            return examined(name)

        tries = []
        with pytest.raises(gate.Refused):
            gate.give_up(str(path), proof, replacement=str(new))
    assert path.read_bytes() == b"edited"


def test_clean_goes_on_past_a_leftover_that_is_open(model, cli):
    paths = [model / f".cache/huggingface/download/{name}.incomplete" for name in "abc"]
    for path in paths:
        path.write_bytes(b"left")
        os.utime(path, (0, 0))
    with paths[1].open("rb"), tuned(held_file_wait=0.1):
        result = cli("clean", model, "--yes")
    assert [path.exists() for path in paths] == [False, True, False]
    assert result.code == 3 and "b.incomplete (cannot be removed: another program has it open)" in result.stdout, result


@pytest.mark.parametrize(("mode", "is_written"), [("rb", False), ("ab", True)])
def test_a_writer_is_told_from_a_reader(model, mode, is_written):
    path = str(model / SHARD)
    with open(path, mode):
        assert writers.is_open_for_writing(path, disk.stat_of(path)) == is_written


def test_a_read_only_file_is_repaired(model):
    os.truncate(model / SHARD, KIB)
    (model / SHARD).chmod(stat.S_IREAD)
    assert api.repair(model).ok
    assert_holds(model, MODEL)


def test_a_write_far_beyond_the_end_makes_the_file_sparse(tmp_path):
    with disk.File(str(tmp_path / "partial"), new=True) as file:
        file.write_at(8 * MIB, b"end")
        assert file.read_at(8 * MIB - 1, 9) == b"\0end"
    if WINE:
        pytest.skip("Wine has no sparse attribute")
    assert (tmp_path / "partial").stat().st_file_attributes & stat.FILE_ATTRIBUTE_SPARSE_FILE


def test_a_junction_that_leads_back_is_not_followed(model):
    import _winapi

    with contextlib.suppress(OSError):
        _winapi.CreateJunction(str(model), str(model / "again"))
    if not (model / "again" / SHARD).exists():
        pytest.skip("junctions cannot be made here")
    assert portable.is_junction(str(model / "again"))
    assert not [name for name, _ in disk.walk(str(model)) if name.startswith("again/")]
    assert api.verify(model).ok


def test_names_that_differ_in_case_never_displace_each_other(hub, folder):
    hub.add_repo("org/model", {"A.txt": "upper", "a.txt": "lower"})
    api.get("org/model", "a.txt", local_dir=folder)
    with pytest.raises(api.ListingError, match="collide"):
        api.get("org/model", "A.txt", local_dir=folder)
    assert_holds(folder, {"a.txt": "lower"})


def test_redirected_output_is_utf_8(hub, fetchsafe, tmp_path):
    hub.add_repo("org/model", MODEL)
    folder, plain = tmp_path / "我的模型", {"PYTHONIOENCODING": None}
    assert fetchsafe("get", "org/model", "--local-dir", folder, env=plain).stdout == f"{folder}\n"
    os.truncate(folder / SHARD, KIB)
    assert f"fetchsafe repair {folder}" in fetchsafe("verify", folder, env=plain).stdout


def test_a_refused_connection_is_called_that(cli, dead_endpoint):
    assert "refused" in cli("get", "org/model", "--endpoint", dead_endpoint, "--retry-for", "0").stderr


def test_run_passes_on_the_code_of_a_crash(fetchsafe):
    crash = "import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint(0xC0000005))"
    assert fetchsafe("run", "--", sys.executable, "-c", crash).code == 0xC0000005


def test_wildcards_are_expanded(hub, cli):
    hub.add_repo("org/model", MODEL)
    folder = api.get("org/model", local_dir="m[1]").path
    assert cli("verify", "m[1]\\*.safetensors").code == 0
    os.truncate(folder / SHARD, KIB)
    assert (cli("verify", "m[1]\\*.safetensors").code, cli("audit", "m*").code) == (1, 1)
    assert (cli("verify", "m[1]\\*.gguf").code, cli("audit", "m[1]\\*").code) == (3, 2)


def test_a_pattern_loses_the_single_quotes_that_cmd_passes_on(hub, cli, folder):
    hub.add_repo("org/model", {"a.txt": "a", "b.dat": "b"})
    assert cli("get", "org/model", "--local-dir", folder, "--exclude", "'*.dat'").code == 0
    assert_holds(folder, {"a.txt": "a"})


@pytest.mark.slow
def test_a_hint_runs_in_cmd_as_printed(hub, cli, tmp_path):
    hub.add_repo("org/model", MODEL)
    folder = api.get("org/model", local_dir=tmp_path / "我的 model (1) & co").path
    os.truncate(folder / SHARD, KIB)
    hint = cli("verify", folder, "--json").json["hint"]
    assert subprocess.run(f"{sys.executable} -m {hint}", shell=True, capture_output=True).returncode == 0
    assert_holds(folder, MODEL)
