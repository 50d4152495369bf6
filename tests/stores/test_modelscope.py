"""ModelScope's cache in both layouts, as its clients leave it."""

import os
import pickle
import shutil
import sys

import pytest

import fetchsafe
from fetchsafe.sources import modelscope as access
from tests.support.builders import KIB, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import read_files, write_files
from tests.support.modelscope import cache_root, install_old, snapshot
from tests.support.origins import faults_in, flip, state_of

ID = "org/m-0.5B"
WEIGHTS = safetensors_bytes(300 * KIB)
TUNED = WEIGHTS[:KIB] + WEIGHTS[KIB:][::-1]
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "README.md": b"first"}


@pytest.fixture
def repo(scope):
    return scope.add_repo(ID, FILES)


@pytest.fixture(params=["old", "new"])
def copy(request, repo):
    return install_old(repo, cache_root() / "hub") if request.param == "old" else write_files(snapshot(ID), FILES)


def test_what_the_real_client_fetched_is_audited_and_mended(scope, repo, modelscope, cli):
    modelscope(ID)
    assert cli("audit", "--all").code == 0
    os.truncate(snapshot(ID) / "model.safetensors", len(WEIGHTS) - 1000)
    audit = cli("audit", "--all")
    assert (audit.code, f"{ID} (ModelScope)" in audit.stdout + audit.stderr) == (1, True)
    assert cli("repair", "--all", "--json").json["bytes_fetched"] == 1000
    scope.log.clear()
    modelscope(ID)
    assert not scope.log.resolves()
    repo.commit({"config.json": b'{"a": 1}'})
    modelscope(ID)
    assert [cli("audit", "--all", *flags).code for flags in ([], ["--offline"])] == [0, 1]


def test_get_and_the_real_client_go_on_using_an_old_folder(scope, repo, modelscope):
    old = install_old(repo, cache_root() / "hub")
    repo.commit({"new.txt": b"new"})
    report = fetchsafe.get(f"modelscope://{ID}")
    assert (report.path, report.bytes_fetched) == (old, 3)
    scope.log.clear()
    modelscope(ID)
    assert not scope.log.resolves()


def test_every_way_to_name_a_copy_gives_one_row_and_writes_nothing(copy, home):
    if os.name != "nt" and "___" in copy.name:
        copy.with_name("m-0.5B").symlink_to(copy)
    before = state_of(cache_root())
    names = (copy, copy / "config.json", copy.parent, cache_root(), home, f"modelscope://{ID}")
    for report in (*map(fetchsafe.verify, names), fetchsafe.audit(all=True)):
        assert (report.status, report.findings) == ("verified", [])
        assert [(t.app, t.model, t.repo) for t in report.targets] == [("ModelScope", ID, f"modelscope://{ID}")]
    assert fetchsafe.verify(copy, offline=True).exit_code == 3
    assert state_of(cache_root()) == before


@pytest.mark.parametrize("spoil", [flip, lambda path: os.truncate(path, 5000), lambda path: path.write_bytes(b"")])
def test_damage_is_mended_and_then_recorded(copy, spoil):
    before = read_files(copy)
    spoil(copy / "model.safetensors")
    assert fetchsafe.audit(all=True).exit_code == (3 if spoil is flip else 1)
    assert fetchsafe.repair(all=True).status == "verified"
    assert read_files(copy) == before
    assert fetchsafe.audit(all=True, offline=True).status == "verified"


def test_repair_records_a_healthy_copy(copy):
    fetchsafe.repair(all=True)
    assert fetchsafe.audit(all=True, offline=True).status == "verified"


def test_an_older_commit_is_outdated_or_unproven_and_never_damaged(repo, copy):
    repo.commit({"model.safetensors": TUNED})
    report = fetchsafe.verify(copy)
    assert (report.status, [finding.kind for finding in report.findings]) == ("verified", ["outdated"])
    # Now no file's last change leads to the commit. Only the old client noted it.
    repo.commit({"README.md": b"first and second", "config.json": b"[]", "model.safetensors": WEIGHTS})
    before = read_files(copy)
    assert fetchsafe.repair(copy).exit_code == (0 if "___" in copy.name else 3)
    assert read_files(copy) == before


def test_a_fine_tune_is_left_alone(copy):
    write_files(copy, {"model.safetensors": TUNED})
    assert fetchsafe.repair(all=True).exit_code == 3
    assert (copy / "model.safetensors").read_bytes() == TUNED


def test_the_clients_partial_is_a_missing_file_that_costs_only_its_rest(repo):
    folder = write_files(snapshot(ID), {"config.json": b"{}", "model.safetensors.incomplete": WEIGHTS[:-1000]})
    assert [(f.path, f.kind) for f in fetchsafe.verify(folder).findings] == [("model.safetensors", "missing")]
    report = fetchsafe.repair(folder)
    assert (report.status, report.bytes_fetched) == ("verified", 1000)
    assert read_files(folder) == {"config.json": b"{}", "model.safetensors": WEIGHTS}


