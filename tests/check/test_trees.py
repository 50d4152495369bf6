"""Trees of models with no notes: each is checked by itself, against a guess that its weights must confirm."""

import os
import shutil
import struct

import pytest

import fetchsafe
from fetchsafe.check import guesses
from fetchsafe.sources.hub import HubRegistry
from mock_hub import faults
from tests.support.builders import KIB, layered, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, write_files
from tests.support.origins import by_hf, faults_in, flip, notes_in, overwrite, state_of, timeless

NAME = "model.safetensors"


@pytest.fixture(autouse=True)
def guessing_allowed(tmp_path_factory, monkeypatch):
    config = write_files(tmp_path_factory.mktemp("config"), {"config.toml": "guess = true"}) / "config.toml"
    monkeypatch.setenv("FETCHSAFE_CONFIG", str(config))


def model(seed):
    return {"config.json": b'{"layers": 1}', NAME: safetensors_bytes(64 * KIB, seed=seed)}


def gguf(seed, source=None):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    keys = string("general.source.url") + struct.pack("<I", 8) + string(source) if source else b""
    header = (
        b"GGUF" + struct.pack("<IQQ", 3, 1, bool(source)) + keys + string("w") + struct.pack("<IQIQ", 1, 8 * KIB, 0, 0)
    )
    return header + bytes(-len(header) % 32) + random_bytes(32 * KIB, seed)


def rows(report, top):
    return [(os.path.relpath(t.path, top).replace(os.sep, "/"), t.repo, t.status) for t in report.targets]


def api_calls(hub):
    return [request for request in hub.log.requests() if request.route not in ("resolve", "content")]


def test_each_model_has_its_row_and_one_unknown_hides_nothing(hub, folder, cli):
    for seed, name in enumerate(["org/good", "org/cut", "org_flat", "org--dashed", "me/mine"]):
        write_files(folder / name, model(seed))
        if name != "me/mine":
            hub.add_repo(name.replace("_", "/").replace("--", "/"), model(seed))
    write_files(folder, {"README.md": b"My models"})
    os.truncate(folder / "org/cut" / NAME, 40 * KIB)
    expected = [
        ("me/mine", None, "unchecked"),
        ("org--dashed", "org/dashed", "verified"),
        ("org/cut", "org/cut", "damaged"),
        ("org/good", "org/good", "verified"),
        ("org_flat", "org/flat", "verified"),
    ]
    report = fetchsafe.verify(folder)
    assert (report.exit_code, rows(report, folder)) == (1, expected)
    assert timeless(cli("audit", folder, "--json").json) == timeless(report.to_json())
    assert fetchsafe.repair(folder).exit_code == 3
    assert_holds(folder / "org/cut", model(1))
    hub.log.clear()
    expected[2] = ("org/cut", "org/cut", "verified")
    assert (rows(fetchsafe.verify(folder, offline=True), folder), hub.log.requests()) == (expected, [])


def test_a_healthy_model_costs_one_call_and_offline_none(hub, folder):
    for seed in range(3):
        write_files(folder / hub.add_repo(f"org/m{seed}", model(seed)).id, model(seed))
    assert fetchsafe.verify(folder, offline=True).exit_code == 3 and hub.log.requests() == []
    assert fetchsafe.verify(folder).status == "verified"
    assert len(hub.log.requests()) == 3


def test_a_list_that_was_cut_short_hides_no_file_that_is_here(make_hub, folder):
    hub, files = make_hub(page_size=2), model(1) | {"tokenizer.json": b'{"a": 1}'}
    hub.add_repo("org/model", files)
    write_files(folder / "org/model", files | {"tokenizer.json": b'{"a": 2}'})
    assert faults_in(fetchsafe.verify(folder, endpoint=hub.url)) == {"tokenizer.json": "unproven"}


def test_a_guess_is_asked_about_plainly_where_a_gateway_refuses_the_query(hub, folder):
    write_files(folder / hub.add_repo("org/model", model(1)).id, model(1))
    hub.inject(faults.status(400), route="revision", times=1)
    assert fetchsafe.verify(folder).ok


