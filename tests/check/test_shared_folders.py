"""One folder that several tools, repos or commits have written to in turn."""

import shutil
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.download import transfer
from fetchsafe.stores.state.claims import running
from mock_hub import faults
from tests.support.builders import INDEX, KIB, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, write_files
from tests.support.origins import by_git, by_hf, by_hfd, faults_in, flip, notes_in

NAME = "model.safetensors"
SHARDED = sharded_model()


def model(seed):
    return {NAME: safetensors_bytes(256 * KIB, seed=seed), "config.json": b'{"seed": %d}' % seed}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", model(1))


def get(folder, name="org/model", **options):
    return fetchsafe.get(name, local_dir=folder, **options)


def set_aside(report):
    return {finding.path: Path(finding.moved_to).read_bytes() for finding in report.findings if finding.moved_to}


@pytest.mark.parametrize("tool", ["hf", "hfd", "another repo"])
@pytest.mark.parametrize(
    "new", [SHARDED, {"config.json": b"{}", "pytorch_model.bin": b"w" * 99}], ids=["shards", "bin"]
)
def test_get_sets_aside_downloaded_weights_that_would_load_in_place_of_its_own(hub, repo, folder, tool, new):
    if tool == "hf":
        by_hf(folder, hub, repo)
    elif tool == "hfd":
        by_hfd(folder, repo, model(1), hint=repo.head)
    else:
        get(folder, hub.add_repo("org/other", model(1) | {"config.json": b"[]"}).id)
    repo.commit(new | {NAME: None})
    assert set_aside(get(folder, allow_broken_upstream=True))[NAME] == model(1)[NAME]
    assert_holds(folder, new, ignore=["."])
    assert "missing" not in faults_in(fetchsafe.verify(folder)).values()


def test_excluded_weights_stay_and_verify_tells_what_loads(hub, repo, folder):
    get(folder)
    hub.add_repo("org/sharded", SHARDED)
    download = get(folder, "org/sharded", exclude=[NAME])
    assert {f.kind for f in download.findings if f.path == NAME} == {"shadowing"}
    assert set_aside(download).keys() == {"config.json"}
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "shadowing"}


def test_a_dropped_file_stays_if_it_is_excluded(repo, folder):
    get(folder)
    repo.commit({NAME: None, "new.safetensors": model(2)[NAME]})
    assert set_aside(get(folder, exclude=[NAME])) == {}
    assert set_aside(get(folder)) == {NAME: model(1)[NAME]}


def test_the_only_weights_stay_until_their_successors_are_fetched(repo, folder):
    get(folder)
    repo.commit(SHARDED | {NAME: None})
    assert notes_in(get(folder, include=["*.json"])) == {"mixed-commits"}
    assert {NAME, INDEX} <= read_files(folder).keys()
    assert not fetchsafe.verify(folder).ok
    assert set_aside(get(folder)) == {NAME: model(1)[NAME]}
    assert_holds(folder, SHARDED)


@pytest.mark.parametrize("second_tool", ["hf", "fetchsafe"])
@pytest.mark.parametrize("has_traces", [True, False])
def test_a_file_from_another_repo_does_not_claim_the_model_beside_it(hub, repo, folder, cache, second_tool, has_traces):
    by_hf(folder, hub, repo)
    other = hub.add_repo("org/other", model(2) | {"vocab.txt": b"word"})
    if second_tool == "hf":
        by_hf(folder, hub, other, allow_patterns=["vocab.txt"])
    else:
        get(folder, other.id, include=["vocab.txt"])
    if not has_traces:
        shutil.rmtree(repo_folder(cache, repo))
    # With no trace of the first repo, its files look like the second's from before a rewrite of its history.
    assert fetchsafe.repair(folder).exit_code == (0 if has_traces else 3)
    assert_holds(folder, model(1) | {"vocab.txt": b"word"})
    flip(folder / NAME)
    assert faults_in(fetchsafe.verify(folder))[NAME] == "mismatch"
    assert fetchsafe.repair(folder, **{} if has_traces else {"repo": repo.id}).ok
    assert_holds(folder, model(1) | {"vocab.txt": b"word"})


