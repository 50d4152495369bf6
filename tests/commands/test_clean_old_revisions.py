"""`clean --old-revisions` removes a snapshot only if a later one has replaced it, and it holds no one's work."""

import errno
import os
import shutil
import sys

import pytest
from huggingface_hub import scan_cache_dir

import fetchsafe
from fetchsafe.commands.clean import freeable
from fetchsafe.commands.hints import command
from fetchsafe.stores import disk, gate
from fetchsafe.stores.state.claims import running
from tests.support import witness
from tests.support.builders import random_bytes
from tests.support.folders import assert_holds, read_files, repo_folder, write_files
from tests.support.origins import flip, link, refuse, state_of
from tests.support.systems import needs_symlinks

OLD = {"config.json": b"{}", "README.md": b"# Old\n", "sub/weights.bin": random_bytes(3000)}
NEW = OLD | {"sub/weights.bin": random_bytes(5000, 1)}
WEIGHTS = "sub/weights.bin"


class Updated:
    """A cached repo that was fetched at two commits of main."""

    def __init__(self, hub, cache):
        self.repo = hub.add_repo("org/model", OLD)
        self.cache, self.root = cache, repo_folder(cache, self.repo)
        fetchsafe.lock("org/model", lock=(lock := cache.parent / "old.lock"))
        self.lock, self.old = lock, fetchsafe.get("org/model").path
        self.repo.commit(NEW)
        self.new = fetchsafe.get("org/model").path
        self.blob = (self.old / WEIGHTS).resolve()

    def forget(self):
        """As hf 0.x leaves a cache."""
        for name in (".fetchsafe", "trees"):
            shutil.rmtree(self.root / name)


@pytest.fixture
def updated(hub, cache):
    return Updated(hub, cache)


def remove(**options):
    return fetchsafe.clean(old_revisions=True, **{"confirm": True} | options)


@pytest.mark.parametrize("has_notes", [True, pytest.param(False, marks=needs_symlinks)])
def test_it_lists_first_and_then_removes_the_snapshot_with_its_own_blobs(updated, hub, cli, has_notes):
    if not has_notes:
        updated.forget()
    write_files(updated.root, {f".no_exist/{updated.old.name}/a/b": b"", f"snapshots/{updated.old.name}/._x": b"x"})
    write_files(updated.root, {f".fetchsafe/pulled/{updated.old.name}.snapshot": b'{"version": 1}'})
    before = state_of(updated.cache)
    hub.log.clear()
    assert freeable(str(updated.cache)) == (0, 3000)
    assert cli("clean").stdout.endswith("hint: old revisions take up to 3.0 kB: fetchsafe clean --old-revisions\n")
    assert cli("clean", "--old-revisions").stdout.splitlines() == [
        f"old          3.0 kB  org/model: snapshots/{updated.old.name}",
        "1 revision, 3.0 kB; nothing was removed.",
        "hint: to remove them: fetchsafe clean --old-revisions --yes",
    ]
    assert state_of(updated.cache) == before
    assert cli("clean", "--old-revisions", "--yes").stdout.endswith("Removed 1 revision, 3.0 kB.\n")
    assert not (hub.log.requests() or updated.blob.exists() or list(updated.root.rglob(f"*{updated.old.name}*")))
    assert_holds(updated.new, NEW)
    assert fetchsafe.audit(offline=True).findings == []
    seen = scan_cache_dir(updated.cache)
    assert (seen.warnings, [len(repo.revisions) for repo in seen.repos]) == ([], [1])


@pytest.mark.parametrize("answer", ["y", "n"])
def test_a_terminal_is_asked(updated, cli, monkeypatch, answer):
    monkeypatch.setattr("fetchsafe.cli.commands._can_ask", lambda: True)
    monkeypatch.setattr("sys.stdin", type("Terminal", (), {"readline": lambda: answer}))
    ran = cli("clean", "--old-revisions")
    assert "Remove 1 revision, 3.0 kB? [y/N]" in ran.stderr and ran.stdout.count(updated.old.name) == 1
    assert updated.old.exists() == (answer == "n")


