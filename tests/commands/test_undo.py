"""Whatever a command replaces is kept, and `repair --undo` puts it back."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

import fetchsafe
from fetchsafe import clean
from fetchsafe.commands.undo import undo as undo_paths
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import open_session
from tests.commands.test_damage_or_work import DAMAGE, WORK, needs_links, rewritten, zeroed
from tests.download.rig import BIG, REPO, SMALL, rig  # noqa: F401
from tests.support import ollama
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import read_files, write_files
from tests.support.origins import state_of
from tests.support.systems import needs_symlinks

# ruff: noqa: F811


def undo(*paths, dry_run=False):
    with open_session(Settings.load(), None) as session:
        return undo_paths(session, [str(path) for path in paths], dry_run=dry_run)


def kept_files(folder):
    return [path for path in (folder / ".fetchsafe/aside").rglob("*") if not path.is_dir()]


@pytest.mark.parametrize("change", [*DAMAGE, *WORK])
def test_what_get_replaces_comes_back_byte_for_byte(rig, change):
    before = rig.files | {BIG: (DAMAGE | WORK)[change](rig.files[BIG]), SMALL: rig.files[SMALL][:-1]}
    write_files(rig.folder, before)
    os.utime(rig.folder / BIG, (5000, 5000))
    rig.succeeds()
    report = undo(rig.folder)
    assert (report.status, report.exit_code, report.findings) == ("restored", 0, [])
    assert sorted((each.path, each.kind) for each in report.repaired) == [(SMALL, "restored"), (BIG, "restored")]
    assert read_files(rig.folder) == before
    assert (rig.folder / BIG).stat().st_mtime == 5000
    assert kept_files(rig.folder) == []
    with pytest.raises(fetchsafe.NotFoundError, match="nothing to undo"):
        undo(rig.folder)


@pytest.mark.parametrize("damage", ["a flipped byte", "a hole", "a cut", "a web page"])
def test_a_repair_takes_no_lasting_space(rig, damage):
    write_files(rig.folder, {BIG: DAMAGE[damage](rig.files[BIG])})
    assert [finding.moved_to for finding in rig.succeeds().findings] == [None]
    assert sum(path.stat().st_size for path in kept_files(rig.folder)) < 2 * KIB
    assert fetchsafe.verify(rig.folder).findings == []


def test_a_wholly_different_file_is_kept_as_a_file(rig):
    write_files(rig.folder, {BIG: (mine := WORK["a fine-tune"](None))})
    assert [Path(finding.moved_to).read_bytes() for finding in rig.succeeds().findings] == [mine]


def test_an_adopted_file_comes_back(rig):
    rig.tune(worth_adopting=KIB)
    write_files(rig.folder, {BIG: (cut := rig.files[BIG][:MIB])})
    os.utime(rig.folder / BIG, (5000, 5000))
    inode = (rig.folder / BIG).stat().st_ino
    rig.succeeds()
    assert (rig.folder / BIG).stat().st_ino == inode
    assert undo(rig.folder).ok
    assert (rig.folder / BIG).read_bytes() == cut


def test_an_update_keeps_no_copy_of_the_earlier_commits_file(rig):
    rig.succeeds()
    rig.files[BIG] = safetensors_bytes(3 * MIB, seed=9)
    rig.repo.commit({BIG: rig.files[BIG]})
    rig.succeeds()
    assert kept_files(rig.folder) == []


@needs_links
def test_a_link_is_kept_as_a_link_that_can_be_opened(rig, tmp_path):
    (tmp_path / "tuned").write_bytes(mine := WORK["a fine-tune"](None))
    rig.folder.mkdir()
    (rig.folder / BIG).symlink_to("../tuned")
    (moved,) = (Path(finding.moved_to) for finding in rig.succeeds().findings)
    assert (moved.is_symlink(), moved.read_bytes()) == (True, mine)
    assert undo(rig.folder / BIG).ok
    assert (os.readlink(rig.folder / BIG), (tmp_path / "tuned").read_bytes()) == ("../tuned", mine)


@pytest.mark.skipif(sys.platform == "win32", reason="needs owners and modes")
@pytest.mark.parametrize("name", [BIG, SMALL])
def test_a_replaced_file_keeps_its_owner_and_mode_and_so_does_a_restored_one(rig, name):
    path = write_files(rig.folder, {name: rewritten(rig.files[name], 200, 1)}) / name
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    for command in (rig.succeeds, lambda: undo(rig.folder)):
        command()
        assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (*owner, 0o640)


def test_each_undo_goes_one_command_back_in_all_the_stores_that_it_touched(rig, tmp_path):
    folders = [tmp_path / "tree/a", tmp_path / "tree/b"]
    for folder in folders:
        rig.succeeds(local_dir=folder)
    write_files(folders[0], {SMALL: b"{}"})
    rig.succeeds(local_dir=folders[0])
    for folder in folders:
        write_files(folder, {BIG: rig.files[BIG][:MIB]})
    assert fetchsafe.repair(tmp_path / "tree").ok
    assert sorted((each.folder, each.path) for each in undo(tmp_path / "tree").repaired) == [
        (str(folder), BIG) for folder in folders
    ]
    assert [each.path for each in undo(tmp_path / "tree").repaired] == [SMALL]
    assert read_files(folders[0]) == rig.files | {SMALL: b"{}", BIG: rig.files[BIG][:MIB]}


def test_naming_one_file_restores_that_file_and_a_dry_run_none(rig):
    write_files(rig.folder, {BIG: rig.files[BIG][:MIB], SMALL: b"{}"})
    rig.succeeds()
    before = state_of(rig.folder)
    assert (len(undo(rig.folder, dry_run=True).repaired), state_of(rig.folder)) == (2, before)
    assert undo(rig.folder / SMALL).ok
    assert read_files(rig.folder) == rig.files | {SMALL: b"{}"}


@pytest.mark.parametrize("name", [BIG, SMALL])
def test_a_file_that_has_changed_since_stays_and_so_does_what_was_kept(rig, name):
    write_files(rig.folder, {name: (old := rewritten(rig.files[name], 200, 1))})
    rig.succeeds()
    write_files(rig.folder, {name: (newer := zeroed(rig.files[name], 200, 3))})
    report = undo(rig.folder)
    assert (report.exit_code, [each.kind for each in report.findings]) == (3, ["changed-since"])
    assert (rig.folder / name).read_bytes() == newer
    write_files(rig.folder, {name: rig.files[name]})
    assert undo(rig.folder).ok
    assert (rig.folder / name).read_bytes() == old


def test_damaged_stretches_are_not_written_back(rig):
    write_files(rig.folder, {BIG: rewritten(rig.files[BIG], MIB, 1)})
    rig.succeeds()
    (note,) = kept_files(rig.folder)
    note.write_bytes(rewritten(note.read_bytes(), note.stat().st_size - 1, 1))
    assert undo(rig.folder).exit_code == 3
    assert read_files(rig.folder) == rig.files


def test_a_note_that_came_with_a_folder_writes_nothing_outside_it(rig, tmp_path):
    write_files(rig.folder, {SMALL: b"{}"})
    rig.succeeds()
    (note,) = (path for path in kept_files(rig.folder) if path.name != SMALL)
    note.write_text(json.dumps(json.loads(note.read_bytes()) | {"path": "../outside"}) + "\n", encoding="ascii")
    assert undo(rig.folder).exit_code == 3
    assert not (tmp_path / "outside").exists()


def test_neither_we_nor_hf_vouch_for_a_restored_file(rig, hf):
    write_files(rig.folder, {BIG: rewritten(rig.files[BIG], MIB, 1)})
    for download in (rig.succeeds, lambda: hf("download", REPO, "--local-dir", rig.folder)):
        rig.succeeds()
        assert undo(rig.folder).ok
        download()
        assert read_files(rig.folder) == rig.files
        write_files(rig.folder, {BIG: rewritten(rig.files[BIG], MIB, 1)})


@needs_links
@pytest.mark.parametrize("named", ["cache", "repo", "snapshot", "file"])
def test_a_blob_comes_back_and_hf_still_reads_the_cache(rig, cache, named):
    snapshot = rig.succeeds(local_dir=None).path
    (snapshot / BIG).write_bytes(old := rewritten(rig.files[BIG], MIB, 1))
    rig.succeeds(local_dir=None)
    assert scan_cache_dir(cache).warnings == []
    path = {"cache": cache, "repo": snapshot.parent.parent, "snapshot": snapshot, "file": snapshot / BIG}[named]
    assert [(each.folder, each.path) for each in undo(path).repaired] == [(str(snapshot), BIG)]
    assert ((snapshot / BIG).is_symlink(), (snapshot / BIG).read_bytes()) == (True, old)


@needs_symlinks  # only then does the cache name a copy by its digest
def test_an_ollama_blob_comes_back(rig, home):
    rig.succeeds(local_dir=None)
    root = home / ".ollama/models"
    ollama.install(root, "registry.ollama.ai/library/a/latest", ollama.layers_of(rig.files[BIG]))
    blob = ollama.add_blob(root, rig.files[BIG])
    blob.write_bytes(old := rewritten(rig.files[BIG], MIB, 1))
    fetchsafe.repair(root, offline=True)
    assert blob.read_bytes() == rig.files[BIG]
    assert undo(root).ok
    assert blob.read_bytes() == old


def test_hf_upload_skips_what_is_kept_and_clean_removes_it_with_what_earlier_releases_set_aside(rig):
    write_files(rig.folder, {BIG: rig.files[BIG][:MIB], SMALL: b"{}"})
    rig.succeeds()
    kept = [path.relative_to(rig.folder).as_posix() for path in kept_files(rig.folder)]
    assert (len(kept), list(filter_repo_objects(kept, ignore_patterns=DEFAULT_IGNORE_PATTERNS))) == (3, [])
    write_files(rig.folder, {".fetchsafe/aside/20250101-000000-0a0b/config.json": b"[]"})
    assert clean(str(rig.folder), set_aside=False, confirm=True).removed == []
    assert len(clean(str(rig.folder), set_aside=True, confirm=True).removed) == 3
    assert not (rig.folder / ".fetchsafe/aside").exists()


def test_a_folder_can_be_moved_before_the_undo(rig, tmp_path):
    write_files(rig.folder, {BIG: (cut := rig.files[BIG][:MIB])})
    rig.succeeds()
    shutil.move(rig.folder, tmp_path / "moved")
    assert undo(tmp_path / "moved").ok
    assert (tmp_path / "moved" / BIG).read_bytes() == cut
