"""Repos that were uploaded from a download folder, with our notes or hf's in them."""

import pytest

from tests.support.builders import shard_name, sharded_model
from tests.support.folders import assert_holds, snapshot_folder

pytestmark = pytest.mark.slow

MODEL = sharded_model()
NOTES = {
    ".fetchsafe/stamps.jsonl": b"uploaded 1",
    ".cache/huggingface/download/other.metadata": b"uploaded 2",
    "sub/.FetchSafe/x": b"uploaded 3",
}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", MODEL | NOTES)


def assert_no_alarm(cli, *commands):
    for command in commands:
        result = cli(*command, "--json")
        assert (result.code, result.json["findings"]) == (0, []), command


@pytest.mark.parametrize("in_cache", [False, True])
def test_they_are_left_out_with_a_warning_and_nothing_misses_them(hub, repo, cli, cache, tmp_path, in_cache):
    folder = snapshot_folder(cache, repo) if in_cache else tmp_path / "out"
    get = ["get", "org/model", *([] if in_cache else ["--local-dir", folder])]
    for _ in range(2):
        result = cli(*get)
        assert result.code == 0 and "keep their records and metadata" in result.stderr
        assert all(name in result.stderr for name in NOTES)
    assert_no_alarm(cli, ["verify", folder], ["verify", folder, "--offline"], ["repair", folder])
    (folder / shard_name(1)).unlink()
    assert (cli("verify", folder).code, cli("repair", folder).code) == (1, 0)
    assert_no_alarm(cli, ["lock", "org/model"], [*get, "--lock", "fetchsafe.lock"], *[["audit"]] * in_cache)

    assert_holds(folder, MODEL)
    assert not NOTES.keys() & set(hub.log.files_served())
    assert [*cache.rglob("trees/*"), *tmp_path.rglob("trees/*")] == []


@pytest.mark.parametrize("we_go_first", [False, True])
def test_hf_still_gets_them_and_its_copy_is_sound(repo, cli, hf, cache, tmp_path, we_go_first):
    if we_go_first:
        assert cli("get", "org/model").code == 0
    assert hf("download", "org/model").code == 0
    assert all((snapshot_folder(cache, repo) / name).exists() for name in NOTES)
    trees = {path: path.read_bytes() for path in cache.rglob("trees/*")}
    checks = ["audit"], ["audit", "--offline"], ["verify", "org/model"], ["repair"]
    assert_no_alarm(cli, *checks)
    (snapshot_folder(cache, repo) / shard_name(1)).resolve().write_bytes(b"")
    assert cli("repair").code == 0
    assert_no_alarm(cli, ["get", "org/model"], *checks)
    assert trees == {path: path.read_bytes() for path in cache.rglob("trees/*")}

    cli("get", "org/model", "--offline", "--local-dir", "out")
    assert not any(path.read_bytes() in NOTES.values() for path in tmp_path.glob("out/**/*") if path.is_file())


def test_a_folder_that_hf_filled_is_sound(repo, cli, hf):
    assert hf("download", "org/model", "--local-dir", "out").code == 0
    assert_no_alarm(cli, ["verify", "out", "--repo", "org/model"], ["repair", "out", "--repo", "org/model"])
    assert_no_alarm(cli, ["get", "org/model", "--local-dir", "out"], ["verify", "out"])
