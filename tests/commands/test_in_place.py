"""On a disk with no room for a copy, a proven file is mended in place."""

import itertools
import os
import shutil
import sys

import pytest

import fetchsafe
from fetchsafe.stores import disk
from tests.commands.test_damage_or_work import DAMAGE, WORK, assert_left, assert_mended, lay, mend, rewritten
from tests.commands.test_undo import undo
from tests.download.rig import BIG, rig  # noqa: F401
from tests.download.test_tight_places import shrink_disk  # noqa: F401
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import read_files

# ruff: noqa: F811


@pytest.fixture
def tight(monkeypatch):
    """For tests that need only be told that there is little room."""
    monkeypatch.setattr(disk, "free_space", lambda _: 2 * MIB + 100 * KIB)


@pytest.mark.parametrize("damage", ["a flipped byte", "a bad sector", "a surplus and a flip"])
@pytest.mark.parametrize("command", ["tested", "get"])
def test_a_little_damage_needs_little_room_and_can_be_undone(rig, shrink_disk, monkeypatch, damage, command):
    lay(rig, {BIG: (old := DAMAGE[damage](rig.files[BIG]))})
    inode = (rig.folder / BIG).stat().st_ino
    shrink_disk(200 * KIB)
    assert_mended(rig, mend(rig)) if command == "tested" else rig.succeeds()
    assert (rig.folder / BIG).stat().st_ino == inode
    monkeypatch.setattr(disk, "free_space", lambda _: 0)
    assert undo(rig.folder).ok
    assert (rig.folder / BIG).read_bytes() == old


def test_a_cut_file_needs_room_only_for_what_it_lacks(rig, shrink_disk):
    lay(rig, {BIG: rig.files[BIG][:MIB]})
    shrink_disk(2 * MIB + 200 * KIB)
    assert_mended(rig, outcome := mend(rig))
    assert outcome.bytes_fetched == len(rig.files[BIG]) - MIB


def test_ten_flipped_shards_of_one_model_are_fetched_once_and_mended_with_room_for_two(rig, shrink_disk):
    rig.publish({f"{number}.safetensors": safetensors_bytes(MIB, seed=number) for number in range(10)})
    lay(rig, {name: rewritten(data, MIB // 2, 1) for name, data in rig.files.items()})
    shrink_disk(2 * MIB + 300 * KIB)
    assert_mended(rig, mend(rig, together=[rig.files]))
    assert rig.hub.log.bytes_served() == sum(map(len, rig.files.values()))


def test_a_fine_tune_is_left_however_little_room_there_is(rig, shrink_disk):
    lay(rig, {BIG: (mine := WORK["a fine-tune"](None))})
    shrink_disk(2 * MIB)
    assert_left(rig, mend(rig), BIG, mine)


def test_get_does_not_write_over_a_fine_tune_that_it_has_no_room_to_keep(rig, tight):
    lay(rig, {BIG: (mine := WORK["a fine-tune"](None))})
    with pytest.raises(fetchsafe.DiskError, match="not enough disk space"):
        rig.run()
    assert (rig.folder / BIG).read_bytes() == mine
    assert not list(rig.partials.glob("*.part"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and only Linux tells writers from readers")
@pytest.mark.parametrize("obstacle", ["a link", "another name", "a writer"])
def test_nothing_is_written_through_a_link_or_into_a_shared_file(rig, tight, tmp_path, obstacle):
    lay(rig, {BIG: (old := DAMAGE["a flipped byte"](rig.files[BIG]))})
    path, other = rig.folder / BIG, tmp_path / "other"
    if obstacle == "a link":
        shutil.move(path, other)
        path.symlink_to(other)
    elif obstacle == "another name":
        os.link(path, other)
    with open(path, "ab" if obstacle == "a writer" else "rb"):
        outcome = mend(rig)
    assert outcome.left or outcome.faults
    assert path.read_bytes() == old


class Killed(Exception):
    pass


@pytest.mark.parametrize("then", ["undo", "mend"])
def test_a_stop_at_any_write_in_place_can_be_undone_or_finished(rig, tight, monkeypatch, then):
    old = rewritten(rewritten(rig.files[BIG], 5000, 1), MIB, 1)[: 5 * MIB // 4]
    write_at = disk.File.write_at
    for step in itertools.count():
        shutil.rmtree(rig.folder, ignore_errors=True)
        lay(rig, {BIG: old})
        writes = itertools.count()

        def write_or_stop(file, offset, data, step=step, writes=writes):
            if file.path.endswith(BIG) and next(writes) == step:
                write_at(file, offset, data[: len(data) // 2])
                raise Killed
            write_at(file, offset, data)

        with monkeypatch.context() as patch:
            patch.setattr(disk.File, "write_at", write_or_stop)
            try:
                mend(rig)
                break
            except Killed:
                pass
        if then == "undo":
            assert undo(rig.folder).ok
            assert read_files(rig.folder) == rig.files | {BIG: old}
        else:
            assert_mended(rig, mend(rig))
    assert step >= 4
