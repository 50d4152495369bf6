"""`repair` on folders. Costs are what the server logged."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.cli import commands
from fetchsafe.cli.main import main
from fetchsafe.core.blocks import BLOCK
from fetchsafe.stores.destination import Destination
from mock_hub import TOKEN, faults
from tests.formats.specimens import aria2_control
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.origins import faults_in, flip, link, overwrite, run, state_of, timeless
from tests.support.process import Command

NAME = "model.safetensors"
DATA = safetensors_bytes(3 * MIB + 300 * KIB)
FILES = {NAME: DATA, "config.json": b'{"layers": 3}\n'}


@pytest.fixture
def folder(hub, tmp_path):
    hub.add_repo("org/model", FILES)
    return write_files(tmp_path / "model", FILES)


def repair(target, **options):
    return fetchsafe.repair(target, repo="org/model", **options)


def assert_undo_gives(folder, spoilt):
    assert [finding.path for finding in fetchsafe.repair(folder, undo=True).repaired] == [NAME]
    assert (folder / NAME).read_bytes() == spoilt


def leave_to_aria2(path):
    overwrite(path, MIB, bytes(MIB))
    os.truncate(path, 3 * MIB)
    Path(f"{path}.aria2").write_bytes(aria2_control(len(DATA), MIB, bytes([0b1010_0000])))


def punch(path):
    overwrite(path, 64 * KIB, bytes(8 * KIB))
    overwrite(path, 2 * MIB, bytes(100 * KIB))


# How to do the damage, whether block sums were recorded, and the bytes to fetch.
REPAIRS = {
    "tail": (lambda path: os.truncate(path, 3 * MIB + 5), False, len(DATA) - 3 * MIB - 5),
    "blocks": (lambda path: (flip(path, 5000), flip(path, 2 * BLOCK + 1)), True, 2 * BLOCK),
    "block and tail": (lambda p: (flip(p, 5000), os.truncate(p, 3 * BLOCK)), True, len(DATA) - 2 * BLOCK),
    "zeroed runs": (punch, False, 108 * KIB),
    "aria2 pieces": (leave_to_aria2, False, len(DATA) - 2 * MIB),
    "surplus": (lambda path: overwrite(path, len(DATA), b"more"), False, 0),
    "fallback": (flip, False, len(DATA)),
    "web page": (lambda path: path.write_bytes(b"<html><title>Sign in</title>"), False, len(DATA)),
}


@pytest.mark.parametrize("case", REPAIRS)
def test_only_the_damage_is_fetched(hub, folder, case):
    spoil, is_recorded, cost = REPAIRS[case]
    if is_recorded:
        fetchsafe.get("org/model", local_dir=folder)
    spoil(folder / NAME)
    spoilt, before = (folder / NAME).read_bytes(), state_of(folder)

    plan = repair(folder, dry_run=True)
    assert (plan.exit_code, plan.bytes_to_fetch, plan.bytes_kept) == (
        3 if case == "fallback" else 1,
        cost,
        len(DATA) - cost,
    )
    assert (state_of(folder), hub.log.bytes_served()) == (before, 0)
    hub.log.clear()
    report = repair(folder)

    assert (report.status, [finding.path for finding in report.repaired]) == ("verified", [NAME])
    assert (hub.log.bytes_served(), report.bytes_fetched, report.bytes_kept) == (cost, cost, len(DATA) - cost)
    assert_holds(folder, FILES)
    assert fetchsafe.verify(folder, offline=True).ok
    assert_undo_gives(folder, spoilt)


def test_a_files_own_zeros_are_not_called_a_hole_nor_priced_as_one(hub, tmp_path):
    with_bias = DATA[:5000] + bytes(8 * KIB) + DATA[5000 + 8 * KIB :]
    hub.add_repo("org/model", {NAME: with_bias})
    folder = write_files(tmp_path / "model", {NAME: with_bias})
    flip(folder / NAME)
    for report in (fetchsafe.verify(folder, repo="org/model"), repair(folder, dry_run=True)):
        assert (faults_in(report), report.bytes_to_fetch) == ({NAME: "unproven"}, len(DATA))
    assert repair(folder).ok


def test_a_small_hole_that_is_not_recognised_is_still_tried_first(hub, folder):
    overwrite(folder / NAME, 5000, bytes(KIB))
    assert repair(folder).ok
    assert hub.log.bytes_served() == KIB


def test_get_heals_through_the_same_path(hub, folder):
    punch(folder / NAME)
    fetchsafe.get("org/model", local_dir=folder)
    assert hub.log.bytes_served() == 108 * KIB
    assert_holds(folder, FILES)


def test_the_digest_decides_when_the_kept_part_is_wrong_too(hub, folder):
    flip(folder / NAME, 5000)
    os.truncate(folder / NAME, 2 * MIB)
    spoilt = (folder / NAME).read_bytes()
    assert repair(folder).ok
    assert hub.log.bytes_served() == len(DATA)
    assert_holds(folder, FILES)
    assert_undo_gives(folder, spoilt)


def test_a_healthy_folder_gets_a_record_and_is_not_touched_again(folder):
    files = {path: state for path, state in state_of(folder).items() if path != folder}
    assert repair(folder).ok
    before = state_of(folder)
    assert files.items() <= before.items() and not (folder / ".cache").exists()
    assert repair(folder).ok and state_of(folder) == before


def test_one_file_is_repaired_alone(folder):
    write_files(folder, {NAME: DATA[:-9], "config.json": b""})
    assert repair(folder / NAME).ok
    assert_holds(folder, FILES | {"config.json": b""})


def test_the_plan_and_the_json_document(folder, capsys):
    os.truncate(folder / NAME, 3 * MIB)
    words = ["repair", folder, "--repo", "org/model"]
    plan = run(capsys, *words, "--dry-run")
    assert "would fetch 307.3 kB" in plan.stdout and "Nothing was changed" in plan.stdout
    assert timeless(run(capsys, *words, "--json", "--dry-run").json) == timeless(repair(folder, dry_run=True).to_json())
    document = run(capsys, *words, "--json").json
    os.truncate(folder / NAME, 3 * MIB)
    assert timeless(document) == timeless(repair(folder).to_json())


def test_damage_remains_where_nothing_can_be_fetched(hub, folder):
    os.truncate(folder / NAME, MIB)
    report = fetchsafe.repair(folder)
    assert report.exit_code == 1 and "--repo" in report.hint
    hub.inject(faults.corrupt(len(DATA) - 1))
    assert repair(folder).exit_code == 1
    hub.log.clear()
    assert fetchsafe.repair(folder, offline=True).exit_code == 1
    assert (hub.log.requests(), (folder / NAME).read_bytes()) == ([], DATA[:MIB])


def test_offline_holds_when_a_promising_partial_proves_wrong(hub, folder):
    digest = fetchsafe.get("org/model", NAME, local_dir=folder).files[0].digest.partition(":")[2]
    write_files(folder, {NAME: b"", f".cache/huggingface/download/x.{digest}.incomplete": b"?" * len(DATA)})
    hub.log.clear()
    assert fetchsafe.repair(folder, offline=True).exit_code == 1
    assert hub.log.requests() == []


def test_a_mirror_is_not_asked_for_a_private_repo(hub, make_hub, tmp_path):
    hub.add_repo("org/model", FILES, private=True)
    mirror = make_hub(mirror_of=hub)
    assert repair(write_files(tmp_path / "model", {NAME: b""}), token=TOKEN, mirrors=[mirror.url]).ok
    assert mirror.log.requests() == []


@pytest.mark.parametrize("make_link", [link, lambda path, target: os.link(target, path)], ids=["symlink", "hard link"])
def test_nothing_is_written_through_a_link_even_when_space_is_tight(folder, tmp_path, monkeypatch, make_link):
    other = (folder / NAME).rename(tmp_path / "other")
    os.truncate(other, 3 * MIB)
    make_link(folder / NAME, other)
    monkeypatch.setattr(Destination, "free_space", lambda _: MIB)
    report = repair(folder)
    assert report.exit_code == 1 and any("not enough disk space" in f.detail for f in report.findings)
    assert repair(folder, space_check=False).ok
    assert other.read_bytes() == DATA[: 3 * MIB]
    assert_holds(folder, FILES)


@pytest.mark.parametrize("is_wrong_too", [False, True])
def test_an_unfinished_file_is_finished_in_place_when_space_is_tight(folder, monkeypatch, is_wrong_too):
    os.truncate(folder / NAME, 3 * MIB)
    if is_wrong_too:
        flip(folder / NAME, 5000)
    os.utime(folder / NAME, (0, 0))
    inode, spoilt = (folder / NAME).stat().st_ino, (folder / NAME).read_bytes()
    monkeypatch.setattr(Destination, "free_space", lambda _: MIB)
    assert repair(folder).ok
    assert (folder / NAME).stat().st_ino == inode
    assert_holds(folder, FILES)
    assert_undo_gives(folder, spoilt)


_WITH_A_TIGHT_DISK = """
from fetchsafe.cli.main import run
from fetchsafe.stores.destination import Destination
Destination.free_space = lambda _: 2**21
run()
"""


@pytest.mark.parametrize(("is_tight", "only"), [(False, ""), (True, ""), (True, NAME)])
def test_a_killed_repair_loses_nothing_and_is_not_mistaken_for_health(hub, folder, tmp_path, is_tight, only):
    os.truncate(folder / NAME, 2 * MIB)
    os.utime(folder / NAME, (0, 0))
    hub.inject(faults.stall(at=3 * MIB + 100 * KIB))
    program = ["-c", _WITH_A_TIGHT_DISK] if is_tight else ["-m", "fetchsafe"]
    with Command([sys.executable, *program], tmp_path) as command:
        child = command.spawn("repair", folder / only, "--repo", "org/model", "--connections", "1")
        hub.log.wait_for_bytes(MIB + 100 * KIB)
        child.kill()
    hub.heal()
    hub.log.clear()

    assert faults_in(fetchsafe.verify(folder, repo="org/model")) == {NAME: "truncated"}
    assert repair(folder / only).ok
    assert hub.log.bytes_served() <= len(DATA) - 2 * MIB
    assert_holds(folder, FILES)


def test_a_good_copy_in_the_cache_serves_offline(folder, cache):
    fetchsafe.get("org/model", local_dir=folder)
    fetchsafe.get("org/model")
    flip(folder / NAME)
    assert fetchsafe.repair(folder, offline=True, dry_run=True).findings[0].bytes_to_fetch == 0
    assert fetchsafe.repair(folder, offline=True).ok
    shutil.rmtree(cache)
    assert_holds(folder, FILES)


@pytest.mark.parametrize(("answer", "flags", "code"), [("y", [], 0), ("", [], 1), ("n", ["--yes"], 0)])
def test_a_terminal_is_asked_before_a_large_repair(hub, folder, monkeypatch, answer, flags, code):
    pty = pytest.importorskip("pty")
    monkeypatch.setattr(commands, "_ASK_ABOVE", 100 * KIB)
    os.truncate(folder / NAME, 3 * MIB)
    before = state_of(folder)
    keyboard, terminal = pty.openpty()
    with open(terminal, encoding="utf-8") as stdin, open(os.dup(terminal), "w", encoding="utf-8") as stderr:
        os.write(keyboard, f"{answer}\n".encode())
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            assert main(["repair", str(folder), "--repo", "org/model", "--quiet", *flags]) == code
        print("the end", file=stderr, flush=True)
        shown = b""
        while b"the end" not in shown:
            shown += os.read(keyboard, 4096)
    os.close(keyboard)
    assert (b"This fetches up to 307.3 kB" in shown) == (not flags)
    assert (state_of(folder) == before) == bool(code)
