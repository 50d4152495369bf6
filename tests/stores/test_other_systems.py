"""Windows and macOS, by substitution: each test takes away or changes what differs there."""

import errno
import os
import sys

import pytest

import fetchsafe
from fetchsafe.stores import disk
from mock_hub import faults
from tests.support.builders import MIB, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, write_files

pytestmark = pytest.mark.slow

MODEL = sharded_model(2, 3 * MIB)
SHARD = shard_name(2, 2)


@pytest.fixture
def like_windows(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "A required privilege is not held by the client")

    for name in ("pwrite", "pread", "preadv", "copy_file_range", "posix_fadvise", "sched_getaffinity", "fdatasync"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr("select.poll", raising=False)
    for name in ("fcntl", "resource"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(os, "link", refuse)


@pytest.fixture
def no_renaming_open_files(monkeypatch):
    """Windows refuses to rename, replace or delete a file that anyone has open."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc to see which files are open")

    def is_open(path):
        return any(
            os.path.realpath(f"/proc/self/fd/{fd}") == os.path.abspath(path) for fd in os.listdir("/proc/self/fd")
        )

    def guarded(original):
        def call(*paths, **options):
            if any(map(is_open, paths)):
                raise PermissionError(errno.EACCES, "The file is being used by another process", str(paths[-1]))
            return original(*paths, **options)

        return call

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("local_dir", [None, "out"])
def test_get_verify_and_repair_work_without_posix_calls(hub, like_windows, no_renaming_open_files, tmp_path, local_dir):
    files = MODEL | {"copy/config.json": MODEL["config.json"]}
    hub.add_repo("org/model", files)
    hub.inject(faults.cut(after=100_000), times=3)
    folder = fetchsafe.get("org/model", local_dir=local_dir and tmp_path / local_dir).path
    assert_holds(folder, files)
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    os.truncate(folder / SHARD, 2 * MIB)
    (folder / "config.json").write_bytes(b'{"edited": "by its owner"}')
    assert fetchsafe.verify(folder, offline=True).status == "damaged"
    repair = fetchsafe.repair(folder, replace_changed=True)
    assert repair.ok and repair.bytes_fetched <= len(MODEL[SHARD]) - 2 * MIB + 1000
    assert_holds(folder, files)


def test_a_file_that_a_program_has_open_is_named_and_nothing_is_lost(hub, no_renaming_open_files, tmp_path):
    hub.add_repo("org/model", MODEL)
    write_files(tmp_path, {SHARD: MODEL[SHARD][:MIB]})
    with (tmp_path / SHARD).open("rb"), pytest.raises(fetchsafe.DiskError, match=SHARD) as caught:
        fetchsafe.get("org/model", local_dir=tmp_path)
    assert "has it open" in caught.value.hint
    assert fetchsafe.get("org/model", local_dir=tmp_path).bytes_fetched == 0
    assert_holds(tmp_path, MODEL)


@pytest.mark.parametrize("name", ["aux.txt", "sub/CON", "what?.txt", "a:b", "dot./x", "back\\slash"])
def test_names_that_windows_reserves_are_refused_before_writing(hub, monkeypatch, tmp_path, name):
    hub.add_repo("org/model", {"sub2/" + name: "x", "fine.txt": "y"})
    monkeypatch.setattr(disk, "WINDOWS", True)
    with pytest.raises(fetchsafe.ListingError, match="Windows cannot store"):
        fetchsafe.get("org/model", local_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert fetchsafe.get("org/model", exclude="sub2/", local_dir=tmp_path / "out").ok


@pytest.mark.parametrize("path", ["C:\\models\\" + "x" * 300, "\\\\server\\share\\model"])
def test_long_paths_are_spelt_for_windows_and_shown_plainly(path):
    long = disk.long_path(path, windows=True)
    assert long.startswith("\\\\?\\") and "\\\\" not in long[4:]
    assert disk.long_path(long, windows=True) == long
    assert disk.plain_path(long) == path


def test_a_deep_path_with_the_longest_name_downloads(hub, tmp_path):
    files = {"/".join(["d" * 60] * 5) + "/" + "n" * 251 + ".txt": "deep"}
    hub.add_repo("org/model", files)
    assert read_files(disk.long_path(str(fetchsafe.get("org/model", local_dir=tmp_path).path))).keys() == files.keys()


@pytest.mark.parametrize("encoding", ["cp1250", "gbk", "ascii"])
def test_a_console_that_lacks_a_names_letters(hub, fetchsafe, tmp_path, encoding):
    files = {"模型 ő ☃.txt": "text"}
    hub.add_repo("org/model", files)
    env = {"PYTHONIOENCODING": encoding}
    assert fetchsafe("get", "org/model", "--local-dir", "out", env=env).code == 0
    write_files(tmp_path / "out", dict.fromkeys(files, "edit"))
    result = fetchsafe("verify", "out", "--offline", env=env)
    assert result.code == 1 and "\\u2603.txt" in result.stdout, result