def test_a_repair_takes_a_guessed_repos_list_from_the_tree(hub, folder):
    write_files(folder / hub.add_repo("org/model", model(1)).id, model(1))
    assert fetchsafe.repair(folder).ok
    assert [request.route for request in api_calls(hub)] == ["revision", "tree"]


def test_guesses_are_asked_side_by_side(hub, folder, monkeypatch):
    for seed in range(10):
        write_files(folder / hub.add_repo(f"org/m{seed}", model(seed)).id, model(seed))
    pin, asking, seen = HubRegistry.pin, [], []

    async def counting(*arguments, **options):
        asking.append(None)
        seen.append(len(asking))
        try:
            return await pin(*arguments, **options)
        finally:
            asking.pop()

    monkeypatch.setattr(HubRegistry, "pin", counting)
    assert (fetchsafe.verify(folder).ok, len(seen), max(seen)) == (True, 10, 8)


def test_the_guesses_are_bounded(hub, folder, monkeypatch):
    monkeypatch.setattr(guesses, "MOST_MISSES", 5)
    for seed in range(9):
        write_files(folder / f"me/m{seed}", model(seed))
    assert (fetchsafe.verify(folder).exit_code, len(api_calls(hub))) == (3, 5)


def test_a_flat_tree_costs_one_miss_in_all(hub, folder, monkeypatch):
    monkeypatch.setattr(guesses, "MOST_MISSES", 3)
    for seed in range(5):
        write_files(folder / f"org_m{seed}", model(seed))
        hub.add_repo(f"org/m{seed}", model(seed))
    assert (fetchsafe.verify(folder).status, len(api_calls(hub))) == ("verified", 5 + 1)


def test_a_repo_that_was_found_before_the_bound_was_reached_still_counts(hub, folder, monkeypatch):
    monkeypatch.setattr(guesses, "MOST_MISSES", 2)
    for seed, name in enumerate([hub.add_repo("a/model", model(0)).id, "me/x", "me/y"]):
        write_files(folder / name, model(seed))
    assert rows(fetchsafe.verify(folder), folder)[0] == ("a/model", "a/model", "verified")


def test_the_path_names_the_repo_that_hfs_notes_lack(hub, folder, cache):
    repo = hub.add_repo("org/model", model(1))
    here = by_hf(folder / "org/model", hub, repo)
    shutil.rmtree(cache, ignore_errors=True)
    repo.commit(model(2))
    hub.log.clear()
    assert fetchsafe.verify(folder).ok and hub.log.requests() == []
    os.truncate(here / NAME, 40 * KIB)
    assert fetchsafe.repair(folder).ok
    assert_holds(here, model(1))


def test_the_path_does_not_make_repair_replace_a_fine_tune_that_was_saved_over_hfs_download(hub, folder, cache):
    here = by_hf(folder / "org/model", hub, hub.add_repo("org/model", model(1)))
    shutil.rmtree(cache, ignore_errors=True)
    assert not fetchsafe.repair(write_files(here, model(2))).ok
    assert_holds(here, model(2))


def test_a_repair_on_a_guess_does_not_lose_the_origin_or_turn_an_edit_into_damage(hub, folder):
    hub.add_repo("org/model", sharded_model())
    here = write_files(folder / "org/model", edited := sharded_model() | {"config.json": b"{}"})
    os.truncate(here / shard_name(2), 40 * KIB)
    for _ in range(2):
        report = fetchsafe.repair(folder)
        assert (report.targets[0].repo, faults_in(report)) == ("org/model", {"config.json": "unproven"})
    assert_holds(here, edited)


