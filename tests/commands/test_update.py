"""`update`: what counts as outdated, what is taken, and what is left alone."""

import json
import os
import shutil
import struct
from dataclasses import replace
from unittest.mock import Mock

import anyio
import pytest

import fetchsafe
from fetchsafe.download.publisher import Publisher
from fetchsafe.names.selection import Selection
from fetchsafe.stores.folder import FolderDestination
from fetchsafe.stores.state.records import Asked, read_record, write_record
from mock_hub import faults
from tests.support import llama_cpp, ollama, witness
from tests.support.builders import INDEX, KIB, MIB, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files
from tests.support.modelscope import cache_root, install_old
from tests.support.ollama import gguf
from tests.support.process import wait_until

OLD, NEW = sharded_model(shard_size=8 * KIB), sharded_model(shard_size=8 * KIB, seed=1)
RESHARDED = sharded_model(2, 8 * KIB, seed=2)
ONE, TWO, THREE = map(shard_name, (1, 2, 3))
Q4, Q8 = "m-Q4_K_M.gguf", "m-Q8_0.gguf"
in_both_places = pytest.mark.parametrize("place", ["cache", "folder"])


class Copy:
    """A repo, and one copy of it in the cache or in a folder."""

    def __init__(self, hub, cache, folder, place):
        self.hub, self._cache, self.folder = hub, cache, folder if place == "folder" else None

    def get(self, files, /, **options):
        self.repo = self.hub.add_repo("org/model", files)
        fetchsafe.get("org/model", local_dir=self.folder, **options)
        return self.repo

    def update(self, **options):
        self.hub.log.clear()
        return fetchsafe.update(self.folder, **options)

    @property
    def loaded(self):
        """The folder that a loader is given."""
        root = repo_folder(self._cache, self.repo)
        return self.folder or root / "snapshots" / (root / "refs/main").read_text(encoding="ascii")

    def assert_is(self, files):
        assert_holds(self.loaded, files)
        assert fetchsafe.verify(self.folder or self._cache, offline=True).status == "verified"


@pytest.fixture
def copy(hub, cache, folder, place):
    return Copy(hub, cache, folder, place)


def states(report):
    return [model.state for model in report.models]


def replacing(old, new):
    return dict.fromkeys(old) | new


@in_both_places
def test_an_update_fetches_what_changed_and_the_next_costs_one_call(copy, hub):
    repo = copy.get(OLD)
    repo.commit({TWO: NEW[TWO]})
    report = copy.update()
    assert (report.status, states(report), report.models[0].changed) == ("updated", ["updated"], (TWO,))
    assert report.bytes_fetched == hub.log.bytes_served() == len(NEW[TWO])
    copy.assert_is(OLD | {TWO: NEW[TWO]})
    assert copy.update().status == "current"
    assert [request.route for request in hub.log.requests()] == ["revision"]


@in_both_places
def test_a_new_readme_is_no_update_to_someone_without_it(copy, hub):
    copy.get(OLD | {"README.md": "old"}, exclude="*.md").commit({"README.md": "new", "NOTES.txt": "new"})
    assert states(copy.update()) == ["current"]
    assert hub.log.bytes_served() == 0


@in_both_places
def test_a_dry_run_and_a_refusal_show_the_cost_and_write_nothing(copy, home, tmp_path):
    copy.get(OLD).commit(NEW)
    before, plans = (read_files(home, ()), read_files(tmp_path, ())), []
    planned, refused = copy.update(dry_run=True), copy.update(confirm=plans.append)
    assert planned == refused == plans[0]
    assert (planned.status, states(planned)) == ("planned", ["outdated"])
    assert planned.bytes_to_fetch == sum(len(NEW[name]) for name in NEW if name != INDEX)
    assert (read_files(home, ()), read_files(tmp_path, ())) == before


@in_both_places
def test_the_recorded_selection_is_applied_to_each_new_commit(copy):
    repo = copy.get(OLD | {"pytorch_model.bin": random_bytes(24 * KIB)}, weights="auto", exclude="*.png")
    fetchsafe.get("org/model", "config.json", local_dir=copy.folder)
    wanted = dict(OLD)
    for name in ("generation_config.json", "tokenizer.json"):
        unwanted = {"pytorch_model.bin": name * 2000, f"{name}.png": "x", "onnx/model.onnx": name}
        repo.commit({name: b"{}"} | unwanted)
        assert copy.update().models[0].added == (name,)
        copy.assert_is(wanted := wanted | {name: b"{}"})