def tagged(cached, home):
    write_files(cached.root, {"refs/refs/pr/1": cached.old.name + "\n"})


def fetched_by_commit(cached, home):
    fetchsafe.get("org/model", revision=cached.old.name)


def fetched_by_a_lock(cached, home):
    fetchsafe.get("org/model", lock=cached.lock)
    fetchsafe.get("org/model")


def beside_a_broken_ref(cached, home):
    write_files(cached.root, {"refs/v1": b""})


def with_a_corrupt_record(cached, home):
    write_files(cached.root, {f".fetchsafe/records/{cached.old.name}.json": b"{"})


def edited_through_its_link(cached, home):
    flip(cached.old / WEIGHTS)


def edited_without_any_file_list(cached, home):
    cached.forget()
    flip(cached.old / WEIGHTS)


def edited_by_rename(cached, home):
    (cached.old / "config.json").unlink()
    write_files(cached.old, {"config.json": b"[]"})


def whose_edit_a_repair_has_set_aside(cached, home):
    flip(cached.old / WEIGHTS)
    fetchsafe.repair()


def with_a_file_of_the_users(cached, home):
    write_files(cached.old, {"notes.txt": b"mine"})


def with_a_link_of_the_users(cached, home):
    link(cached.old / "README.md", write_files(home, {"mine.md": b"mine"}) / "mine.md")


def studio(home):
    return write_files(home / ".lmstudio/models/org/model", {"a": b"a"})


def whose_blob_an_app_links_to(cached, home):
    link(studio(home) / "model.gguf", cached.blob)


def whose_file_an_app_links_to(cached, home):
    link(studio(home) / "config.json", cached.old / "config.json")


def that_an_app_links_to(cached, home):
    link(studio(home) / "folder", f"{cached.old}{os.sep}")


def whose_successor_lacks_the_weights(cached, home):
    (cached.new / WEIGHTS).unlink()


def whose_successor_is_cut(cached, home):
    os.truncate(cached.new / WEIGHTS, 10)


def whose_successor_is_gone(cached, home):
    shutil.rmtree(cached.new)


@pytest.mark.parametrize(
    "need",
    [
        *(tagged, fetched_by_commit, fetched_by_a_lock, beside_a_broken_ref, with_a_corrupt_record),
        *(edited_through_its_link, edited_without_any_file_list, edited_by_rename),
        *(whose_edit_a_repair_has_set_aside, with_a_file_of_the_users, with_a_link_of_the_users),
        *(whose_blob_an_app_links_to, whose_file_an_app_links_to, that_an_app_links_to),
        *(whose_successor_lacks_the_weights, whose_successor_is_cut, whose_successor_is_gone),
    ],
)
def test_a_snapshot_that_may_be_needed_stays_even_if_the_need_arises_after_the_question(updated, home, need):
    held = {}

    def arise(*_):
        need(updated, home)
        held.update(read_files(updated.old))
        return True

    assert remove(confirm=arise).removed == []
    report = remove()
    assert [each.kind for each in report.findings] == ([] if need is tagged else ["kept-revision"])
    assert_holds(updated.old, held)


def test_it_frees_what_an_update_has_promised(updated):
    updated.repo.commit({WEIGHTS: b"third"})
    assert fetchsafe.update().bytes_in_old_revisions == remove().bytes_freed == 8000


def test_every_lock_that_is_given_counts(updated, cli, tmp_path):
    fetchsafe.lock("org/model", lock=tmp_path / "new.lock")
    locks = ["--lock", updated.lock, "--lock", "new.lock"]
    assert f"({updated.lock} pins it)" in cli("clean", "--old-revisions", "--yes", *locks).stdout
    assert cli("clean", "--old-revisions", "--yes", "--lock", "absent.lock").code == 2
    assert cli("clean", "--yes", *locks).code == 2
    assert updated.old.exists()
    hint = cli("clean", "--old-revisions", "--lock", "new.lock", "--offline", "--json").json["hint"]
    assert hint.endswith("fetchsafe clean --old-revisions --offline --lock new.lock --yes")