@pytest.mark.parametrize("now", [{"a.gguf": gguf(3)}, {"a.gguf": gguf(1), "b.gguf": gguf(4)}])
def test_what_the_app_has_fetched_since_our_record_is_proven_and_not_rolled_back(hub, folder, now):
    repo = hub.add_repo("org/m-GGUF", {"a.gguf": gguf(1)})
    here = write_files(folder / repo.id, {"a.gguf": gguf(1)})
    assert fetchsafe.repair(here).ok
    repo.commit({"a.gguf": gguf(3), "b.gguf": gguf(4)})
    report = fetchsafe.repair(write_files(here, now))
    assert (report.status, report.repaired, report.targets[0].files) == ("verified", [], len(now))
    assert_holds(here, now)
    write_files(here, {"b.gguf": gguf(4)[:9000]})
    assert faults_in(fetchsafe.verify(here)) == {"b.gguf": "truncated"}


@pytest.mark.parametrize("change", [model(2), {"config.json": b"{}"}])
def test_work_that_was_done_after_a_guess_was_recorded_is_left_alone(hub, folder, change):
    hub.add_repo("org/model", model(1))
    here = write_files(folder / "org/model", model(1))
    assert fetchsafe.repair(here).ok
    assert [f.path for f in fetchsafe.repair(write_files(here, change)).findings if f.left_in_place] == [*change][-1:]
    assert_holds(here, model(1) | change)


@pytest.mark.parametrize("offline", [False, True])
def test_a_fine_tune_of_weights_that_were_once_mended_and_are_cached_is_left_alone(hub, folder, offline):
    fetchsafe.get(hub.add_repo("org/model", model(1)).id)
    here = write_files(folder / "org/model", model(1))
    os.truncate(here / NAME, 40 * KIB)
    assert fetchsafe.repair(here).ok
    flip(here / NAME)
    assert fetchsafe.repair(here, offline=offline).ok
    assert fetchsafe.repair(write_files(here, model(2)), offline=offline).findings[0].left_in_place
    assert_holds(here, model(2))


def test_a_flipped_bit_after_a_guess_was_recorded_is_mended(hub, folder):
    hub.add_repo("org/model", model(1))
    here = write_files(folder / "org/model", model(1))
    assert fetchsafe.repair(here).ok
    flip(here / NAME)
    assert fetchsafe.repair(here, guess=False).ok
    assert_holds(here, model(1))


def test_an_update_that_was_cut_short_is_not_rolled_back(hub, folder):
    repo = hub.add_repo("org/m-GGUF", {"a.gguf": gguf(1)})
    here = write_files(folder / repo.id, {"a.gguf": gguf(1)})
    assert fetchsafe.repair(here).ok
    repo.commit({"a.gguf": gguf(3)})
    assert fetchsafe.repair(write_files(here, {"a.gguf": gguf(3)[:9000]})).findings[0].left_in_place
    assert fetchsafe.repair(here, revision="main").ok
    assert_holds(here, {"a.gguf": gguf(3)})


def test_a_repair_on_a_guess_that_fails_halfway_is_still_seen_to_be_unfinished(hub, folder):
    hub.add_repo("org/model", model(1))
    here = write_files(folder / "org/model", model(1))
    os.truncate(here / NAME, 40 * KIB)
    assert fetchsafe.verify(here).exit_code == 1
    hub.inject(faults.status(503, retry_after=86400), route="content")
    assert not fetchsafe.repair(here).ok
    hub.heal()
    assert faults_in(fetchsafe.verify(here, offline=True))[NAME] == "truncated"
    assert fetchsafe.repair(here).ok
    assert_holds(here, model(1))


