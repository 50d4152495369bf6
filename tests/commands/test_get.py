"""What `get` fetches, where it puts it, and what it makes of files that are already there."""

import json
import os
from pathlib import Path

import pytest

import fetchsafe
from mock_hub import faults
from tests.support.builders import INDEX, MIB, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files

MODEL = sharded_model()


def states(download):
    return {file.path: file.state for file in download.files}


def test_the_default_destination_is_the_cache_and_stdout_is_only_its_path(hub, cli, cache):
    repo = hub.add_repo("org/model", MODEL)
    result = cli("get", "org/model")
    assert (result.code, result.stdout) == (0, f"{snapshot_folder(cache, repo)}\n")
    assert_holds(snapshot_folder(cache, repo), MODEL)
    assert (repo_folder(cache, repo) / "refs/main").read_bytes() == repo["main"].sha.encode()
    assert "verified org/model" in result.stderr


def test_only_three_routes_are_used_and_no_file_costs_a_head(hub):
    hub.page_size = 2
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model")
    assert {request.method for request in hub.log.requests()} == {"GET"}
    assert len(hub.log.requests("revision")) == 1
    assert len(hub.log.requests("tree")) == 3
    assert hub.log.bytes_served() == sum(map(len, MODEL.values()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  org/model/ ", {"a.txt", "sub/b.txt"}),
        ("hf://org/model/sub", {"sub/b.txt"}),
        ("https://huggingface.co/org/model/tree/main/sub", {"sub/b.txt"}),
        ("https://huggingface.co/org/model/blob/main/a.txt", {"a.txt"}),
        ("{endpoint}/org/model/resolve/main/sub/b.txt?download=true", {"sub/b.txt"}),
    ],
)
def test_a_pasted_reference_selects_what_it_names(hub, tmp_path, text, expected):
    hub.add_repo("org/model", {"a.txt": "a", "sub/b.txt": "b"})
    fetchsafe.get(text.format(endpoint=hub.url), local_dir=tmp_path)
    assert set(read_files(tmp_path)) == expected


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "model"), ("org/data", "dataset"), ("org/app", "space")])
def test_get_downloads_every_kind_of_repo(hub, cli, cache, name, kind):
    repo = hub.add_repo(name, {"a.txt": "a", "empty": "", "b.bin": random_bytes(999)}, type=kind)
    assert cli("get", name, "--type", kind + "s").code == 0
    assert set(read_files(snapshot_folder(cache, repo))) == {"a.txt", "empty", "b.bin"}


def test_get_takes_branches_tags_commits_and_pull_requests(hub, cache):
    repo = hub.add_repo("org/model", {"a.txt": "one"})
    first = repo["main"].sha
    repo.tag("v1", repo.head)
    repo.commit({"a.txt": "two"})
    repo.commit({"a.txt": "three"}, branch="refs/pr/1")
    for revision, text in {"v1": b"one", first: b"one", "main": b"two", "refs/pr/1": b"three"}.items():
        assert (fetchsafe.get("org/model", revision=revision).path / "a.txt").read_bytes() == text
    assert set(read_files(repo_folder(cache, repo) / "refs")) == {"v1", "main", "refs/pr/1"}


def test_get_verifies_a_repo_whose_git_uses_sha256(hub, tmp_path):
    hub.add_repo("org/model", MODEL, git_hash="sha256")
    download = fetchsafe.get("org/model", local_dir=tmp_path)
    assert len(download.commit) == 64
    assert_holds(tmp_path, MODEL)


def test_one_named_file_gives_that_files_path(hub):
    hub.add_repo("org/model", MODEL)
    assert fetchsafe.get("org/model", "config.json").path.read_bytes() == MODEL["config.json"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["org/model", "--include", "a.txt", "b.txt", "--include", "c*"],
        ["--include", "*.txt", "--exclude", "d*", "org/model"],
        ["org/model", "a.txt", "--quiet", "b.txt", "--include", "c.txt"],
    ],
)
def test_patterns_and_files_add_up_in_any_order(hub, cli, tmp_path, arguments):
    hub.add_repo("org/model", {f"{name}.txt": name for name in "abcd"})
    assert cli("get", "--local-dir", "out", *arguments).code == 0
    assert set(read_files(tmp_path / "out")) == {"a.txt", "b.txt", "c.txt"}


