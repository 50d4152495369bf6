"""Writing a lock file, and getting, verifying and repairing by it."""

import json

import pytest
from huggingface_hub import snapshot_download

from mock_hub import TOKEN, faults
from tests.support.builders import shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files

LOCK = ("--lock", "fetchsafe.lock")
SHARD = shard_name(2)


@pytest.fixture
def files():
    return sharded_model() | {"README.md": b"# Model\n"}


@pytest.fixture
def repo(hub, files):
    return hub.add_repo("org/model", files)


@pytest.fixture
def lock_file(tmp_path):
    return tmp_path / "fetchsafe.lock"


@pytest.fixture
def locked(hub, cli, repo):
    assert cli("lock", "org/model").code == 0
    hub.log.clear()


def pins(lock_file):
    return {pin["repo"]: pin for pin in json.loads(lock_file.read_bytes())["repos"]}


def listing_calls(hub):
    return hub.log.requests("tree") + hub.log.requests("revision")


def test_lock_notes_digests_without_downloading_or_keeping_secrets(hub, cli, repo, files, lock_file, cache):
    repo.gated = True
    assert cli("lock", "org/model").code == 3
    assert not lock_file.exists()

    assert cli("lock", "org/model", "--token", TOKEN, "--exclude", "*.md").code == 0

    pin = pins(lock_file)["org/model"]
    assert pin["commit"] == repo["main"].sha
    assert list(pin["files"]) == sorted(files.keys() - {"README.md"})
    assert pin["files"][SHARD] == {"size": len(files[SHARD]), "digest": f"sha256:{repo.blob(SHARD).sha256}"}
    assert TOKEN not in lock_file.read_text("utf-8")
    assert not hub.log.requests("resolve")
    assert not cache.exists()


def test_the_order_of_locking_does_not_show(hub, cli, repo, lock_file, tmp_path):
    hub.add_repo("abc/model", {"a.txt": "a"})
    hub.add_repo("zed/data", {"b.txt": "b"}, type="dataset")
    assert cli("lock", "org/model", "datasets/zed/data", "abc/model").code == 0
    for name in ("abc/model", "org/model", "datasets/zed/data"):
        assert cli("lock", name, "--lock", "sub/other.lock").code == 0

    assert lock_file.read_bytes() == (tmp_path / "sub/other.lock").read_bytes()
    assert list(pins(lock_file)) == ["zed/data", "abc/model", "org/model"]


def test_only_update_moves_a_pin_and_it_shows_what_changed(cli, repo, lock_file):
    assert cli("lock", "org/model", "--exclude", "*.h5").code == 0
    before, old = lock_file.read_bytes(), repo["main"].sha
    repo.commit({"config.json": "{}", "README.md": None, "new.txt": "new", "tf_model.h5": "left out"})

    assert "unchanged" in cli("lock", "ORG/model").stdout
    assert cli("lock", "--update", "--offline").code == 3
    assert lock_file.read_bytes() == before

    result = cli("lock", "--update")
    assert result.code == 0, result
    lines = [line.split() for line in result.stdout.splitlines()]
    assert lines[0][:5] == ["updated", "org/model", old[:8], "->", repo["main"].sha[:8] + ":"]
    assert lines[1:4] == [["added", "new.txt"], ["changed", "config.json"], ["removed", "README.md"]]
    assert "tf_model.h5" not in pins(lock_file)["org/model"]["files"]


def test_a_new_selection_keeps_the_commit_and_an_update_keeps_to_the_repos_named(hub, cli, repo, lock_file):
    other = hub.add_repo("org/other", {"a.txt": "a"})
    assert cli("lock", "org/model", "org/other").code == 0
    old = repo["main"].sha
    for each in (repo, other):
        each.commit({"new.json": "{}"})

    assert cli("lock", "org/model", "--include", "config.json", "new.json").code == 0
    assert cli("lock", "org/other", "--update").code == 0

    now = pins(lock_file)
    assert (now["org/model"]["commit"], list(now["org/model"]["files"])) == (old, ["config.json"])
    assert now["org/other"]["commit"] == other["main"].sha


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["lock"], 2),
        (["lock", "--update", "--include", "x"], 2),
        (["lock", "org/model", "--include", "nothing"], 2),
        (["lock", "org/gguf:Q4_0", "org/gguf:Q8_0"], 2),
        (["lock", "org/gguf", "org/absent"], 3),
        (["get", "org/gguf", *LOCK], 2),
        (["get", "org/model", "--revision", "v9", *LOCK], 2),
        (["get", "--lock", "absent.lock"], 2),
        (["get", "--lock", "."], 2),
        (["verify", ".", "--revision", "main", *LOCK], 2),
    ],
)
def test_a_refusal_leaves_the_lock_alone(hub, cli, locked, lock_file, arguments, code):
    hub.add_repo("org/gguf", {"m-Q4_0.gguf": "a", "m-Q8_0.gguf": "b"})
    before = lock_file.read_bytes()
    assert cli(*arguments).code == code
    assert lock_file.read_bytes() == before
    assert hub.log.bytes_served() == 0


@pytest.mark.parametrize(
    "command", [["get", "--local-dir", "out"], ["verify", "."], ["repair", "."], ["lock", "org/model"]]
)
def test_every_command_refuses_an_unsafe_lock(hub, cli, locked, lock_file, tmp_path, command):
    lock_file.write_bytes(lock_file.read_bytes().replace(b"README.md", b"../README.md"))
    before = read_files(tmp_path, ignore=())
    result = cli(*command, *LOCK)
    assert result.code == 2
    assert "../README.md" in result.stderr
    assert read_files(tmp_path, ignore=()) == before