@pytest.mark.parametrize("names", [["b.gguf"], ["b-00001-of-00002.gguf", "b-00002-of-00002.gguf"]])
def test_a_cut_new_quant_is_finished_and_the_older_one_beside_it_stays(hub, folder, names):
    repo = hub.add_repo("org/m-GGUF", old := {"a.gguf": gguf(1)})
    here = write_files(folder / repo.id, old)
    assert fetchsafe.repair(here).ok
    new = {name: gguf(4 + number) for number, name in enumerate(names)}
    repo.commit({"a.gguf": gguf(3)} | new)
    anothers = {names[0]: gguf(9)[:9000]}
    assert not fetchsafe.repair(write_files(here, anothers)).ok
    assert_holds(here, old | anothers)
    report = fetchsafe.verify(write_files(here, {names[0]: new[names[0]][:9000]}))
    assert faults_in(report) == dict(zip(names, ["truncated", "missing"], strict=False))
    assert report.bytes_to_fetch == sum(map(len, new.values())) - 9000
    assert fetchsafe.repair(here).ok and fetchsafe.verify(here, offline=True).ok
    assert_holds(here, old | new)


def test_a_tree_of_home_folders_includes_their_caches(hub, folder):
    write_files(folder / hub.add_repo("org/model", model(1)).id, model(1))
    cached = fetchsafe.get(hub.add_repo("org/cached", model(2)).id, cache_dir=folder / "ann/.cache/huggingface/hub")
    flip(cached.path / NAME)
    found = [row[1:] for row in rows(fetchsafe.verify(folder), folder)]
    assert found == [("org/cached", "damaged"), ("org/model", "verified")]


def prune(path):
    overwrite(path, 8 * KIB + 72, bytes(16 * KIB))


TUNES = {
    "all weights": (model(1), lambda at: write_files(at, model(2))),
    "a few weights": (model(1), lambda at: flip(at / NAME)),
    "pruned": (model(1), lambda at: prune(at / NAME)),
    "one shard": (sharded_model(), lambda at: write_files(at, {shard_name(3): sharded_model(seed=4)[shard_name(3)]})),
    "the config": (model(1), lambda at: write_files(at, {"config.json": b'{"layers": 2}'})),
}


@pytest.mark.parametrize("change", TUNES)
def test_a_fine_tune_under_its_base_models_name_is_unproven_and_left_alone(hub, folder, change):
    files, tune = TUNES[change]
    hub.add_repo("org/model", files)
    tune(write_files(folder / "org/model", files))
    before = {path: state for path, state in state_of(folder).items() if path.is_file()}
    for report in fetchsafe.verify(folder), fetchsafe.repair(folder), fetchsafe.repair(folder):
        assert (report.exit_code, set(faults_in(report).values())) == (3, {"unproven"})
    assert before.items() <= state_of(folder).items()


LAYERED = {"config.json": b"{}", shard_name(1): layered()} | {
    shard_name(number): safetensors_bytes(seed=number) for number in (2, 3)
}


@pytest.mark.parametrize("name", ["org/model", "mine"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_merged_lora_that_shares_shards_with_its_base_model_is_left_alone(hub, folder, name, is_cut):
    fetchsafe.get(hub.add_repo("org/model", LAYERED).id)
    here = write_files(folder / name, LAYERED | {shard_name(1): layered(tuned=True)[: -9 if is_cut else None]})
    before = read_files(here)
    assert (fetchsafe.repair(folder).exit_code, read_files(here)) == (1 if is_cut else 3, before)
    assert not (here / ".fetchsafe/records").exists()


def test_a_gguf_whose_header_was_edited_in_place_is_left_alone(hub, folder):
    files = {"a.gguf": gguf(1), "b.gguf": gguf(2, "some/model")}
    hub.add_repo("org/m-GGUF", files)
    here = write_files(folder / "org/m-GGUF", files | {"b.gguf": gguf(2, "same/model")})
    assert faults_in(fetchsafe.repair(folder)) == {"b.gguf": "unproven"}
    assert (here / "b.gguf").read_bytes() == gguf(2, "same/model")


def test_a_cut_fine_tune_is_damaged_and_is_not_replaced_by_its_base_model(hub, folder):
    hub.add_repo("org/model", model(1))
    os.truncate(write_files(folder / "org/model", model(2)) / NAME, 40 * KIB)
    before = read_files(folder / "org/model")
    assert (faults_in(fetchsafe.repair(folder))[NAME], read_files(folder / "org/model")) == ("truncated", before)


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: overwrite(path, 8 * KIB, bytes(8 * KIB))])
def test_matching_shards_confirm_the_guess(hub, folder, spoil):
    hub.add_repo("org/model", sharded_model())
    spoil(write_files(folder / "org/model", sharded_model()) / shard_name(2))
    assert list(faults_in(fetchsafe.verify(folder))) == [shard_name(2)]
    assert fetchsafe.repair(folder).ok
    assert_holds(folder / "org/model", sharded_model())