@pytest.mark.parametrize("taken", ["config.json", NAME])
def test_one_repos_config_with_anothers_weights_is_a_mixture(hub, repo, folder, taken):
    by_hf(folder, hub, repo)
    get(folder, hub.add_repo("org/other", model(2)).id, include=[taken])
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "mixed-commits"}


def test_a_renamed_repo_is_not_taken_for_two(hub, folder):
    repo = hub.add_repo("org/old", {"train.txt": b"1", "test.txt": b"1"})
    by_hf(folder, hub, repo)
    hub.rename_repo(repo, "org/model")
    repo.commit({"train.txt": b"2", "test.txt": b"2"})
    get(folder, include=["train.txt"])
    assert faults_in(fetchsafe.verify(folder)) == {"test.txt": "mixed-commits"}


def test_notes_of_many_commits_cost_few_listings(hub, folder):
    hub.add_repo("org/model", {"new.txt": b"new"})
    get(folder)
    for number in range(30):
        note = f"{number:040d}\n{'a' * 40}\n1.0\n"
        write_files(folder, {f"{number}.txt": b"old", f".cache/huggingface/download/{number}.txt.metadata": note})
    before = len(hub.log.requests("revision"))
    fetchsafe.verify(folder)
    assert len(hub.log.requests("revision")) - before < 12


def test_a_new_config_with_old_weights_in_the_other_format_is_unproven(hub, folder):
    repo = hub.add_repo("org/model", {"config.json": b"{}", "pytorch_model.bin": b"w" * 99})
    get(folder)
    repo.commit(model(1) | {"pytorch_model.bin": None})
    by_hf(folder, hub, repo, ignore_patterns=[NAME])
    assert faults_in(fetchsafe.verify(folder)) == {"pytorch_model.bin": "mixed-commits"}


def test_a_lock_on_one_format_does_not_call_the_other_old(repo, folder, tmp_path, cli):
    repo.commit({"pytorch_model.bin": b"w" * 99})
    get(folder)
    repo.commit({"README.md": b"words"})
    get(folder)
    assert cli("lock", "org/model", "--exclude", NAME).code == 0
    assert fetchsafe.verify(folder, lock=tmp_path / "fetchsafe.lock").ok


def test_a_missing_shard_stays_missing_when_another_repo_joins(hub, folder):
    by_hf(folder, hub, hub.add_repo("org/model", SHARDED))
    (folder / shard_name(2)).unlink()
    get(folder, hub.add_repo("org/other", {"notes.txt": b"notes"}).id)
    assert faults_in(fetchsafe.verify(folder)) == {shard_name(2): "missing"}
    assert fetchsafe.repair(folder).ok
    assert_holds(folder, SHARDED | {"notes.txt": b"notes"})


def test_repairing_one_repo_does_not_hide_what_another_lacks(hub, repo, folder):
    get(folder)
    get(folder, hub.add_repo("org/vae", {"vae.safetensors": model(2)[NAME]}).id)
    flip(folder / NAME)
    assert fetchsafe.repair(folder / NAME).ok
    (folder / "vae.safetensors").unlink()
    assert faults_in(fetchsafe.verify(folder)) == {"vae.safetensors": "missing"}


def test_repair_finishes_a_download_over_another_repo_only_when_told_to(hub, repo, folder):
    get(folder)
    hub.add_repo("org/other", model(2))
    hub.inject(faults.status(404, error_code="EntryNotFound"), file=NAME)
    with pytest.raises(fetchsafe.NotFoundError):
        get(folder, "org/other")
    hub.heal()
    assert faults_in(fetchsafe.repair(folder)) == {NAME: "mismatch"}
    assert fetchsafe.repair(folder, replace_changed=True).ok
    assert_holds(folder, model(2))


