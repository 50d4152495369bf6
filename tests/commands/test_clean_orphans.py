"""`clean --orphans` removes a blob only if nothing needs it, and tells partials that can be continued from litter."""

import hashlib
import os
import shutil
from dataclasses import replace

import pytest
from filelock import FileLock

import fetchsafe
from fetchsafe import clean
from fetchsafe.stores.state.claims import running
from fetchsafe.stores.state.records import read_record, write_record
from mock_hub import faults
from tests.support import ollama
from tests.support.folders import repo_folder, write_files
from tests.support.origins import link, refuse, state_of

OLD, NEW = b"o" * 3000, b"n" * 5000
SHARED = f"blobs/ab/{'ab' * 32}"


def age(folder):
    for path in folder.rglob("*"):
        if not path.is_symlink():
            os.utime(path, (1000, 1000))


class Cache:
    """Two commits, of which the user has deleted the first's snapshot."""

    def __init__(self, hub, cache):
        repo = hub.add_repo("org/model", {"config.json": b"{}", "weights.bin": OLD})
        first = fetchsafe.get("org/model")
        self.orphan = (first.path / "weights.bin").resolve()
        repo.commit({"weights.bin": NEW})
        self.path, self.root, self.first = cache, repo_folder(cache, repo), first.commit
        self.snapshot = fetchsafe.get("org/model").path
        shutil.rmtree(first.path)
        age(cache)


@pytest.fixture
def hub_cache(hub, cache):
    made = Cache(hub, cache)
    if not made.orphan.exists():
        pytest.skip("a cache without symlinks has no blobs")
    return made


def test_an_orphan_goes_only_when_asked_for_and_confirmed(hub_cache, cli):
    before = state_of(hub_cache.path)
    assert cli("clean", "--yes").stdout == "Nothing to clean.\n"
    listed = cli("clean", "--orphans").stdout.splitlines()
    assert listed[0] == f"unused       3.0 kB  org/model: blobs/{hub_cache.orphan.name}"
    assert listed[-1] == "hint: to remove them: fetchsafe clean --orphans --yes"
    assert state_of(hub_cache.path) == before
    assert cli("clean", "--orphans", "--yes", "--json").json["bytes_freed"] == len(OLD)
    report = fetchsafe.audit(offline=True)
    assert (report.status, report.findings, hub_cache.orphan.exists()) == ("verified", [], False)


def linked_from_an_odd_snapshot(cached):
    link(write_files(cached.root / "snapshots/mine", {"a": b"a"}) / "w.bin", cached.orphan)


def linked_through_another_repos_blob(cached):
    other = write_files(cached.path / "models--org--copy", {"blobs/x": b"", f"snapshots/{'c' * 40}/a": b"a"})
    link(other / "blobs" / cached.orphan.name, cached.orphan)
    link(other / "snapshots" / ("c" * 40) / "w.bin", f"../../blobs/{cached.orphan.name}")


def wanted_by_an_unfinished_download(cached):
    record = read_record(state := str(cached.root / ".fetchsafe"), cached.first)
    write_record(state, replace(record, pending={"config.json"}))


def named_by_a_ref(cached):
    write_files(cached.root, {"refs/v1": cached.first})


def beside_an_emptied_snapshot(cached):
    (cached.root / "snapshots" / ("d" * 40)).mkdir()


def beside_a_dangling_link(cached):
    link(cached.snapshot / "more.bin", f"/moved/blobs/{cached.orphan.name}")


def beside_a_corrupt_record(cached):
    (cached.root / f".fetchsafe/records/{cached.first}.json").write_bytes(b"{")


def just_written(cached):
    os.utime(cached.orphan)


@pytest.mark.parametrize(
    "need",
    [
        *(linked_from_an_odd_snapshot, linked_through_another_repos_blob, wanted_by_an_unfinished_download),
        *(named_by_a_ref, beside_an_emptied_snapshot, beside_a_dangling_link, beside_a_corrupt_record, just_written),
    ],
)
def test_a_blob_that_may_be_needed_stays_even_if_the_need_arises_after_the_question(hub_cache, need):
    report = clean(str(hub_cache.root), set_aside=False, orphans=True, confirm=lambda *_: need(hub_cache) or True)
    assert report.removed == []
    assert clean(str(hub_cache.path), set_aside=True, orphans=True, confirm=True).removed == []
    assert hub_cache.orphan.read_bytes() == OLD


def test_nothing_goes_beside_a_live_download(hub_cache, cli):
    (partials := hub_cache.path / "models--org--other/.fetchsafe/partial").mkdir(parents=True)
    with running(str(partials)):
        assert "(a download may be running)" in cli("clean", "--orphans", "--yes").stdout
    with FileLock(hub_cache.path / ".locks" / hub_cache.root.name / f"{hub_cache.orphan.name}.lock"):
        assert "hint" not in cli("clean", "--orphans", "--yes").stdout
    assert hub_cache.orphan.exists()


def test_nothing_goes_while_a_repo_cannot_be_read(hub_cache, cli, monkeypatch):
    refuse(monkeypatch, write_files(hub_cache.path / "models--a--theirs", {"blobs/x": b""}))
    assert cli("clean", "--orphans", "--yes").code == 3
    assert hub_cache.orphan.exists()


