"""Downloads and clean-ups beside other people's work, and beside each other."""

import errno
import os
import sys

import pytest

import fetchsafe as api
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes
from tests.support.folders import read_files, repo_folder, write_files
from tests.support.origins import by_hf

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"


def model(seed, size=40 * KIB):
    return {"config.json": b'{"seed": %d}' % seed, WEIGHTS: safetensors_bytes(size, seed=seed)}


def set_aside(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.glob(".fetchsafe/aside/.cache/huggingface/*/*")
        if path.parent.suffix != ".undo"
    }


@pytest.mark.parametrize("tool", ["hf", "fetchsafe"])
def test_get_sets_another_repos_model_aside(hub, folder, tool):
    first = hub.add_repo("org/first", model(1))
    hub.add_repo("org/second", model(2))
    by_hf(folder, hub, first) if tool == "hf" else api.get("org/first", local_dir=folder)
    api.get("org/second", local_dir=folder)
    assert (read_files(folder), set_aside(folder)) == (model(2), model(1))


@pytest.mark.parametrize("tool", ["hf", "fetchsafe"])
def test_an_update_keeps_no_copy_of_the_repos_own_earlier_files(hub, folder, tool):
    repo = hub.add_repo("org/model", model(1))
    by_hf(folder, hub, repo) if tool == "hf" else api.get("org/model", local_dir=folder)
    repo.commit(model(2))
    api.get("org/model", local_dir=folder, cache_dir=folder.parent / "a cache with no trace of it")
    assert (read_files(folder), set_aside(folder)) == (model(2), {})


@pytest.mark.parametrize(
    ("right", "rows"), [(b"<html>a</html>\t0\n", 9), (b"page\tlabel\n", MIB // 8)], ids=["edited", "large"]
)
def test_a_table_of_web_pages_is_not_taken_for_an_error_page(hub, folder, right, rows):
    hub.add_repo("org/data", {"train.tsv": right * 9})
    write_files(folder, mine := {"train.tsv": b"<html>a</html>\t1\n" * rows})
    api.get("org/data", local_dir=folder)
    assert set_aside(folder) == mine


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot rename an open file")
@pytest.mark.parametrize("seed", [1, 2], ids=["frozen layers first", "all changed"])
@pytest.mark.parametrize("is_stalled", [False, True])
def test_a_file_that_a_trainer_is_writing_survives_a_tight_disk(hub, folder, monkeypatch, seed, is_stalled):
    hub.add_repo("org/model", model(1, 3 * MIB))
    tuned = model(seed, 3 * MIB)[WEIGHTS][: -10 * KIB] + random_bytes(10 * KIB)
    monkeypatch.setattr(Destination, "free_space", lambda _: 2 * MIB)
    folder.mkdir()
    with open(folder / WEIGHTS, "wb", buffering=0) as trainer:
        trainer.write(tuned[: 2 * MIB])
        if is_stalled:
            os.utime(folder / WEIGHTS, (0, 0))
        with pytest.raises(api.DiskError, match="not enough disk space"):
            api.get("org/model", local_dir=folder)
        api.get("org/model", local_dir=folder, space_check=False)
        trainer.write(tuned[2 * MIB :])
    assert (read_files(folder), set_aside(folder)) == (model(1, 3 * MIB), {WEIGHTS: tuned})


@pytest.mark.parametrize(
    ("suffix", "lock"),
    [
        (".incomplete", ".locks/{repo}/blobs/{digest}.lock"),
        (".part", "{repo}/blobs/{digest}.lock"),
        (".downloadInProgress", "{repo}/blobs/{digest}.downloadInProgress"),
    ],
    ids=["swift", "rust", "llama.cpp"],
)
def test_another_clients_partial_is_left_while_it_is_in_use(hub, cache, cli, monkeypatch, suffix, lock):
    fcntl = pytest.importorskip("fcntl")
    repo = hub.add_repo("org/model", model(1))
    root, digest = repo_folder(cache, repo), repo.blob(WEIGHTS).etag
    lock = lock.format(repo=root.name, digest=digest)
    write_files(cache, {lock: b"", f"{root.name}/blobs/{digest}{suffix}": model(1)[WEIGHTS][:9000]})
    partial = root / "blobs" / f"{digest}{suffix}"
    os.utime(partial, (0, 0))
    with open(cache / lock, "ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert (cli("clean", "--yes").code, partial.exists()) == (0, True)
        monkeypatch.setattr(Destination, "free_space", lambda _: 0)  # a tight disk makes get adopt what it can
        assert (cli("get", "org/model", "--no-space-check").code, partial.exists()) == (0, True)
    assert (cli("clean", "--yes").code, partial.exists()) == (0, False)


@pytest.mark.parametrize("suffix", [".downloadInProgress", ".part", ".sync.part"])
def test_get_continues_another_clients_partial(hub, cache, suffix):
    repo = hub.add_repo("org/model", {WEIGHTS: (data := model(1)[WEIGHTS])})
    blobs = write_files(repo_folder(cache, repo) / "blobs", {repo.blob(WEIGHTS).etag + suffix: data[: 30 * KIB]})
    assert api.get("org/model").bytes_fetched == len(data) - 30 * KIB
    # Without symlinks, the file is in the snapshot.
    assert {path.name for path in blobs.iterdir()} <= {repo.blob(WEIGHTS).etag}
    assert (blobs.parent / "snapshots" / repo.head / WEIGHTS).read_bytes() == data


@pytest.fixture
def lying_locks(tmp_path):
    """An environment in which flock succeeds for everyone."""
    code = "import sys\nif sys.platform != 'win32':\n    import fcntl\n    fcntl.flock = lambda *_: None\n"
    return {"PYTHONPATH": str(write_files(tmp_path / "site", {"sitecustomize.py": code}))}


def test_locks_written_at_once_all_count(hub, fetchsafe, tmp_path, lying_locks):
    names = [hub.add_repo(f"org/m{number}", model(number)).id for number in range(3)]
    children = [fetchsafe.spawn("lock", name, env=lying_locks) for name in names]
    assert [child.wait().code for child in children] == [0] * 3
    assert [change.repo for change in api.lock(lock=tmp_path / "fetchsafe.lock", update=True).repos] == names


def test_files_fetched_at_once_are_all_recorded(hub, fetchsafe, folder, lying_locks):
    files = {f"{number}.txt": random_bytes(KIB, number) for number in range(8)}
    hub.add_repo("org/model", files)
    children = [fetchsafe.spawn("get", "org/model", name, "--local-dir", folder, env=lying_locks) for name in files]
    assert [child.wait().code for child in children] == [0] * 8
    for name in files:
        (folder / name).unlink()
    assert {finding.path for finding in api.verify(folder).findings if finding.kind == "missing"} == files.keys()


@pytest.mark.parametrize("unreadable", [".part", ".journal"])
def test_an_adopted_partial_that_cannot_be_opened_is_kept(hub, folder, monkeypatch, unreadable):
    repo = hub.add_repo("org/model", model(1))
    stem = f"{repo.blob(WEIGHTS).etag}.0badc0de"
    header = b'{"version": 1, "adopted": ["model.safetensors", 4]}\n'
    partials = write_files(folder / ".fetchsafe/partial", {f"{stem}.idle.part": b"mine", f"{stem}.journal": header})
    real = disk.File.__init__

    def refusing(self, path, **options):
        if stem in path and path.endswith(unreadable):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        real(self, path, **options)

    monkeypatch.setattr(disk.File, "__init__", refusing)
    assert api.get("org/model", local_dir=folder).ok
    assert [path.read_bytes() for path in partials.glob("*.part")] == [b"mine"]
