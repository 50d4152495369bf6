"""The batch route is faithful if the real git-lfs can pull through it."""

import os
import shutil
import subprocess

import pytest

from mock_hub import faults
from tests.support.folders import write_files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")]

FILES = {f"data/{number}.bin": b"content %d" % number for number in range(5)}


@pytest.fixture
def pull(hub, tmp_path):
    """Runs `git lfs pull` in a clone that holds pointers."""
    repo = hub.add_repo("org/data", FILES, type="dataset")
    pointers = {path: repo.blob(path).pointer for path in FILES}
    write_files(tmp_path, pointers | {".gitattributes": b"*.bin filter=lfs -text\n"})

    def git(*words, check=True):
        env = os.environ | {"GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0"}
        return subprocess.run(["git", *words], cwd=tmp_path, env=env, capture_output=True, text=True, check=check)

    git("init")
    git("add", ".")
    git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "pointers")
    git("remote", "add", "origin", f"{hub.url}/datasets/org/data")
    git("lfs", "install", "--local")
    return lambda: git("lfs", "pull", check=False)


def test_git_lfs_pulls_with_one_call(hub, pull, tmp_path):
    result = pull()
    assert result.returncode == 0, result.stderr
    assert {path: (tmp_path / path).read_bytes() for path in FILES} == FILES
    assert [request.route for request in hub.log.requests(origin="hub")] == ["batch"]


def test_git_lfs_reads_the_error_of_one_object(hub, pull):
    hub.inject(faults.refuse_objects(every=len(FILES)))
    assert "[404] Object does not exist" in pull().stderr
    assert len(hub.log.files_served()) == len(FILES) - 1