def test_an_absent_file_or_an_empty_selection_is_exit_2_and_an_unmatched_pattern_a_warning(hub, cli, cache):
    hub.add_repo("org/model", MODEL)
    for arguments in (["confg.json"], ["--include", "confg.json"]):
        result = cli("get", "org/model", *arguments)
        assert result.code == 2
        assert "config.json" in result.stderr
    assert not cache.exists()
    result = cli("get", "org/model", "--include", "*.json", "*.onnx")
    assert result.code == 0
    assert "warning" in result.stderr and "*.onnx" in result.stderr


@pytest.mark.parametrize("local_dir", [None, "out"])
def test_identical_files_are_fetched_once(hub, tmp_path, local_dir):
    data = random_bytes(3 * MIB)
    files = {"a/one.bin": data, "b/two.bin": data}
    hub.add_repo("org/model", files)
    download = fetchsafe.get("org/model", local_dir=local_dir and tmp_path / local_dir)
    assert_holds(download.path, files)
    assert hub.log.bytes_served() == download.bytes_fetched == len(data)


def test_a_dry_run_counts_what_is_here_and_writes_nothing(hub, cli, tmp_path):
    hub.add_repo("org/model", MODEL)
    before = {"config.json": MODEL["config.json"], shard_name(1): MODEL[shard_name(1)][:50_000]}
    write_files(tmp_path / "out", before)
    result = cli("get", "org/model", "--local-dir", "out", "--dry-run", "--json")
    assert (result.code, result.json["status"]) == (0, "planned")
    assert result.json["bytes_to_fetch"] == sum(map(len, MODEL.values())) - sum(map(len, before.values()))
    assert read_files(tmp_path / "out", ignore=()) == before
    assert hub.log.bytes_served() == 0
    assert "to fetch" in cli("get", "org/model", "--local-dir", "out", "--dry-run").stdout


def test_a_rerun_hashes_only_what_changed(hub, tmp_path):
    hub.add_repo("org/model", MODEL)
    write_files(tmp_path, MODEL)
    assert set(states(fetchsafe.get("org/model", local_dir=tmp_path)).values()) == {"hashed"}
    os.utime(tmp_path / "config.json", (1, 1))
    again = states(fetchsafe.get("org/model", local_dir=tmp_path))
    assert again == dict.fromkeys(MODEL, "unchanged") | {"config.json": "hashed"}
    assert hub.log.bytes_served() == 0


@pytest.mark.parametrize("local_dir", [None, "out"])
def test_damage_that_keeps_size_and_date_is_still_found(hub, tmp_path, local_dir):
    hub.add_repo("org/model", MODEL)
    folder = fetchsafe.get("org/model", local_dir=local_dir and tmp_path / local_dir).path
    shard = folder / shard_name(2)
    before = shard.stat()
    with shard.open("r+b") as file:
        file.seek(30_000)
        file.write(b"rot")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    download = fetchsafe.get("org/model", local_dir=local_dir and folder)
    assert states(download)[shard_name(2)] == "repaired"
    assert_holds(folder, MODEL)


@pytest.mark.parametrize("local_dir", [None, "out"])
def test_a_shard_cut_short_on_disk_costs_only_its_tail(hub, tmp_path, local_dir):
    files = sharded_model(2, 3 * MIB)
    hub.add_repo("org/model", files)
    folder = fetchsafe.get("org/model", local_dir=local_dir and tmp_path / local_dir).path
    os.truncate(folder / shard_name(2, 2), len(files[shard_name(2, 2)]) - 123_456)
    hub.log.clear()
    download = fetchsafe.get("org/model", local_dir=local_dir and folder)
    assert_holds(folder, files)
    assert hub.log.bytes_served() == 123_456
    assert [(f.kind, f.moved_to) for f in download.findings] == [("truncated", None)]


def test_an_index_cut_short_with_no_length_is_fetched_again(hub, tmp_path):
    hub.add_repo("org/model", MODEL)
    cut = hub.inject(faults.end_early(100), file=INDEX, times=1)
    fetchsafe.get("org/model", local_dir=tmp_path)
    assert cut.hits == 1
    assert_holds(tmp_path, MODEL)


def test_an_edited_file_is_set_aside_and_the_output_says_where(hub, cli, tmp_path):
    hub.add_repo("org/model", MODEL)
    write_files(tmp_path / "out", {"config.json": b'{"mine": true}'})
    result = cli("get", "org/model", "--local-dir", "out", "--json", "--quiet")
    (moved,) = [finding["moved_to"] for finding in result.json["findings"]]
    assert Path(moved).read_bytes() == b'{"mine": true}'
    assert moved in result.stderr and "repair --undo" in result.stderr
    assert_holds(tmp_path / "out", MODEL)