@pytest.mark.slow
def test_of_hfs_snapshots_one_fetched_later_by_its_commit_stays(hub, cache):
    repo = hub.add_repo("org/model", OLD)
    pinned = repo["main"].sha
    for changes in ({"README.md": b"# Superseded\n"}, NEW):
        repo.commit(changes)
        witness.download(hub, repo, None)
    witness.download(hub, repo, None, revision=pinned)
    report = remove()
    assert (len(report.removed), [each.commit for each in report.findings]) == (1, [pinned])
    assert_holds(repo_folder(cache, repo) / "snapshots" / pinned, OLD)
    assert fetchsafe.audit().ok


@pytest.mark.parametrize(
    ("name", "kind", "stays"),
    [
        *(("m.llamafile", "model", True), ("modeling_x.py", "model", True), ("cat.png", "dataset", True)),
        *(("cat.png", "model", False), ("LICENSE", "dataset", False)),
    ],
)
def test_only_documentation_goes_without_a_successor(hub, name, kind, stays):
    repo = hub.add_repo("org/repo", NEW | {name: b"the only copy"}, type=kind)
    old = fetchsafe.get("org/repo", repo_type=kind).path
    repo.commit({"README.md": b"# Newer\n"})
    (fetchsafe.get("org/repo", repo_type=kind).path / name).unlink()
    remove()
    assert (old / name).exists() == stays


@pytest.mark.parametrize("has_notes", [True, False])
def test_a_model_that_was_sharded_anew_replaces_the_old_one(hub, cache, has_notes):
    repo = hub.add_repo("org/model", {"config.json": b"{}", "a.bin": b"a" * 10})
    fetchsafe.get("org/model")
    repo.commit({"a.bin": None, "b-00001-of-00002.bin": b"b", "b-00002-of-00002.bin": b"c"})
    second = fetchsafe.get("org/model").path / "b-00002-of-00002.bin"
    for name in () if has_notes else (".fetchsafe", "trees"):
        shutil.rmtree(repo_folder(cache, repo) / name)
    second.rename(spare := second.with_name("spare"))
    assert remove().removed == []
    spare.rename(second)
    assert remove().bytes_freed == 10


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_blob_of_two_old_snapshots_goes_with_the_last(updated, cli, is_kept):
    updated.repo.commit({"README.md": b"# Third\n", WEIGHTS: b"w" * 10})
    fetchsafe.get("org/model")
    if is_kept:
        write_files(updated.new, {"notes.txt": b"mine"})
    listed = remove(confirm=False)
    assert ("1 revision, 3.0 kB;" if is_kept else "2 revisions, 8.0 kB;") in cli("clean", "--old-revisions").stdout
    freed = 3000 if is_kept else 8000 + len(OLD["README.md"])
    assert sum(each.size or 0 for each in listed.findings) == remove().bytes_freed == freed
    assert fetchsafe.audit(offline=True).ok


@pytest.mark.parametrize("other", ["none", "links to it", "cannot be read"])
def test_a_file_in_the_cross_repo_store_goes_only_with_its_last_link(updated, monkeypatch, other):
    name = f"blobs/ab/{'ab' * 32}"
    write_files(updated.cache, {name: OLD[WEIGHTS], name + ".refs": b"x"})
    link(updated.blob, f"../../{name}")
    fork = write_files(updated.cache / "models--org--fork", {"blobs/x": b""})
    if other != "none":
        link(fork / "blobs" / updated.blob.name, f"../../{name}")
    if other == "cannot be read":
        refuse(monkeypatch, fork)
    report = remove()
    assert report.bytes_freed == sum(each.size for each in report.removed) == (3000 if other == "none" else 0)
    assert len(os.listdir(updated.cache / "blobs/ab")) == (0 if other == "none" else 2)
    assert updated.old.exists() == (other == "cannot be read")