@in_both_places
def test_a_model_that_is_sharded_anew_is_followed(copy):
    copy.get(OLD, files=list(OLD)).commit(replacing(OLD, RESHARDED) | {"model.fp16.safetensors": NEW[ONE]})
    assert copy.update().models[0].removed == (ONE, TWO, THREE)
    copy.assert_is(RESHARDED)


@in_both_places
def test_no_quant_and_no_format_is_added_even_to_a_whole_repo(copy, cache):
    repo = copy.get({Q4: gguf()})
    repo.commit({Q4: gguf(seed=1), Q8: gguf(seed=2), "model.safetensors": safetensors_bytes()})
    assert states(copy.update()) == ["updated"]
    copy.assert_is({Q4: gguf(seed=1)})
    assert copy.folder or witness.cached_snapshot(cache, "org/model") == str(copy.loaded)


@in_both_places
@pytest.mark.parametrize(
    "instead",
    [{"pytorch_model.bin": b"converted"}, {shard_name(1, 2): RESHARDED[shard_name(1, 2)]}],
    ids=["another format", "half an upload"],
)
def test_weights_without_a_whole_successor_stay(copy, instead):
    copy.get(OLD).commit(dict.fromkeys([ONE, TWO, THREE]) | instead)
    report = copy.update()
    assert (report.exit_code, [finding.kind for finding in report.findings]) == (3, ["no-successor"])
    copy.assert_is(OLD)


@in_both_places
@pytest.mark.parametrize("no_symlinks", ["0", "1"])
def test_new_weights_that_cannot_load_replace_nothing(copy, monkeypatch, no_symlinks):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", no_symlinks)
    copy.get(OLD).commit(NEW | {TWO: NEW[TWO][:-100]})
    report = copy.update()
    assert (report.exit_code, states(report)) == (4, ["failed"])
    copy.assert_is(OLD)
    report = copy.update(allow_broken_upstream=True)
    assert (report.status, report.bytes_fetched) == ("updated", 0)


@in_both_places
def test_old_bytes_are_reused(copy):
    def weights(note):
        tensor = {"dtype": "U8", "shape": [17 * MIB], "data_offsets": [0, 17 * MIB]}
        header = json.dumps({"__metadata__": {"note": note}, "w": tensor}).encode()
        return {"model.safetensors": struct.pack("<Q", len(header)) + header + random_bytes(17 * MIB)}

    copy.get(weights("a")).commit(new := weights("a longer one"))
    assert copy.update().bytes_fetched < MIB
    assert_holds(copy.loaded, new)


# An update that does not finish


@in_both_places
def test_the_old_model_stays_whole_until_all_has_arrived_and_nothing_is_fetched_twice(copy, hub):
    copy.get(OLD).commit(NEW)
    hub.inject(faults.status(403), file=THREE)
    report = copy.update()
    assert (report.exit_code, states(report)) == (3, ["failed"])
    copy.assert_is(OLD)
    hub.heal()
    assert copy.update(dry_run=True).bytes_to_fetch == len(NEW[THREE])
    assert states(copy.update()) == ["updated"]
    assert hub.log.bytes_served() == len(NEW[THREE])
    copy.assert_is(NEW)


def test_a_killed_update_survives_hf_cache_prune(hub, cache, fetchsafe, hf):
    repo = hub.add_repo("org/model", OLD)
    witness.download(hub, repo, None)
    old = snapshot_folder(cache, repo)
    repo.commit({ONE: NEW[ONE], THREE: NEW[THREE]})
    hub.inject(faults.stall(at=0), file=THREE)
    child = fetchsafe.spawn("update")
    arrived = f"{repo.blob(ONE).sha256}.*.idle.part"
    wait_until(lambda: list((repo_folder(cache, repo) / ".fetchsafe/partial").glob(arrived)))
    assert fetchsafe("clean", "--json").json["findings"] == []  # what has arrived is no leftover
    child.kill()
    child.wait()
    hub.heal()

    assert hf("cache", "prune", "--yes").code == 0
    assert witness.cached_snapshot(cache, "org/model") == str(old)
    assert_holds(old, OLD)
    hub.log.clear()
    assert fetchsafe("update").code == 0
    assert hub.log.bytes_served() == len(NEW[THREE])

    assert hf("cache", "prune", "--yes").code == 0
    assert not old.exists()
    assert_holds(witness.cached_snapshot(cache, "org/model"), OLD | {ONE: NEW[ONE], THREE: NEW[THREE]})