def test_get_fetches_the_locked_commit_without_a_listing(hub, cli, repo, files, locked, tmp_path):
    repo.commit(sharded_model(seed=1))

    result = cli("get", *LOCK, "--local-dir", "out")

    assert result.code == 0, result
    assert_holds(tmp_path / "out", files)
    assert not listing_calls(hub)
    assert cli("get", *LOCK, "--local-dir", "out", "--offline").code == 0


def test_get_needs_only_a_mirror(hub, make_hub, cli, files, locked, tmp_path):
    mirror = make_hub(mirror_of=hub)
    hub.stop()

    result = cli("get", "org/model", *LOCK, "--mirror", mirror.url, "--local-dir", "out")

    assert result.code == 0, result
    assert_holds(tmp_path / "out", files)
    assert not listing_calls(mirror)


def test_get_takes_every_repo_and_sets_the_refs_for_offline_loading(hub, cli, repo, files, cache):
    repo.tag("v1", repo.head)
    data = hub.add_repo("org/data", {"a.txt": "a"}, type="dataset")
    assert cli("lock", "org/model", "--revision", "v1", "--exclude", "*.md").code == 0
    assert cli("lock", "datasets/org/data").code == 0
    snapshots = [snapshot_folder(cache, data), snapshot_folder(cache, repo)]
    data.commit({"a.txt": "moved on"})

    assert cli("get", *LOCK, "--local-dir", "out").code == 2
    result = cli("get", *LOCK)

    assert (result.code, result.stdout.splitlines()) == (0, list(map(str, snapshots))), result
    assert_holds(snapshots[0], {"a.txt": "a"})
    assert_holds(snapshots[1], {name: files[name] for name in files if name != "README.md"})
    assert snapshot_download("org/data", repo_type="dataset", local_files_only=True) == str(snapshots[0])
    assert snapshot_download("org/model", revision="v1", local_files_only=True) == str(snapshots[1])
    assert cli("verify", *LOCK, "--offline").code == 0
    assert cli("get", "org/data", *LOCK).stdout.strip() == str(snapshots[0])


def test_one_failing_repo_fails_the_run_and_not_the_others(hub, cli, repo, files, cache):
    gone = hub.add_repo("abc/gone", {"a.txt": "a"})
    assert cli("lock", "org/model", "abc/gone").code == 0
    hub.delete_repo(gone)

    result = cli("get", *LOCK, "--json")

    assert result.code == 3
    assert {finding["repo"] for finding in result.json["findings"]} == {"abc/gone"}
    assert_holds(snapshot_folder(cache, repo), files)
    assert cli("verify", *LOCK, "--offline").code == 1


def test_other_bytes_than_the_locked_fail_and_get_no_name(hub, cli, repo, locked, cache):
    hub.inject(faults.corrupt(at=5000), file=SHARD)

    result = cli("get", *LOCK)

    assert result.code == 3
    assert SHARD in result.stderr
    assert not (snapshot_folder(cache, repo) / SHARD).exists()
    assert not (repo_folder(cache, repo) / "refs/main").exists()


def test_a_lock_that_was_wrong_leaves_no_false_record(cli, repo, locked, lock_file):
    sound = lock_file.read_bytes()
    lock_file.write_bytes(sound.replace(repo.blob(SHARD).sha256.encode(), b"0" * 64))
    assert cli("get", *LOCK, "--local-dir", "out").code == 3

    lock_file.write_bytes(sound)
    assert cli("get", *LOCK, "--local-dir", "out").code == 0
    result = cli("verify", "out", "--offline")
    assert result.code == 0, result


def test_verify_proves_a_bare_copy_offline(hub, cli, files, locked, tmp_path):
    copy = write_files(tmp_path / "copy", files | {"notes.txt": "mine"})
    before = read_files(copy, ignore=())

    result = cli("verify", "copy", *LOCK, "--offline", "--json")

    assert (result.code, result.json["status"]) == (0, "verified"), result
    assert read_files(copy, ignore=()) == before

    write_files(copy, {SHARD: files[SHARD][:-1] + b"\xff"})
    (copy / "README.md").unlink()
    result = cli("verify", "copy", *LOCK, "--offline", "--json")

    assert result.code == 1
    assert {(f["path"], f["kind"]) for f in result.json["findings"]} == {(SHARD, "mismatch"), ("README.md", "missing")}
    assert not hub.log.requests()


def test_verify_does_not_pass_what_is_not_there(cli, locked, tmp_path):
    (tmp_path / "empty").mkdir()
    assert cli("verify", "empty", *LOCK, "--offline").code == 1
    assert cli("verify", *LOCK, "--offline").code == 1


def test_a_lock_of_several_repos_needs_the_folders_repo(hub, cli, files, locked, tmp_path):
    hub.add_repo("org/other", {"a.txt": "a"})
    assert cli("lock", "org/other").code == 0
    write_files(tmp_path / "copy", files)
    codes = [
        cli("verify", "copy", *LOCK, "--offline", *flags).code
        for flags in ([], ["--repo", "org/model"], ["--repo", "org/other"])
    ]
    assert codes == [2, 0, 1]


def test_repair_mends_a_bare_copy_by_the_lock(hub, cli, repo, files, locked, tmp_path):
    copy = write_files(tmp_path / "copy", files | {SHARD: files[SHARD][:-1000]})
    repo.commit(sharded_model(seed=1))

    assert cli("repair", "copy", *LOCK, "--offline").code == 1
    assert not hub.log.requests()
    result = cli("repair", "copy", *LOCK)

    assert result.code == 0, result
    assert_holds(copy, files)
    assert hub.log.bytes_served() == 1000
    assert not listing_calls(hub)
    assert cli("repair", "copy", *LOCK, "--offline").code == 0