def test_a_download_into_a_subfolder_owns_its_files_and_no_others(hub, folder):
    hub.add_repo("org/model", {f"vae/{name}": data for name, data in model(1).items()} | {"vae/notes.txt": b"notes"})
    get(folder)
    get(folder / "vae", hub.add_repo("org/vae", model(2)).id)
    assert fetchsafe.verify(folder).ok
    flip(folder / "vae/notes.txt", 0)
    assert faults_in(fetchsafe.verify(folder)) == {"vae/notes.txt": "mismatch"}


@pytest.mark.parametrize("tool", ["hf", "fetchsafe"])
def test_weights_deleted_from_such_a_subfolder_are_missed(hub, folder, tool):
    hub.add_repo("org/model", {f"vae/{name}": data for name, data in model(1).items()} | {"model_index.json": b"{}"})
    get(folder)
    vae = hub.add_repo("org/vae", model(2))
    by_hf(folder / "vae", hub, vae) if tool == "hf" else get(folder / "vae", vae.id)
    (folder / "vae" / NAME).unlink()
    assert [f.kind for f in fetchsafe.verify(folder).findings if f.severity == "damage"] == ["missing"]


def test_a_selected_file_that_a_download_into_its_subfolder_replaced_is_checked_there(hub, folder):
    hub.add_repo("org/model", {"model_index.json": b"{}", "vae/notes.txt": b"the pipeline's"})
    get(folder)
    by_hf(folder / "vae", hub, hub.add_repo("org/first", {"notes.txt": b"the first repo's"}))
    by_hf(folder / "vae", hub, hub.add_repo("org/second", {"config.json": b"[]"}))
    assert fetchsafe.verify(folder).ok
    flip(folder / "vae/notes.txt", 0)
    assert faults_in(fetchsafe.verify(folder)) == {"notes.txt": "mismatch"}


def test_naming_the_branch_keeps_the_recorded_selection(repo, folder):
    get(folder)
    (folder / NAME).unlink()
    assert faults_in(fetchsafe.verify(folder, repo="org/model", revision="main")) == {NAME: "missing"}


def test_repair_keeps_an_update_made_with_hf(hub, folder):
    repo, new = hub.add_repo("org/model", SHARDED), {shard_name(2): sharded_model(seed=7)[shard_name(2)]}
    get(folder)
    repo.commit(new)
    flip(by_hf(folder, hub, repo) / shard_name(2))
    assert fetchsafe.repair(folder).ok
    assert_holds(folder, SHARDED | new)


def test_hf_may_take_a_folder_back_to_a_recorded_commit(hub, repo, folder):
    first = get(folder).commit
    repo.commit(model(2))
    get(folder)
    report = fetchsafe.verify(by_hf(folder, hub, repo, revision=first))
    assert (report.status, report.targets[0].commits) == ("verified", (first,))


def test_repair_follows_git_to_its_new_head(hub, repo, folder):
    by_git(folder, f"{hub.url}/org/model", model(1) | {NAME: repo.blob(NAME).pointer}, repo.head)
    assert fetchsafe.repair(folder).ok
    repo.commit({NAME: model(2)[NAME]})
    write_files(folder, {NAME: repo.blob(NAME).pointer, ".git/refs/heads/main": repo.head})
    assert fetchsafe.repair(folder).ok
    assert (folder / NAME).read_bytes() == model(2)[NAME]


@pytest.mark.parametrize("was_copied", [False, True])
def test_a_head_that_git_has_not_moved_does_not_undo_an_update(hub, repo, folder, was_copied):
    by_git(folder, f"{hub.url}/org/model", model(1), repo.head)
    repo.commit(model(2))
    assert fetchsafe.repair(folder, revision="main").ok
    if was_copied:
        (folder / ".git/HEAD").touch()
    write_files(folder, {"mine.safetensors": model(3)[NAME]})
    assert fetchsafe.verify(folder).ok