def test_the_shared_store_loses_only_what_no_link_needs(hub_cache, cli):
    used, unused = (hub_cache.snapshot / "weights.bin").resolve(), f"blobs/cd/{'cd' * 32}"
    write_files(hub_cache.path, {SHARED: NEW, unused: OLD, unused + ".refs": b"x"})
    link(used, f"../../{SHARED}")
    link(hub_cache.orphan, f"../../{unused}")
    age(hub_cache.path)
    assert len(cli("clean", "--orphans", "--yes", "--json").json["removed"]) == 2
    assert (hub_cache.snapshot / "weights.bin").read_bytes() == NEW
    assert not (os.path.lexists(hub_cache.orphan) or os.listdir(hub_cache.path / "blobs/cd"))


def test_partials_are_told_apart(hub_cache, hub, folder, cli):
    fetchsafe.get("org/model", local_dir=folder)
    finished, unfinished = (hub_cache.snapshot / "weights.bin").resolve().name, "e" * 64
    for root, home in ((hub_cache.root, "blobs/"), (folder, ".cache/huggingface/download/x.")):
        partials = {finished: b"n", unfinished: b"e", "f" * 64: b"", "tmp": b"t"}
        for key, data in partials.items():
            os.utime(write_files(root, {f"{home}{key}.incomplete": data}) / f"{home}{key}.incomplete", (0, 0))
        found = {each["path"]: each["resumable"] for each in cli("clean", root, "--json").json["findings"]}
        assert found == {f"{home}{key}.incomplete": key == unfinished for key in partials}


@pytest.fixture
def models(home):
    root = home / ".ollama/models"
    ollama.install(root, "registry.ollama.ai/library/a/latest", ollama.layers_of(NEW))
    ollama.add_blob(root, OLD)
    return root


def test_ollamas_orphans_wait_for_its_unfinished_pull(models, cli):
    partials = [ollama.add_blob(models, b"pulled", suffix) for suffix in ("-partial", "-partial-0")]
    os.utime(partials[1])
    assert cli("clean", models, "--orphans", "--yes", "--json").json["removed"] == []
    os.utime(partials[1], (0, 0))
    (removed,) = cli("clean", models, "--orphans", "--yes", "--json").json["removed"]
    assert removed["resumable"] and not any(path.exists() for path in partials)
    assert cli("clean", models, "--orphans", "--yes", "--json").json["bytes_freed"] == len(OLD)
    report = fetchsafe.verify(models)
    assert (report.status, report.findings) == ("verified", [])


@pytest.mark.parametrize(
    "files",
    [
        {"manifests/host/a/b/latest": b""},
        {"manifests/host/a/b/c/latest": b"{}"},
        {"manifests-v2/x": b"{}"},
        {f"blobs/sha256-{'1' * 64}": b"a pull has just finished this"},
        {"manifests/host/a/b/latest": ollama.manifest_of(ollama.layers_of(OLD))},
    ],
)
def test_an_ollama_blob_that_may_be_needed_stays(models, cli, files):
    write_files(models, files)
    assert cli("clean", models, "--orphans", "--yes", "--json").json["removed"] == []


@pytest.mark.parametrize("through_a_folder", [False, True])
def test_an_ollama_blob_that_lm_studio_links_to_stays(models, home, cli, tmp_path, through_a_folder):
    blob, studio = ollama.add_blob(models, OLD), home / ".lmstudio/models/org/model"
    studio.parent.mkdir(parents=True)
    (tmp_path / "elsewhere" if through_a_folder else studio).mkdir()
    if through_a_folder:
        link(studio, tmp_path / "elsewhere")
    link(studio / "model.gguf", blob)
    (kept,) = cli("clean", models, "--orphans", "--yes", "--json").json["findings"]
    assert (kept["kind"], "model.gguf links to it" in kept["detail"]) == ("kept-blob", True)
    assert (studio / "model.gguf").read_bytes() == OLD


def test_a_cache_blob_that_a_known_store_links_to_stays(hub_cache, home, cli):
    link(write_files(home / ".lmstudio/models/org/model", {"a": b"a"}) / "model.gguf", hub_cache.orphan)
    assert cli("clean", "--orphans", "--yes", "--json").json["removed"] == []


@pytest.mark.parametrize("file_list", [".fetchsafe", "trees", None])
def test_the_blob_behind_an_older_hfs_local_dir_stays(hub, cache, cli, file_list):
    """That hf linked to the blob from the folder, and not from the snapshot."""
    root = repo_folder(cache, hub.add_repo("org/model", {"config.json": b"{}", "weights.bin": NEW}))
    fetchsafe.get("org/model", "config.json")
    blob, stray = (root / "blobs" / hashlib.sha256(data).hexdigest() for data in (NEW, OLD))
    blob.write_bytes(NEW)
    stray.write_bytes(OLD)
    for name in {".fetchsafe", "trees"} - {file_list}:
        shutil.rmtree(root / name)
    age(cache)
    assert cli("clean", "--orphans", "--yes").code == 0
    assert (blob.exists(), stray.exists()) == (True, False)


def test_a_blob_stays_while_the_file_list_of_a_cached_commit_cannot_be_had(hub_cache, hub, cli):
    for name in (".fetchsafe", "trees"):
        shutil.rmtree(hub_cache.root / name)
    hub.inject(faults.status(404), route=["revision", "tree"])
    assert "may list it" in cli("clean", "--orphans", "--yes").stdout
    hub.heal()
    assert cli("clean", "--orphans", "--yes", "--json").json["bytes_freed"] == len(OLD)
