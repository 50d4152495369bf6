"""ModelScope on loopback, its real client, and the folders that its older client left."""

import importlib.util
import os
import pickle
import sys
from pathlib import Path

import pytest

from mock_hub.modelscope import MockModelScope
from tests.support.folders import write_files
from tests.support.process import Command


def cache_root():
    return Path.home() / ".cache" / "modelscope"


def snapshot(repo_id, revision="master", plural="models"):
    return cache_root() / plural / repo_id.replace("/", "--") / "snapshots" / revision


def install_old(repo, root):
    """As modelscope 1.30 leaves a model."""
    files = {path: b"".join(blob.content.chunks(0, blob.size)) for path, blob in repo["main"].files.items()}
    name = repo.id.replace(".", "___")
    notes = {
        ".msc": pickle.dumps([{"Path": path, "Revision": repo.head} for path in files]),
        ".mdl": pickle.dumps({"id": name}),
        ".mv": "Revision:master,CreatedAt:1700000000",
    }
    return write_files(root / "models" / name, files | notes)


@pytest.fixture
def scope(home):
    """A ModelScope that is MODELSCOPE_ENDPOINT in this process and its children."""
    with MockModelScope() as started, pytest.MonkeyPatch.context() as patch:
        for name, value in started.env.items():
            patch.setenv(name, value)
        yield started


@pytest.fixture
def modelscope(scope, home, tmp_path):
    """Runs `modelscope download`, and only ever against `scope`."""
    if not importlib.util.find_spec("modelscope_hub"):
        pytest.skip("modelscope_hub is not installed")

    def download(*arguments):
        assert scope.url.startswith("http://127.0.0.1:")
        assert {name: os.environ[name] for name in scope.env} == scope.env
        assert Path.home() == home
        result = command("download", *arguments)
        assert result.code == 0, result
        return result

    with Command(
        [sys.executable, "-c", "import sys, modelscope_hub.cli.main as m; sys.exit(m.run_cmd())"], tmp_path
    ) as command:
        yield download
