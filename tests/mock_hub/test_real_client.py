"""The mock is faithful if the official client cannot tell."""

import pytest

from mock_hub import TOKEN, faults
from tests.support.builders import sharded_model
from tests.support.folders import assert_holds, snapshot_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def files():
    return {**sharded_model(), "docs/a b%20#[1] 模型.md": b"odd name", "empty.txt": b""}


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_downloads_to_the_cache_and_verifies(hf, make_hub, cache, files, tls):
    hub = make_hub(tls=tls, page_size=3)
    repo = hub.add_repo("org/model", files)

    download = hf("download", "org/model", env=hub.env)
    assert download.code == 0, download
    assert_holds(snapshot_folder(cache, repo), files)
    assert hub.log.bytes_served() == sum(map(len, files.values()))

    verify = hf("cache", "verify", "org/model", "--fail-on-missing-files", env=hub.env)
    assert verify.code == 0, verify


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_downloads_a_gated_dataset_to_a_folder_and_verifies(hf, make_hub, tmp_path, files, tls):
    hub = make_hub(tls=tls)
    hub.add_repo("org/data", files, type="dataset", gated=True)
    arguments = ("org/data", "--repo-type", "dataset", "--local-dir", "out")
    env = {**hub.env, "HF_TOKEN": TOKEN}

    download = hf("download", *arguments, env=env)
    assert download.code == 0, download
    assert_holds(tmp_path / "out", files)
    assert not hub.log.authorized("cdn")

    verify = hf("cache", "verify", *arguments, "--fail-on-missing-files", env=env)
    assert verify.code == 0, verify


def test_downloads_a_pull_request_of_a_renamed_repo_from_a_prefixed_cache(hf, make_hub, tmp_path, files):
    hub = make_hub(direct=True, prefix="/repository/hub", page_size=3)
    repo = hub.add_repo("legacy", files)
    repo.commit({"new.txt": b"proposed"}, branch="refs/pr/1")
    hub.rename_repo(repo, "org/modern")

    download = hf("download", "legacy", "--revision", "refs/pr/1", "--local-dir", "out", env=hub.env)

    assert download.code == 0, download
    assert_holds(tmp_path / "out", {**files, "new.txt": b"proposed"})


def test_verify_notices_what_the_corrupt_fault_did(hf, hub, files):
    hub.add_repo("org/model", files)
    hub.inject(faults.corrupt(), file="model-00002-*")
    hf("download", "org/model")

    verify = hf("cache", "verify", "org/model")

    assert verify.code == 1
    assert "model-00002-of-00003.safetensors" in verify.stdout + verify.stderr
