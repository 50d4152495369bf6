"""Telling a hard disk, and reading it in long stretches."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fetchsafe.core.model import Digest
from fetchsafe.stores import hard_disks
from fetchsafe.stores.hashing import hash_file
from tests.support.builders import MIB, random_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a hard disk")


@pytest.mark.parametrize("is_partition", [False, True])
@pytest.mark.parametrize(("flag", "expected"), [("1\n", True), ("0\n", False), (None, False)])
def test_a_disk_is_told_by_its_own_flag_or_that_of_the_whole_disk(tmp_path, monkeypatch, is_partition, flag, expected):
    for folder in ("sda/queue", "sda/sda1"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "sda/sda1/partition").touch()
    if flag:
        (tmp_path / "sda/queue/rotational").write_text(flag)
    (tmp_path / "8:1").symlink_to("sda/sda1" if is_partition else "sda")
    monkeypatch.setattr(hard_disks, "_BLOCK_DEVICES", str(tmp_path))
    monkeypatch.setattr(hard_disks, "_block_device", lambda _: os.makedev(8, 1))
    assert hard_disks.rotates(str(tmp_path)) is expected


def test_the_disk_of_btrfs_is_found_by_its_mount(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text("/dev/zero / btrfs rw 0 0\n/dev/null /dev/shm btrfs rw 0 0\n")
    monkeypatch.setattr(hard_disks, "_MOUNTS", str(tmp_path / "mounts"))
    assert hard_disks._block_device("/dev/shm") == os.stat("/dev/null").st_rdev


@pytest.mark.parametrize(("rotates", "is_cached"), [(True, False), (True, True), (False, False)])
def test_a_hard_disk_is_asked_for_one_whole_stretch_at_a_time(tmp_path, monkeypatch, rotates, is_cached):
    paths, asked = [tmp_path / name for name in "abc"], []
    for path in paths:
        path.write_bytes(random_bytes(4 * MIB))

    def advise(descriptor, offset, *_):
        asked.append((os.readlink(f"/proc/self/fd/{descriptor}"), offset))
        os.sched_yield()

    monkeypatch.setattr(os, "posix_fadvise", advise)
    monkeypatch.setattr(hard_disks, "STRETCH", 2 * MIB)
    monkeypatch.setattr(hard_disks, "_turns", {})
    monkeypatch.setattr(hard_disks, "rotates", lambda _: rotates)
    monkeypatch.setattr(hard_disks.SequentialFile, "_is_cached", lambda *_: is_cached)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda path: hash_file(str(path), Digest("sha256", ""), 4 * MIB, int).result(), paths))

    steps = range(0, 2 * MIB, hard_disks._ADVICE)
    stretches = [[(str(path), start + step) for step in steps] for path in paths for start in (0, 2 * MIB)]
    found = sorted(asked[at : at + len(steps)] for at in range(0, len(asked), len(steps)))
    assert found == (stretches if rotates and not is_cached else [])