@pytest.mark.parametrize("renames", [0, 1, 3])
def test_an_update_that_ended_among_its_renames_is_finished_by_the_next(hub, folder, monkeypatch, renames):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(replacing(OLD, RESHARDED))
    put, left = FolderDestination.put, iter(range(renames))

    def failing_put(*arguments):
        if next(left, None) is None:
            raise OSError(5, "the power has gone")
        return put(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FolderDestination, "put", failing_put)
        assert states(fetchsafe.update(folder)) == ["failed"]
    assert states(fetchsafe.update(folder)) == ["updated"]
    assert_holds(folder, RESHARDED)


@pytest.mark.parametrize("new", [NEW, RESHARDED], ids=["same names", "sharded anew"])
def test_an_update_that_ended_before_its_record_is_finished_by_the_next(hub, folder, monkeypatch, new):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(replacing(OLD, new))
    with monkeypatch.context() as patch:
        patch.setattr(FolderDestination, "save_file_list", Mock(side_effect=OSError(5, "the power has gone")))
        assert states(fetchsafe.update(folder)) == ["failed"]
    report = fetchsafe.update(folder)
    assert (states(report), report.bytes_fetched) == (["updated"], 0)
    assert fetchsafe.verify(folder, offline=True).status == "verified"
    assert states(fetchsafe.update(folder)) == ["current"]


@in_both_places
@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize(("state", "harm"), [("incomplete", os.unlink), ("changed", lambda path: os.truncate(path, 9))])
def test_a_model_that_is_seen_to_be_broken_is_not_called_current(copy, state, harm, has_moved):
    repo = copy.get(OLD | {"README.md": "old"})
    if has_moved:
        repo.commit({"NOTES.txt": "new"})
    harm(copy.loaded / "README.md")
    assert states(copy.update()) == ["current"]
    harm(copy.loaded / TWO)
    for report in (copy.update(), fetchsafe.list_models(copy.folder, outdated=True)):
        assert (report.exit_code, states(report)) == (3, [state])
        assert report.models[0].command.startswith("fetchsafe repair ")


@pytest.mark.parametrize("new", [NEW, RESHARDED], ids=["same names", "sharded anew"])
def test_get_too_keeps_a_folders_model_whole_until_all_has_arrived(hub, folder, new):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(replacing(OLD, new))
    last = max(name for name in new if name.endswith(".safetensors"))
    hub.inject(faults.status(403), file=last)
    with pytest.raises(fetchsafe.FetchsafeError, match=f"could not fetch {last}: "):
        fetchsafe.get("org/model", local_dir=folder)
    assert_holds(folder, OLD)
    hub.heal()
    assert fetchsafe.get("org/model", local_dir=folder).bytes_fetched == len(new[last])
    assert_holds(folder, new)
    assert fetchsafe.verify(folder, offline=True).status == "verified"


@pytest.mark.parametrize("new", [NEW, RESHARDED], ids=["same names", "sharded anew"])
def test_an_interrupted_get_is_called_unfinished_and_a_repair_keeps_the_model_whole_too(hub, folder, cli, new):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(replacing(OLD, new))
    last = max(name for name in new if name.endswith(".safetensors"))
    hub.inject(faults.status(403), file=last)
    with pytest.raises(fetchsafe.FetchsafeError):
        fetchsafe.get("org/model", local_dir=folder)
    checked = cli("verify", folder)
    assert checked.code == 1 and "A download is unfinished" in checked.stdout and "damaged" not in checked.stdout
    assert fetchsafe.verify(folder).bytes_to_fetch == len(new[last])
    for offline in (True, False):
        report = fetchsafe.repair(folder, offline=offline)
        assert report.exit_code and not any(finding.left_in_place for finding in report.findings)
        assert_holds(folder, OLD)
    hub.heal()
    assert fetchsafe.repair(folder).bytes_fetched == len(new[last])
    assert all((folder / name).read_bytes() == data for name, data in new.items())