@pytest.mark.parametrize("offline", [False, True])
@needs_symlinks
def test_copies_in_place_of_links_go_only_by_a_file_list(updated, tmp_path, offline):
    updated.forget()
    copy = shutil.copytree(updated.cache, tmp_path / "copy")
    freed = 0 if offline else sum(map(len, OLD.values())) + 3000
    assert remove(folder=copy, offline=offline).bytes_freed == freed
    assert fetchsafe.audit(copy).ok


def test_a_cache_without_symlinks_loses_its_old_snapshots_in_one_run(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    repo = hub.add_repo("org/model", OLD)
    for changes in ({"README.md": b"# Two\n"}, NEW):
        fetchsafe.get("org/model")
        repo.commit(changes)
    new = fetchsafe.get("org/model").path
    listed, report = remove(confirm=False), remove()
    assert sum(each.size for each in listed.findings) == report.bytes_freed
    assert (len(report.removed), report.bytes_freed >= 3000, os.listdir(new.parent)) == (2, True, [new.name])
    assert_holds(new, NEW)


def test_a_running_download_and_the_partial_of_a_stopped_one_are_left_alone(updated):
    partial = write_files(updated.root, {f"blobs/{'b' * 64}.incomplete": b"x"}) / f"blobs/{'b' * 64}.incomplete"
    with running(str(updated.root / ".fetchsafe/partial")):
        assert [each.detail for each in remove().findings] == ["a download is running"]
    assert len(remove().removed) == 1 and partial.exists()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not tell writers from readers")
def test_a_snapshot_with_a_file_open_for_writing_stays(updated):
    with open(updated.blob, "r+b"):
        assert [each.kind for each in remove().findings] == ["kept-revision"]
    assert_holds(updated.old, OLD)


@needs_symlinks
def test_an_interruption_leaves_no_half_of_a_snapshot(updated, monkeypatch):
    def stop(path, proof, real=gate.give_up, **how):
        if path.endswith("README.md"):
            raise KeyboardInterrupt
        return real(path, proof, **how)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gate, "give_up", stop)
        remove()
    assert fetchsafe.audit(offline=True).ok
    os.utime(updated.blob, (0, 0))
    assert fetchsafe.clean(orphans=True, confirm=True).bytes_freed == 3000
    assert fetchsafe.clean(set_aside=True, confirm=True).ok
    assert fetchsafe.audit(offline=True).findings == []


def test_a_full_disk_names_the_cache_that_is_on_it(updated, cli, monkeypatch, tmp_path):
    other = str(shutil.move(updated.cache, tmp_path / "other"))
    updated.repo.commit({WEIGHTS: b"more"})
    monkeypatch.setattr(disk, "free_space", lambda path: 0)
    hint = cli("get", "org/model", "--cache-dir", other, "--json").json["hint"]
    assert hint.endswith(command("clean", [other, "--old-revisions", "--duplicates"]))
    error = OSError(errno.ENOSPC, "full", os.path.join(other, "models--org--model", "blobs", "x"))
    assert disk.disk_error(error, "the destination").hint.endswith(hint.rpartition("; ")[2])


def test_a_full_disk_names_the_command_and_does_not_stop_it(updated, cli, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    updated.repo.commit({WEIGHTS: b"more"})
    monkeypatch.setattr(disk, "free_space", lambda path: 0)
    hint = cli("get", "org/model", "--local-dir", "model", "--json").json["hint"]
    assert hint.endswith(": fetchsafe clean --old-revisions --duplicates")
    monkeypatch.setattr(os, "mkdir", full)
    assert cli(*hint.split(": fetchsafe ")[1].split(), "--yes", "--json").json["bytes_freed"] == 3000
