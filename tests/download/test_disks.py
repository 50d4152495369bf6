"""Disks that are full, read-only, shared, faulty, or without symlinks."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc

import pytest

from fetchsafe import DiskError
from fetchsafe.cli.main import main
from fetchsafe.runtime import portable
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from mock_hub import Virtual, faults
from tests.download.rig import BIG, HELD_BYTES, REPO, SMALL, size_of
from tests.support.builders import KIB, MIB


@pytest.fixture
def remount(rig):
    """Makes the destination a real disk of 2 MiB, and changes its options."""
    rig.folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=2m", "none", rig.folder]
    if sys.platform != "linux" or os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs here")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", rig.folder], check=True)
    subprocess.run(["umount", "--lazy", rig.folder], check=True)


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def test_free_space_is_checked_first_counts_what_is_held_and_can_be_overridden(rig, monkeypatch):
    monkeypatch.setattr(Destination, "free_space", lambda _: 2 * MIB)
    assert "--no-space-check" in rig.fails(DiskError, "not enough disk space.*needed.*free").hint
    assert rig.hub.log.resolves() == 0
    rig.succeeds(space_check=False, local_dir=rig.folder.with_name("other"))
    rig.leave_partial()
    rig.succeeds()


def test_a_real_disk_fills_up_and_a_rerun_continues(rig, remount):
    rig.tune(wind_down=60.0)
    rig.fails(DiskError, "not enough disk space")
    rig.fails(DiskError, "disk is full.*progress is kept", space_check=False, connections=1)
    rig.fails(DiskError, "disk is full", space_check=False)
    remount("size=4m")
    assert rig.succeeds().bytes_fetched < size_of(rig.files) - MIB


@pytest.mark.parametrize(("code", "cause"), [(errno.ENOSPC, "disk is full"), (errno.EDQUOT, "quota is used up")])
def test_a_disk_that_fills_up_stops_the_run_and_a_rerun_continues(rig, monkeypatch, code, cause):
    rig.keep_connections()
    rig.tune(wind_down=60.0, largest_lease=256 * KIB)
    write_at = disk.File.write_at
    with monkeypatch.context() as full:
        full.setattr(disk.File, "write_at", lambda f, at, data: (refuse(code) if at >= MIB else write_at)(f, at, data))
        rig.fails(DiskError, cause, connections=1)
    assert rig.succeeds().bytes_fetched <= size_of(rig.files) - MIB


def test_a_failed_sync_publishes_nothing(rig, monkeypatch):
    sync = disk.File.sync
    monkeypatch.setattr(disk.File, "sync", lambda file: (refuse(errno.EIO) if file.size() > MIB else sync)(file))
    rig.fails(DiskError, os.strerror(errno.EIO))
    assert not (rig.folder / BIG).exists()


def test_a_disk_that_returns_other_bytes_is_blamed(rig, monkeypatch):
    write_at = disk.File.write_at

    def rotten(file, offset, data):
        write_at(file, offset, b"?" + bytes(data[1:]) if bytes(data[:13]) == b'{"model_type"' else data)

    monkeypatch.setattr(disk.File, "write_at", rotten)
    rig.fails(DiskError, f"{SMALL}.*disk keeps returning other bytes")


def test_a_read_only_disk_serves_a_whole_copy_and_refuses_to_start_another(rig, remount):
    remount("size=8m")
    rig.succeeds()
    remount("ro")
    assert rig.succeeds().bytes_fetched == 0
    rig.hub.log.clear()
    rig.repo.commit({"new.txt": b"new"})
    rig.fails(DiskError, "read-only")
    assert rig.hub.log.resolves() == 0


def test_a_destination_that_cannot_be_written_exits_3_with_a_line_and_a_hint(rig, monkeypatch, capsys):
    monkeypatch.setattr(os, "mkdir", refuse(errno.EACCES))
    assert main(["get", REPO, "--local-dir", str(rig.folder)]) == 3
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.split()[0] for line in err.splitlines()] == ["error:", "hint:"]


def test_a_stamped_file_that_this_user_cannot_read_is_not_verified_and_is_left_alone(rig, monkeypatch):
    before, real = (rig.succeeds().path / BIG).stat(), portable.open_file
    monkeypatch.setattr(
        portable,
        "open_file",
        lambda path, *a, **k: (refuse(errno.EACCES) if str(path).endswith(BIG) else real)(path, *a, **k),
    )
    error = rig.fails(DiskError, BIG)
    assert [(finding.path, finding.kind) for finding in error.report.findings] == [(BIG, "unreadable")]
    assert (rig.folder / BIG).stat().st_ino == before.st_ino


def test_nor_is_one_without_a_stamp_replaced(rig, monkeypatch):
    before, real = (rig.succeeds().path / BIG).stat(), portable.open_file
    (rig.folder / ".fetchsafe/stamps.jsonl").unlink()
    monkeypatch.setattr(
        portable,
        "open_file",
        lambda path, *a, **k: (refuse(errno.EACCES) if str(path).endswith(BIG) else real)(path, *a, **k),
    )
    with pytest.raises(DiskError, match=f"{BIG}: unreadable"):
        rig.succeeds()
    assert (rig.folder / BIG).stat().st_ino == before.st_ino


def test_a_cache_without_symlinks_gets_plain_files(rig, monkeypatch):
    monkeypatch.setattr(os, "symlink", refuse(errno.EPERM))
    rig.publish(rig.files | {"twin.safetensors": rig.files[BIG]})
    path = rig.succeeds(local_dir=None).path
    assert not any(file.is_symlink() for file in path.rglob("*"))
    assert rig.succeeds(local_dir=None).bytes_fetched == 0


@pytest.mark.skipif(sys.platform == "win32", reason="no umask")
@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_everything_written_honours_the_umask(rig, cache, umask):
    rig.tune(patience=0.05)
    before = os.umask(umask)
    try:
        rig.hub.inject(faults.cut(at=HELD_BYTES), file=BIG)
        for code in (3, 0):
            assert main(["get", REPO]) == code
            modes = {path: path.lstat().st_mode for path in cache.rglob("*") if not path.is_symlink()}
            wanted = {path: (0o777 if stat.S_ISDIR(mode) else 0o666) & ~umask for path, mode in modes.items()}
            assert {path: mode & 0o777 for path, mode in modes.items()} == wanted
            rig.hub.heal()
    finally:
        os.umask(before)


def test_memory_does_not_grow_with_the_file(rig):
    rig.publish({"large.dat": Virtual(48 * MIB)})
    tracemalloc.start()
    try:
        assert rig.run(connections=2).ok
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EXDEV])
def test_a_mount_that_cannot_rename_is_refused_before_any_fetch(rig, monkeypatch, code):
    monkeypatch.setattr(os, "rename", refuse(code))
    monkeypatch.setattr(os, "replace", refuse(code))
    assert "local disk" in rig.fails(DiskError, "cannot rename").hint
    assert rig.hub.log.resolves() == 0


def test_a_disk_that_is_out_of_inodes_is_not_called_full(rig, remount):
    remount("size=8m,nr_inodes=6")
    rig.fails(DiskError, "no inodes")


@pytest.mark.parametrize("name", ["EFBIG", "EROFS", "ENAMETOOLONG", "EILSEQ", "EINVAL", "EMLINK", "ENOSYS", "ENOTSUP"])
def test_a_lasting_limit_is_not_met_with_advice_to_try_again(name):
    hint = disk.disk_error(OSError(getattr(errno, name), "refused", "file"), "place").hint
    assert not any(advice in hint for advice in ("again", "free some"))


def test_a_mount_that_reports_no_size_is_not_full(rig, monkeypatch):
    usage = shutil.disk_usage(os.curdir)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    rig.succeeds()