def test_a_file_of_the_repo_is_not_taken_for_a_partial(scope):
    scope.add_repo(ID, files := {"a": b"whole", "a.incomplete": b"who"})
    assert read_files(fetchsafe.get(f"modelscope://{ID}").path) == files


def test_the_old_notes_name_a_moved_folder_and_miss_a_file(repo, tmp_path):
    folder = shutil.move(install_old(repo, tmp_path / "cache"), tmp_path / "moved")
    (folder / "README.md").unlink()
    assert [(f.path, f.kind) for f in fetchsafe.verify(folder).findings] == [("README.md", "missing")]


def test_notes_are_never_unpickled(repo, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    folder = install_old(repo, cache_root())
    for note in (pickle.dumps([MakesAFolder()]), b"", b"\x80\x04\x95junk", b"\xff" * 99):
        write_files(folder, {".msc": note, ".mdl": note, ".mv": note})
        assert fetchsafe.verify(folder).status == "verified"
    assert not (tmp_path / "unpickled").exists()


def test_a_copy_serves_a_get_from_the_hub(hub, copy, folder):
    hub.add_repo("another-owner/m-0.5B", FILES)
    fetchsafe.get("another-owner/m-0.5B", local_dir=folder)
    assert hub.log.files_served() == {"config.json", "README.md"}


@pytest.mark.parametrize("is_hub_down", [True, False])
def test_one_registrys_outage_leaves_the_other_in_use(hub, scope, repo, tmp_path, is_hub_down):
    hub.add_repo("org/theirs", {"model.safetensors": TUNED})
    places = [write_files(tmp_path / "org/theirs", {"model.safetensors": TUNED}), write_files(snapshot(ID), FILES)]
    (hub if is_hub_down else scope).stop()
    down, up = places if is_hub_down else places[::-1]
    statuses = {target.path: target.status for target in fetchsafe.verify([down, up], guess=True).targets}
    assert statuses[str(up)] == "verified" != statuses[str(down)]


@pytest.mark.parametrize("tool", ["fetchsafe", "hf", "none"])
def test_notes_that_were_uploaded_to_the_hub_are_no_notes(hub, scope, repo, hf, folder, tmp_path, tool):
    hub.add_repo("org/model", files := read_files(install_old(repo, tmp_path / "cache")))
    if tool == "fetchsafe":
        fetchsafe.get("org/model", local_dir=folder)
    elif tool == "hf":
        assert hf("download", "org/model", "--local-dir", folder).code == 0
    else:
        write_files(folder, files)
    write_files(folder, {"README.md": b"edited"})
    report = fetchsafe.verify(folder, repo="org/model" if tool == "none" else None)
    assert (report.exit_code, scope.log.requests()) == (1, [])


@pytest.fixture
def uploaded(repo, tmp_path):
    """What someone uploaded to the Hub: the old client's folder, with a card of their own and without the config."""
    files = read_files(install_old(repo, tmp_path / "cache")) | {"README.md": b"my card"}
    del files["config.json"]
    return files


@pytest.mark.parametrize("weights", [WEIGHTS, TUNED], ids=["same", "tuned"])
def test_a_bare_copy_of_a_hub_repo_with_uploaded_notes_is_the_hubs(hub, scope, uploaded, tmp_path, weights):
    hub.add_repo("me/mine", files := uploaded | {"model.safetensors": weights})
    folder = write_files(tmp_path / "me/mine", files)
    report = fetchsafe.repair(folder, guess=True)
    assert (report.status, report.targets[0].repo) == ("verified", "me/mine")
    os.truncate(folder / "model.safetensors", 5000)
    assert fetchsafe.repair(folder).status == "verified"
    assert (read_files(folder), scope.log.requests()) == (files, [])


def test_notes_that_may_have_been_uploaded_add_nothing_to_a_folder_that_differs(uploaded, folder):
    assert fetchsafe.repair(write_files(folder, uploaded)).exit_code == 3
    assert read_files(folder) == uploaded


def test_old_notes_do_not_excuse_damage_to_what_came_from_the_hub(hub, repo, tmp_path):
    folder = shutil.move(install_old(repo, tmp_path / "cache"), tmp_path / "moved")
    hub.add_repo(ID, FILES)
    fetchsafe.get(ID, local_dir=folder)
    flip(folder / "model.safetensors")
    assert fetchsafe.verify(folder).exit_code == 1


@pytest.mark.parametrize("told_by", ["name", "flag", "record"])
def test_only_the_site_that_was_named_is_asked(copy, monkeypatch, told_by):
    name, asked, endpoint_of = f"modelscope-ai://{ID}", set(), access.endpoint_of
    monkeypatch.setattr(access, "endpoint_of", lambda address: asked.add(address) or endpoint_of(address))
    if told_by == "record":
        fetchsafe.get(name)
    os.truncate(copy / "model.safetensors", 5000)
    report = fetchsafe.verify(name if told_by == "name" else copy, repo=name if told_by == "flag" else None)
    assert (report.exit_code, report.targets[0].repo, asked) == (1, name, {"modelscope-ai://"})


def test_a_cache_that_both_registries_share_is_checked_whole(hub, repo, tmp_path):
    hub.add_repo("org/theirs", {"config.json": b"[]"})
    shared, lock = tmp_path / "shared/hub", tmp_path / "lock"
    for name in ("org/theirs", f"modelscope://{ID}"):
        fetchsafe.lock(name, lock=lock)
        path = fetchsafe.get(name, cache_dir=shared).path
    for code in (0, 1):
        reports = [fetchsafe.verify(place, lock=each) for place in (shared, shared.parent) for each in (None, lock)]
        for report in (*reports, fetchsafe.audit(all=True, cache_dir=shared)):
            assert (report.exit_code, len(report.targets)) == (code, 2)
        flip(path / "model.safetensors")


@pytest.mark.parametrize("by_parent", [False, True])
@pytest.mark.parametrize("is_usual", [False, True])
def test_a_locked_repo_is_never_passed_over_in_a_named_cache(hub, repo, cache, tmp_path, is_usual, by_parent):
    named, lock = cache if is_usual else tmp_path / "usb/hub", tmp_path / "lock"
    fetchsafe.get(hub.add_repo("org/theirs", {"config.json": b"[]"}).id, cache_dir=named)
    for name in ("org/theirs", f"modelscope://{ID}"):
        fetchsafe.lock(name, lock=lock)
    own = fetchsafe.get(f"modelscope://{ID}").path
    assert fetchsafe.verify(lock=lock).exit_code == (0 if is_usual else 1)

    named = named.parent if by_parent else named
    report = fetchsafe.verify(named, lock=lock)
    assert report.exit_code == (3 if is_usual else 1)
    assert {finding.repo for finding in report.findings} == {f"modelscope://{ID}"}
    write_files(own, {"model.safetensors": TUNED})
    assert fetchsafe.repair(named, lock=lock).exit_code == (3 if is_usual else 0)
    assert (own / "model.safetensors").read_bytes() == TUNED


def test_a_dropped_file_of_a_commit_in_between_is_changed_and_does_not_undo_the_update(repo, folder):
    repo.commit({"modeling.py": b"import torch"})
    fetchsafe.get(f"modelscope://{ID}", local_dir=folder)
    repo.commit({"modeling.py": b"import torch, os"})
    repo.commit({"modeling.py": None, "model.safetensors": TUNED})
    report = fetchsafe.verify(write_files(folder, {"modeling.py": b"import torch, os", "model.safetensors": TUNED}))
    assert (report.exit_code, faults_in(report)) == (1, {"modeling.py": "mismatch"})


def test_damage_to_a_file_that_the_branch_has_since_dropped_is_no_update(repo, folder):
    repo.commit({"modeling.py": b"import torch"})
    fetchsafe.get(f"modelscope://{ID}", local_dir=folder)
    repo.commit({"modeling.py": None})
    flip(folder / "modeling.py")
    report = fetchsafe.verify(folder)
    assert (report.exit_code, list(faults_in(report))) == (1, ["modeling.py"])


def test_a_local_folder_that_the_real_client_has_updated_is_sound(repo, modelscope, folder):
    fetchsafe.get(f"modelscope://{ID}", local_dir=folder)
    repo.commit({"model.safetensors": TUNED})
    modelscope(ID, "--local-dir", folder)
    report = fetchsafe.repair(folder)
    assert (report.status, report.bytes_fetched) == ("verified", 0)
    assert (folder / "model.safetensors").read_bytes() == TUNED
    flip(folder / "model.safetensors")
    assert fetchsafe.verify(folder).exit_code == 1


@pytest.mark.parametrize("flag", ["quick", "offline"])
def test_a_partial_beside_a_whole_file_is_no_damage(copy, flag):
    write_files(copy, {"model.safetensors.incomplete": WEIGHTS[:1000]})
    assert fetchsafe.verify(copy, **{flag: True}).exit_code == (0 if flag == "quick" else 3)


@pytest.mark.skipif(sys.platform != "linux", reason="other programs' open files are not always to be seen")
def test_a_running_client_is_no_damage(repo):
    folder = write_files(snapshot(ID), {"config.json": b"{}"})
    with open(folder / "model.safetensors.incomplete", "wb"):
        assert [finding.kind for finding in fetchsafe.verify(folder).findings] == ["in-progress"]


def test_a_missing_shard_is_damage(scope):
    scope.add_repo(ID, files := sharded_model())
    (write_files(snapshot(ID), files) / shard_name(2)).unlink()
    assert fetchsafe.audit(all=True).exit_code == 1
    assert fetchsafe.repair(all=True).bytes_fetched == len(files[shard_name(2)])
