"""Windows and macOS, by substitution: each test takes away or changes what differs there."""

import errno
import os
import sys
import time
from types import SimpleNamespace

import pytest

import fetchsafe
from fetchsafe.runtime import portable
from fetchsafe.stores import disk, gate
from mock_hub import faults
from tests.support.builders import MIB, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, write_files

pytestmark = pytest.mark.slow

MODEL = sharded_model(2, 3 * MIB)
SHARD = shard_name(2, 2)


def refuse(*_, **__):
    raise OSError(errno.EPERM, "A required privilege is not held by the client")


@pytest.fixture
def like_windows(monkeypatch):
    import psutil  # noqa: F401 (on Linux, it needs the modules that go below)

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
    if sys.platform != "linux":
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


@pytest.mark.parametrize("local_dir", [None, "out"])
def test_names_that_windows_forbids_stop_those_files_and_no_other(hub, cli, monkeypatch, local_dir):
    forbidden = ["aux.txt", "sub/CON", "what?.txt", "a:b.txt", "dot./x", "back\\slash"]
    hub.add_repo("org/model", dict.fromkeys([*forbidden, "twin.txt"], "x") | {"fine.txt": "y"})
    monkeypatch.setattr(disk, "WINDOWS", True)
    with pytest.raises(fetchsafe.DiskError, match=r"5 more files\): its name is not allowed by Windows") as caught:
        fetchsafe.get("org/model", local_dir=local_dir)
    report = caught.value.report
    assert {file.path for file in report.files if file.state == "failed"} == set(forbidden)
    assert_holds(report.path, {"twin.txt": "x", "fine.txt": "y"})
    patterns = [word.strip('"') for word in caught.value.hint.partition("--exclude ")[2].split()]
    assert fetchsafe.get("org/model", exclude=patterns, local_dir=local_dir).bytes_fetched == 0
    assert fetchsafe.verify(report.path).ok


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the name")
def test_a_name_that_looks_like_a_drive_is_a_name_like_any_other(hub, folder):
    hub.add_repo("org/model", {"a:b.txt": "text"})
    assert_holds(fetchsafe.get("org/model", local_dir=folder).path, {"a:b.txt": "text"})
    assert fetchsafe.verify(folder, offline=True).ok


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_without_symlinks_snapshots_share_unchanged_weights(hub, monkeypatch, has_hard_links):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    repo = hub.add_repo("org/model", MODEL | {"README.md": "old"})
    old = fetchsafe.get("org/model").path
    repo.commit({"README.md": "new"})
    if has_hard_links:
        monkeypatch.setattr(disk, "free_space", lambda _: 2 * MIB)
    else:
        monkeypatch.setattr(os, "link", refuse)
    events = []
    new = fetchsafe.get("org/model", progress=events.append)
    assert "under another name" not in str(events)
    assert (new.bytes_fetched, (old / SHARD).samefile(new.path / SHARD)) == (3, has_hard_links)
    assert_holds(old, MODEL | {"README.md": "old"})
    assert_holds(new.path, MODEL | {"README.md": "new"})
    assert {file.state for file in fetchsafe.get("org/model").files} == {"unchanged"}
    monkeypatch.undo()
    os.truncate(old / SHARD, MIB)
    assert fetchsafe.repair().ok and fetchsafe.audit().ok


def test_a_hard_link_makes_an_earlier_partial_go(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    repo = hub.add_repo("org/model", {"a.dat": "same", "twin.dat": "same"})
    root = fetchsafe.get("org/model", "a.dat").path.parents[2]
    partials = write_files(root / ".fetchsafe/partial", {f"{repo.blob('a.dat').etag}.fbeec23f.idle.part": "sa"})
    assert fetchsafe.get("org/model").bytes_fetched == 0
    assert not list(partials.glob("*.part"))


def test_a_folder_shares_no_file_with_the_cache(hub, monkeypatch, folder):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model")
    assert (fetchsafe.get("org/model", local_dir=folder).path / SHARD).stat().st_nlink == 1


@pytest.mark.skipif(sys.platform == "win32", reason="stands in for a refusal that Windows cannot be asked for")
def test_links_that_windows_will_not_follow_are_no_damage_and_give_way_to_files(hub, monkeypatch):
    hub.add_repo("org/model", MODEL)
    snapshot, real = fetchsafe.get("org/model").path, os.stat

    def stat(path, **options):
        if not isinstance(path, int) and options.get("follow_symlinks", True) and os.path.islink(path):
            error = OSError(errno.EINVAL, "The path contains an untrusted mount point", path)
            error.winerror = 448
            raise error
        return real(path, **options)

    with monkeypatch.context() as blocked:
        blocked.setattr(os, "stat", stat)
        report = fetchsafe.verify("org/model")
        assert report.exit_code == 3 and "will not follow" in report.findings[0].detail
        assert fetchsafe.get("org/model").bytes_fetched == 0
        assert fetchsafe.verify("org/model").ok
    assert_holds(snapshot, MODEL)
    assert not any(path.is_symlink() for path in snapshot.iterdir())


def test_no_walk_follows_a_junction(tmp_path, monkeypatch):
    write_files(tmp_path, {"real/a": "a", "junction/below/b": "b"})
    monkeypatch.setattr(portable, "is_junction", lambda path: os.fspath(path).endswith("junction"))
    assert {name for name, _ in disk.walk(str(tmp_path))} == {"real/a", "junction"}
    assert [folder for folder, _ in disk.walk_folders(str(tmp_path))] == [str(tmp_path), str(tmp_path / "real")]


@pytest.mark.parametrize("how", ["remove", "replace"])
def test_the_read_only_attribute_is_cleared_where_it_is_in_the_way(tmp_path, monkeypatch, how):
    old, new = (write_files(tmp_path, {name: name}) / name for name in ("old", "new"))
    old.chmod(0o444)
    monkeypatch.setattr(portable, "WINDOWS", True)
    for name in ("unlink", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *paths, real=real: (real if old.stat().st_mode & 0o200 else refuse)(*paths)
        )
    gate.give_up(str(old), lambda _: True, replacement=str(new) if how == "replace" else None)
    assert read_files(tmp_path) == {"old" if how == "replace" else "new": b"new"}


def test_a_file_is_made_sparse_before_a_write_leaves_a_hole(like_windows, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(portable, "allow_holes", lambda fd: sizes.append(os.fstat(fd).st_size))
    with disk.File(str(tmp_path / "partial"), new=True) as file:
        for offset in (0, 4, 8 * MIB):
            file.write_at(offset, b"data")
    assert sizes == [8]


def test_macos_flushes_the_drive_after_the_last_write_and_once_for_a_batch(tmp_path, monkeypatch):
    flushes = []
    monkeypatch.setattr(portable, "MACOS", True)
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: flushes.append(command))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    with disk.File(str(tmp_path / "a"), new=True) as first, disk.File(str(tmp_path / "b"), new=True) as second:
        first.begin_sync()
        second.begin_sync()
        time.sleep(0.02)  # a tick of the coarsest clock
        first.sync()
        second.sync()
        assert flushes == [51]
        second.write_at(0, b"more")
        second.sync()
    assert flushes == [51, 51]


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