def test_copies_of_one_repo_are_updated_with_one_download(hub, cache, tmp_path):
    repo, folders = hub.add_repo("org/model", OLD), [tmp_path / "a", tmp_path / "b"]
    for place in (*folders, None):
        fetchsafe.get("org/model", local_dir=place)
    repo.commit({TWO: NEW[TWO]})
    report = fetchsafe.update([*folders, cache])
    assert (states(report), report.bytes_fetched) == (["updated"] * 3, len(NEW[TWO]))
    for place in (*folders, snapshot_folder(cache, repo)):
        assert_holds(place, OLD | {TWO: NEW[TWO]})


def test_get_finishes_though_another_has_taken_over_its_staged_files(hub, folder, monkeypatch):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(NEW)
    place_staged = Publisher.place_staged

    def after_another_get(publisher, needs):
        monkeypatch.setattr(Publisher, "place_staged", place_staged)
        assert fetchsafe.get("org/model", local_dir=folder).bytes_fetched == 0
        place_staged(publisher, needs)

    monkeypatch.setattr(Publisher, "place_staged", after_another_get)
    assert fetchsafe.get("org/model", local_dir=folder).status == "verified"
    assert_holds(folder, NEW)


def test_a_folder_that_get_left_mixed_on_a_tight_disk_is_not_called_current(hub, folder, monkeypatch):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(NEW)
    monkeypatch.setattr(FolderDestination, "free_space", lambda _: 20 * KIB)
    hub.inject(faults.status(403), file=THREE)
    with pytest.raises(fetchsafe.FetchsafeError):
        fetchsafe.get("org/model", local_dir=folder)
    hub.heal()
    assert not any(finding.unfinished for finding in fetchsafe.verify(folder).findings)
    assert fetchsafe.update(folder).models[0].changed == (THREE,)
    assert_holds(folder, NEW)


# Someone's work


def write_through(path, data):
    path.write_bytes(data)


def write_instead(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)


@in_both_places
@pytest.mark.parametrize("write", [write_through, write_instead])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        (ONE, sharded_model(shard_size=8 * KIB, seed=9)[ONE]),
        (TWO, sharded_model(shard_size=8 * KIB, seed=9)[TWO]),
        ("config.json", b'{"mine": true}'),
        ("model.safetensors", safetensors_bytes()),
        ("tokenizer.json", b'{"mine": true}'),
    ],
    ids=["tuned and changed", "tuned and unchanged", "edited", "shadowing", "in a new file's place"],
)
def test_a_model_that_holds_work_is_left_as_it_is(copy, hub, write, name, data):
    copy.get(OLD).commit({ONE: NEW[ONE], "tokenizer.json": "{}"})
    write(copy.loaded / name, data)
    report = copy.update()
    assert (report.exit_code, states(report), report.findings[0].kind) == (3, ["left"], "may-be-work")
    assert name in report.models[0].detail
    assert_holds(copy.loaded, OLD | {name: data})
    assert hub.log.bytes_served() == 0


@in_both_places
@pytest.mark.parametrize("name", [ONE, "config.json"])
def test_work_that_is_begun_during_the_download_is_left_too(copy, hub, name):
    copy.get(OLD).commit({ONE: NEW[ONE]})
    hub.inject(faults.call(lambda *_: write_through(copy.loaded / name, b"mine")), route="content")
    assert states(copy.update()) == ["failed"]
    assert_holds(copy.loaded, OLD | {name: b"mine"})


def test_files_of_ones_own_beside_a_model_neither_stop_nor_suffer(hub, folder):
    repo = hub.add_repo("org/model", OLD | {"README.md": "theirs"})
    fetchsafe.get("org/model", exclude="*.md", local_dir=folder)
    write_files(folder, mine := {"README.md": "mine", "train.py": "pass", "lora.safetensors": safetensors_bytes()})
    repo.commit(NEW | {"README.md": "still theirs"})
    assert fetchsafe.update(folder).models[0].state == "updated"
    assert_holds(folder, NEW | mine)