def test_force_download_fetches_everything_again(hub, tmp_path):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", local_dir=tmp_path)
    download = fetchsafe.get("org/model", local_dir=tmp_path, force_download=True)
    assert hub.log.bytes_served() == 2 * download.bytes_fetched == 2 * sum(map(len, MODEL.values()))
    assert not download.findings


@pytest.mark.parametrize("offline", [True, False])
def test_a_folder_download_copies_from_the_cache(hub, tmp_path, offline):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model")
    hub.log.clear()
    download = fetchsafe.get("org/model", local_dir=tmp_path, offline=offline)
    assert set(states(download).values()) == {"copied"}
    assert_holds(tmp_path, MODEL)
    assert not any(path.is_symlink() for path in tmp_path.iterdir())
    assert hub.log.bytes_served() == 0 and (not offline or not hub.log.requests())


def test_a_folder_download_copies_no_corrupt_blob_from_the_cache(hub, tmp_path):
    hub.add_repo("org/model", MODEL)
    (fetchsafe.get("org/model").path / shard_name(1)).write_bytes(MODEL[shard_name(2)])
    fetchsafe.get("org/model", local_dir=tmp_path)
    assert_holds(tmp_path, MODEL)


def test_offline_succeeds_only_on_a_whole_copy(hub, cli, monkeypatch):
    hub.add_repo("org/model", MODEL)
    assert cli("get", "org/model", "--offline").code == 3
    assert cli("get", "org/model", "config.json").code == 0
    hub.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli("get", "org/model", "config.json").code == 0
    result = cli("get", "org/model")
    assert (result.code, result.stdout) == (3, "")
    assert "lacks 4 files" in result.stderr
    assert not hub.log.requests()


def test_moving_to_a_new_commit_sets_dropped_weights_aside(hub, tmp_path):
    old = {"config.json": b"{}", "model.safetensors": safetensors_bytes()}
    repo = hub.add_repo("org/model", old)
    fetchsafe.get("org/model", local_dir=tmp_path)
    write_files(tmp_path, {"notes.txt": "mine"})
    repo.commit({"model.safetensors": None, **MODEL})
    download = fetchsafe.get("org/model", local_dir=tmp_path)
    assert_holds(tmp_path, MODEL | {"notes.txt": b"mine"})
    # The earlier config came from the Hub, so it is simply replaced.
    ((name, moved),) = [(finding.path, finding.moved_to) for finding in download.findings]
    assert Path(moved).read_bytes() == old[name] == old["model.safetensors"]


def test_a_file_may_become_a_folder_and_back(hub, tmp_path):
    repo = hub.add_repo("org/model", {"thing": "file"})
    fetchsafe.get("org/model", local_dir=tmp_path)
    for changes in ({"thing": None, "thing/inner": "inner"}, {"thing/inner": None, "thing": "file again"}):
        repo.commit(changes)
        fetchsafe.get("org/model", local_dir=tmp_path)
        assert_holds(tmp_path, {name: text for name, text in changes.items() if text})


def test_two_repos_can_share_a_folder(hub, tmp_path):
    one, two = {"README.md": "one", "a.bin": random_bytes(99, 1)}, {"README.md": "two", "b.bin": random_bytes(99, 2)}
    for name, files in (("org/one", one), ("org/two", two)):
        hub.add_repo(name, files)
        fetchsafe.get(name, local_dir=tmp_path)
    assert_holds(tmp_path, one | two)
    assert fetchsafe.verify(tmp_path, offline=True).status == "verified"


def test_a_later_subset_does_not_excuse_a_missing_shard(hub, tmp_path):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", local_dir=tmp_path)
    (tmp_path / shard_name(2)).unlink()
    fetchsafe.get("org/model", "config.json", local_dir=tmp_path)
    assert fetchsafe.verify(tmp_path, offline=True).status == "damaged"
    fetchsafe.get("org/model", exclude=shard_name(2), local_dir=tmp_path)
    assert fetchsafe.verify(tmp_path, offline=True).status == "verified"