@pytest.mark.parametrize("into_cache", [False, True])
def test_weights_that_hf_only_began_are_missing(hub, folder, cache, into_cache):
    repo = hub.add_repo("org/model", SHARDED)
    by_hf(None if into_cache else folder, hub, repo, allow_patterns=["config.json"])
    target = repo.id if into_cache else folder
    partials = repo_folder(cache, repo) / "blobs" if into_cache else folder / ".cache/huggingface/download"
    assert faults_in(fetchsafe.verify(target)) == {".": "no-weights"}
    write_files(partials, {f"{repo.blob(shard_name(1)).sha256}.incomplete": SHARDED[shard_name(1)][:9000]})
    assert faults_in(fetchsafe.verify(target)) == dict.fromkeys(SHARDED.keys() - {"config.json"}, "missing")
    report = fetchsafe.repair(target)
    assert (report.status, report.bytes_kept) == ("verified", 9000)


@pytest.mark.parametrize("begun", ["pytorch_model.bin", "original/consolidated.pth"])
def test_a_partial_beside_other_weights_is_only_a_note(hub, repo, folder, begun):
    repo.commit({begun: b"w" * 99})
    by_hf(folder, hub, repo, ignore_patterns=[begun])
    write_files(folder, {f".cache/huggingface/download/x.{repo.blob(begun).sha256}.incomplete": b"w"})
    report = fetchsafe.verify(folder)
    assert (report.status, notes_in(report)) == ("verified", {"abandoned-partial"})


def test_each_component_of_a_pipeline_needs_weights_of_its_own(hub, folder):
    parts = {f"{part}/{name}": data for seed, part in enumerate(["unet", "vae"]) for name, data in model(seed).items()}
    repo = hub.add_repo("org/model", parts | {"model_index.json": b'{"unet": ["a", "B"], "vae": ["a", "C"]}'})
    by_hf(folder, hub, repo, ignore_patterns=[f"unet/{NAME}"])
    write_files(folder, {f".cache/huggingface/download/unet/x.{repo.blob(f'unet/{NAME}').sha256}.incomplete": b"w"})
    assert faults_in(fetchsafe.verify(folder)) == {f"unet/{NAME}": "missing"}


def test_a_narrower_get_leaves_the_selection_of_a_running_one(hub, repo, folder):
    hub.inject(faults.status(404, error_code="EntryNotFound"), file=NAME)
    with pytest.raises(fetchsafe.NotFoundError):
        get(folder)
    with running(str(folder / ".fetchsafe/partial")):
        get(folder, include=["config.json"])
        assert faults_in(fetchsafe.verify(folder)) == {".": "in-progress"}
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "missing"}


def test_a_download_counts_as_running_before_its_first_file(repo, monkeypatch):
    seen, start = [], transfer.compare_and_replace
    monkeypatch.setattr(
        transfer, "compare_and_replace", lambda *a, **k: seen.append(fetchsafe.audit()) or start(*a, **k)
    )
    fetchsafe.get("org/model")
    assert (seen[0].exit_code, notes_in(seen[0])) == (3, {"in-progress"})  # no file is here yet to be verified


def test_two_repos_that_we_fetched_do_not_make_one_model(hub, repo, folder):
    get(folder)
    get(folder, hub.add_repo("org/other", model(2)).id, include=["config.json"])
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "mixed-commits"}
    assert (fetchsafe.repair(folder).exit_code, (folder / NAME).read_bytes()) == (3, model(1)[NAME])


@pytest.mark.parametrize(("files", "status"), [(None, "verified"), ("config.json", "damaged")])
def test_an_abandoned_download_ends_when_another_model_takes_the_folder(hub, repo, folder, files, status):
    refusal = hub.inject(faults.status(403), file=NAME)
    with pytest.raises(fetchsafe.FetchsafeError):
        get(folder)
    refusal.remove()
    get(folder, hub.add_repo("org/other", SHARDED).id, files=files)
    assert fetchsafe.verify(folder).status == status


def test_weights_that_hf_fetched_last_are_not_an_earlier_repos(hub, repo, folder):
    other = hub.add_repo("org/other", model(2))
    get(folder)
    get(folder, other.id, files="config.json")
    by_hf(folder, hub, other)
    assert fetchsafe.verify(folder).status == "verified"
    flip(folder / NAME)
    assert fetchsafe.repair(folder).ok
    assert (folder / NAME).read_bytes() == model(2)[NAME]