def test_a_config_beside_ones_own_weights_is_left(hub, folder):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", "config.json", local_dir=folder)
    write_files(folder, mine := {"model.safetensors": safetensors_bytes()})
    repo.commit(NEW)
    assert fetchsafe.update(folder).models[0].state == "left"
    assert_holds(folder, {"config.json": OLD["config.json"]} | mine)


# Pins, and repos that cannot be followed


@pytest.mark.parametrize("where", [{}, {"local_dir": "model"}, {"output": "model/mine.gguf"}], ids=str)
@pytest.mark.parametrize("pin", ["commit", "tag", "lock"])
def test_a_pinned_model_is_left_and_the_reason_given(cli, hub, cache, where, pin):
    repo = hub.add_repo("org/model", {Q4: gguf()})
    repo.tag("v1")
    fetchsafe.lock("org/model")
    how = {"commit": {"revision": repo.head}, "tag": {"revision": "v1"}, "lock": {"lock": "fetchsafe.lock"}}[pin]
    fetchsafe.get("org/model", **where, **({} if pin == "lock" else how))
    fetchsafe.get("org/model", **where, **how)
    repo.tag("v1", repo.commit({Q4: gguf(seed=1)}))
    hub.log.clear()
    ran = cli("update", *["model"] * bool(where))
    reason = "commit" if (pin, "output" in where) == ("lock", True) else pin
    assert (ran.code, hub.log.bytes_served()) == (0, 0)
    assert ran.stdout.startswith("pinned") and reason in ran.stdout


@in_both_places
def test_another_branch_is_followed(copy, hub, cache):
    repo = hub.add_repo("org/model", {"README.md": "see the branches"})
    repo.branches.add("4bit")
    repo.commit(OLD, branch="4bit")
    fetchsafe.get("org/model", revision="4bit", local_dir=copy.folder)
    assert (states(copy.update()), len(hub.log.requests())) == (["current"], 1)
    repo.commit(NEW, branch="4bit")
    assert states(copy.update()) == ["updated"]
    loaded = copy.folder or witness.cached_snapshot(cache, "org/model", revision="4bit")
    assert_holds(loaded, NEW | {"README.md": "see the branches"})


def test_a_repo_that_is_gone_gated_or_renamed_is_named_and_stops_no_other(cli, hub):
    repos = {name: hub.add_repo(f"org/{name}", OLD) for name in ("gated", "gone", "plain", "renamed")}
    for repo in repos.values():
        fetchsafe.get(repo.id)
        repo.commit(NEW)
    repos["gated"].gated = True
    hub.delete_repo(repos["gone"])
    hub.rename_repo(repos["renamed"], "org/successor")
    ran = cli("update", "--json")
    assert ran.code == 3
    assert [model["state"] for model in ran.json["models"]] == ["gated", "gone", "updated", "updated"]
    assert [finding["kind"] for finding in ran.json["findings"]] == ["gated", "no-repo", "renamed"]
    assert "org/successor" in cli("list", "--outdated").stdout


def test_a_hub_that_does_not_answer_is_not_taken_for_nothing_to_update(cli, hub):
    hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model")
    hub.inject(faults.status(503, retry_after=3600))
    ran = cli("update", "--retry-for", "0")
    assert ran.code == 3
    assert "No update was found: 1 not checked." in ran.stdout


def test_a_model_whose_repo_could_only_be_guessed_is_left(hub, home, tmp_path):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model")
    folder = write_files(tmp_path / "org/model", OLD)
    repo.commit(NEW)
    hub.log.clear()
    report = fetchsafe.update(folder)
    assert (report.exit_code, report.findings[0].kind, hub.log.requests()) == (3, "no-source", [])
    assert_holds(folder, OLD)


@pytest.mark.parametrize(
    ("asked", "state"),
    [(Asked(".."), "unknown"), (Asked(5), "gone"), (Asked("main", False, (Selection(include=(1,)),)), "updated")],
)
def test_a_strangers_record_neither_bends_a_url_nor_crashes_the_command(hub, folder, asked, state):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    notes = str(folder / ".fetchsafe")
    write_record(notes, replace(read_record(notes, repo.head), asked=asked))
    repo.commit(NEW)
    hub.log.clear()
    assert states(fetchsafe.update(folder)) == [state]
    assert bool(hub.log.requests()) == (state != "unknown")