@pytest.mark.parametrize("name", [shard_name(2), INDEX, "config.json"])
def test_a_file_that_is_broken_upstream_is_kept_and_is_exit_4(hub, cli, tmp_path, name):
    files = MODEL | {name: MODEL[name][:-20]}
    hub.add_repo("org/model", files)
    for _ in range(2):
        result = cli("get", "org/model", "--local-dir", "out", "--json")
        assert (result.code, result.json["status"]) == (4, "broken-upstream")
        assert [(f["path"], f["severity"]) for f in result.json["findings"]] == [(name, "upstream")]
    assert hub.log.bytes_served() == sum(map(len, files.values()))
    assert_holds(tmp_path / "out", files)
    allowed = cli("get", "org/model", "--local-dir", "out", "--allow-broken-upstream")
    assert allowed.code == 0 and name in allowed.stderr


def test_a_stale_index_gets_a_note_and_a_subset_of_shards_gets_none(hub):
    hub.add_repo("org/stale", {INDEX: MODEL[INDEX], "model.safetensors": safetensors_bytes()})
    assert [(f.kind, f.severity) for f in fetchsafe.get("org/stale").findings] == [("stale-index", "note")]
    hub.add_repo("org/model", MODEL)
    assert fetchsafe.get("org/model", [INDEX, shard_name(1)]).findings == []


def test_the_record_travels_with_the_folder(hub, tmp_path):
    repo = hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", exclude="config.json", local_dir=tmp_path / "here")
    (tmp_path / "here").rename(tmp_path / "there")
    record = json.loads((tmp_path / f"there/.fetchsafe/records/{repo['main'].sha}.json").read_bytes())
    assert (record["version"], record["repo"]) == (1, "org/model")
    assert set(record["selected"]) == set(MODEL) - {"config.json"} and set(record["files"]) == set(MODEL)
    assert fetchsafe.get("org/model", exclude="config.json", local_dir=tmp_path / "there", offline=True).ok


@pytest.mark.parametrize("garbage", [b"", b"\0" * 99, b"[]", b'{"version": 1}', b"[" * 100_000], ids=len)
def test_damaged_bookkeeping_costs_only_a_hash(hub, tmp_path, garbage):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", local_dir=tmp_path)
    for name in read_files(tmp_path, ignore=()).keys() - MODEL.keys():
        (tmp_path / name).write_bytes(garbage)
    hub.log.clear()
    assert set(states(fetchsafe.get("org/model", local_dir=tmp_path)).values()) == {"hashed"}
    assert hub.log.bytes_served() == 0
    assert set(states(fetchsafe.get("org/model", local_dir=tmp_path)).values()) == {"unchanged"}


def test_a_link_is_never_written_through(hub, tmp_path):
    hub.add_repo("org/model", {"a.txt": "right", "sub/b.txt": "b"})
    outside = write_files(tmp_path / "outside", {"a.txt": "mine"})
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.txt").symlink_to(outside / "a.txt")
    (tmp_path / "out/sub").symlink_to(outside, target_is_directory=True)
    with pytest.raises(fetchsafe.DiskError, match="through a link"):
        fetchsafe.get("org/model", local_dir=tmp_path / "out")
    assert_holds(outside, {"a.txt": "mine"})
    assert (tmp_path / "out/a.txt").read_bytes() == b"right"


def test_folders_that_several_threads_create_at_once_are_not_in_anyones_way(hub, tmp_path, monkeypatch):
    files = {f"folder/{number}.txt": str(number) for number in range(20)}
    hub.add_repo("org/model", files)
    really_is_folder = os.path.isdir

    def is_folder(path):
        answer = really_is_folder(path)
        (tmp_path / "folder").mkdir(exist_ok=True)
        return answer

    monkeypatch.setattr(os.path, "isdir", is_folder)
    assert fetchsafe.get("org/model", local_dir=tmp_path).findings == []
    assert_holds(tmp_path, files)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"ROT")], ids=["removed", "rewritten"])
def test_a_file_that_changes_while_others_download_is_no_success(hub, tmp_path, change):
    hub.add_repo("org/model", {"early.txt": "old", "late.txt": "late"})
    fetchsafe.get("org/model", "early.txt", local_dir=tmp_path)

    def meanwhile(request, response):
        change(tmp_path / "early.txt")

    hub.inject(faults.call(meanwhile), file="late.txt", times=1)
    with pytest.raises(fetchsafe.DiskError, match=r"early\.txt"):
        fetchsafe.get("org/model", local_dir=tmp_path)