def test_one_repair_goes_on_to_the_damage_that_it_brings_to_light(hub, folder):
    hub.add_repo("org/model", sharded_model())
    for name in ("org/model", "backup"):
        os.truncate(write_files(folder / name, sharded_model()) / shard_name(2), 9000)
    assert fetchsafe.repair(folder).ok
    assert_holds(folder / "backup", sharded_model())


def test_a_model_with_none_of_its_weights_is_not_verified_unless_they_were_left_out(hub, folder):
    hub.add_repo("org/model", model(1))
    bare = write_files(folder / "bare", {"config.json": model(1)["config.json"]})
    chosen = fetchsafe.get("org/model", exclude=NAME, local_dir=folder / "chosen").path
    assert [finding.kind for finding in fetchsafe.verify(bare, repo="org/model").findings] == ["no-weights"]
    assert fetchsafe.verify(chosen).findings == []
    hub.add_repo("org/data", model(1), type="dataset")
    assert fetchsafe.verify(bare, repo="datasets/org/data").findings == []


def test_a_gguf_names_its_source_and_its_quants_stay_together(hub, folder):
    files = {"m.gguf": gguf(1, "https://huggingface.co/org/m-GGUF"), "Q8_0/m-Q8_0.gguf": gguf(2)}
    hub.add_repo("org/m-GGUF", files)
    write_files(folder / "downloads", files)
    assert rows(fetchsafe.verify(folder), folder) == [("downloads", "org/m-GGUF", "verified")]


def test_a_quant_that_is_deleted_after_a_guess_was_recorded_is_not_missed(hub, folder):
    files = {"a.gguf": gguf(1), "b.gguf": gguf(2)}
    write_files(folder / hub.add_repo("org/m-GGUF", files).id, files)
    assert fetchsafe.repair(folder).ok
    (folder / "org/m-GGUF/b.gguf").unlink()
    assert fetchsafe.verify(folder, offline=True).status == "verified"


@pytest.mark.parametrize("known_from", ["cache", "folder"])
def test_digests_that_are_known_here_tell_the_origin_offline(hub, folder, known_from):
    fetchsafe.get(
        hub.add_repo("org/model", model(1)).id, **{"local_dir": folder / "z"} if known_from == "folder" else {}
    )
    write_files(folder / "copy", {"renamed.safetensors": model(1)[NAME]})
    assert rows(fetchsafe.verify(folder, offline=True), folder)[0] == ("copy", "org/model", "verified")


@pytest.mark.parametrize("stated", [None, "org/model"])
def test_a_sound_copy_of_an_older_revision_is_outdated(hub, folder, stated):
    repo = hub.add_repo("org/model", model(1))
    old = repo.head
    repo.commit(model(2))
    repo.commit({"config.json": b"{}"})
    here = write_files(folder / "org/model", model(1))
    report = fetchsafe.repair(here, repo=stated)
    assert (report.status, notes_in(report), report.targets[0].commits) == ("verified", {"outdated"}, (old,))
    assert_holds(here, model(1))


def test_repair_records_a_stated_origin_although_nothing_needed_mending(hub, folder):
    hub.add_repo("org/model", model(1))
    write_files(folder, model(1))
    assert fetchsafe.repair(folder, repo="org/model", dry_run=True).ok
    assert fetchsafe.verify(folder, offline=True).exit_code == 3
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert fetchsafe.verify(folder, offline=True).targets[0].repo == "org/model"