def test_one_file_of_a_download_is_not_updated_alone(hub, folder):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(NEW)
    assert states(fetchsafe.update(folder / ONE)) == ["left"]
    assert_holds(folder, OLD)


# Other tools' downloads


@in_both_places
def test_hfs_download_keeps_the_files_that_are_here_with_their_sets(copy, hub):
    copy.repo = repo = hub.add_repo("org/model", OLD | {"README.md": "a", "pytorch_model.bin": b"b"})
    witness.download(hub, repo, copy.folder, allow_patterns=["*.json", "*.safetensors"])
    template = {"chat_template.jinja": "{{ messages }}"}
    repo.commit(replacing(OLD, RESHARDED) | template | {"README.md": "c", "pytorch_model.bin": b"d"})
    assert states(copy.update()) == ["updated"]
    copy.assert_is(RESHARDED | template)


def test_a_cache_without_links_is_updated(hub, cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    repo = hub.add_repo("org/model", OLD)
    write_files(snapshot_folder(cache, repo), OLD)
    write_files(repo_folder(cache, repo), {"refs/main": repo.head})
    repo.commit({ONE: NEW[ONE]})
    assert fetchsafe.update().bytes_fetched == len(NEW[ONE])
    assert_holds(witness.cached_snapshot(cache, "org/model"), OLD | {ONE: NEW[ONE]})


def test_a_single_file_keeps_its_name(hub, tmp_path):
    repo = hub.add_repo("org/model", {f"a/{Q4}": gguf(), Q8: gguf(seed=2)})
    fetchsafe.get("org/model", f"a/{Q4}", output=tmp_path / "mine.gguf")
    for seed in (3, 4):
        repo.commit({f"a/{Q4}": gguf(seed=seed)})
        assert states(fetchsafe.update(tmp_path / "mine.gguf")) == ["updated"]
        assert_holds(tmp_path, {"mine.gguf": gguf(seed=seed)})
    assert fetchsafe.verify(tmp_path / "mine.gguf", offline=True).ok


def test_lm_studios_model_is_found_in_the_history_and_may_be_deleted_afterwards(hub, home):
    repo = hub.add_repo("org/m-GGUF", {Q4: gguf(), Q8: gguf(seed=1), "m-F16.gguf": gguf(seed=2)})
    folder = write_files(home / ".lmstudio/models/org/m-GGUF", {Q4: gguf(), Q8: gguf(seed=1)})
    assert states(fetchsafe.update(all=True)) == ["current"]
    hub.log.clear()
    assert (states(fetchsafe.update(all=True)), len(hub.log.requests())) == (["current"], 1)
    shutil.rmtree(folder / ".fetchsafe")
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    repo.commit({Q4: gguf(seed=3)})
    assert states(fetchsafe.update(all=True)) == ["updated"]
    assert_holds(folder, {Q4: gguf(seed=3), Q8: gguf(seed=1)})
    (folder / Q8).unlink()
    assert fetchsafe.audit(all=True).status == "verified"


def test_a_fine_tune_in_lm_studios_folder_is_left(hub, home):
    hub.add_repo("org/m-GGUF", {Q4: gguf()}).commit({Q4: gguf(seed=1)})
    folder = write_files(home / ".lmstudio/models/org/m-GGUF", {Q4: gguf(seed=9)})
    assert states(fetchsafe.update(all=True)) == ["left"]
    assert_holds(folder, {Q4: gguf(seed=9)}, ignore=())


def test_llama_cpps_models_and_manifests_are_updated(hub, home, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(home / ".cache/llama.cpp"))
    root, projector = home / ".cache/llama.cpp", {"mmproj-F16.gguf": gguf(seed=5)}
    repo = hub.add_repo("org/m", {f"q4/{Q4}": gguf(), Q8: gguf(seed=1)} | projector)
    llama_cpp.install(root, "org/m", "Q8_0", {Q8: gguf(seed=1)} | projector)
    manifest = llama_cpp.install(root, "org/m", "Q4_K_M", {f"q4/{Q4}": gguf()} | projector)
    repo.commit({f"q4/{Q4}": gguf(seed=2), Q8: gguf(seed=3), "mmproj-F16.gguf": gguf(seed=6)})
    assert states(fetchsafe.update(all=True)) == ["updated", "updated"]
    assert (root / f"org_m_q4_{Q4}").read_bytes() == gguf(seed=2)
    assert json.loads(manifest.read_bytes())["ggufFile"]["lfs"]["sha256"] == repo.blob(f"q4/{Q4}").sha256
    assert (root / f"org_m_{Q8}.etag").read_text(encoding="ascii") == f'"{repo.blob(Q8).xet_hash}"'
    assert fetchsafe.audit(all=True, offline=True).status == "verified"
    assert states(fetchsafe.update(all=True)) == ["current", "current"]


def test_llama_cpps_split_model_is_followed_into_more_shards(hub, home, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(home / ".cache/llama.cpp"))

    def split(count, seed):
        return {f"Q4_K_M/m-Q4_K_M-{n:05}-of-{count:05}.gguf": gguf(KIB, seed + n) for n in range(1, count + 1)}

    root, old, new = home / ".cache/llama.cpp", split(2, 0), split(3, 5)
    hub.add_repo("org/m", old).commit(replacing(old, new))
    llama_cpp.install(root, "org/m", "Q4_K_M", old)
    assert states(fetchsafe.update(all=True)) == ["updated"]
    assert {path.name: path.read_bytes() for path in root.glob("*.gguf")} == {
        f"org/m/{name}".replace("/", "_"): data for name, data in new.items()
    }
    assert fetchsafe.audit(all=True).status == "verified"


def test_a_git_clone_is_left_to_git(cli, hub, folder):
    repo = hub.add_repo("org/model", OLD)
    write_files(folder, OLD | {".git/config": f"url = {hub.url}/org/model", ".git/HEAD": "ref: refs/heads/main"})
    write_files(folder, {".git/refs/heads/main": repo.head})
    repo.commit(NEW)
    ran = cli("update", folder)
    assert (ran.code, ran.stdout.count(" pull\n")) == (0, 1)
    assert_holds(folder, OLD, ignore=(".git/",))


@pytest.mark.parametrize("by", ["fetchsafe", "its client"])
def test_modelscopes_cache_is_updated(scope, by):
    repo = scope.add_repo("org/model", OLD)
    folder = fetchsafe.get("modelscope://org/model").path if by == "fetchsafe" else install_old(repo, cache_root())
    repo.commit(NEW)
    assert states(fetchsafe.update(all=True)) == ["updated"]
    assert_holds(folder, NEW, ignore=(".",))
    assert fetchsafe.audit(all=True, offline=True).status == "verified"


def test_for_ollama_the_pull_is_printed(cli, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    ollama.install(tmp_path, "registry.ollama.ai/library/tiny/1b", ollama.layers_of(gguf()))
    ran = cli("update", "--all")
    assert (ran.code, hub.log.requests()) == (0, [])
    assert "ollama pull tiny:1b\n" in ran.stdout


def test_aupdate_awaits_its_question(hub):
    repo = hub.add_repo("org/model", OLD)
    fetchsafe.get("org/model")
    repo.commit(NEW)

    async def agree(plan):
        return plan.bytes_to_fetch > 0

    report = anyio.run(lambda: fetchsafe.aupdate(confirm=agree))
    assert report.status == "updated"
    assert report.bytes_in_old_revisions > 0 and report.hint.endswith("fetchsafe clean --old-revisions")


def test_lock_check_fails_if_a_pin_would_move_and_neither_it_nor_a_dry_run_writes(cli, hub, tmp_path):
    repo = hub.add_repo("org/model", OLD)
    cli("lock", "org/model")
    locked = (tmp_path / "fetchsafe.lock").read_bytes()
    assert cli("lock", "--check").code == 0
    repo.commit({ONE: NEW[ONE]})
    checked, planned = cli("lock", "--check", "--json"), cli("lock", "--update", "--dry-run")
    assert (checked.code, checked.json["status"], checked.json["repos"][0]["changed"]) == (1, "outdated", [ONE])
    assert planned.code == 0 and f"changed {ONE}" in planned.stdout
    assert (tmp_path / "fetchsafe.lock").read_bytes() == locked
