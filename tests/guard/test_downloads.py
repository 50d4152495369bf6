"""What `run` and `install` do to huggingface_hub's downloads, on each release line."""

import json
import shutil
import subprocess
import sys

import pytest

from mock_hub import TOKEN, faults
from tests.support import witness
from tests.support.builders import MIB, shard_name, sharded_model
from tests.support.folders import assert_holds, snapshot_folder, write_files

SHARD = shard_name(2)
SNAPSHOT = "from huggingface_hub import snapshot_download as get; print(get('org/model'{}))"
BOTH = SNAPSHOT.format("") + "; get('org/model', local_dir='out')"
ONE = "from huggingface_hub import hf_hub_download as get; print(get('org/model', {!r}{}))"


@pytest.fixture
def files():
    return sharded_model()


@pytest.fixture
def repo(hub, files):
    return hub.add_repo("org/model", files)


@pytest.fixture
def snapshot(hub, repo, cache):
    witness.download(hub, repo, None)
    hub.log.clear()
    return snapshot_folder(cache, repo)


def flip(path):
    data = path.read_bytes()
    path.resolve().chmod(0o644)
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def summary(result):
    return result.stderr.splitlines()[-1].removeprefix("fetchsafe: ")


def asked(hub):
    requests = sorted((each.method, each.target) for each in hub.log.requests())
    hub.log.clear()
    return requests


def test_files_are_fetched_proven_and_healed(run, any_python, hub, repo, files, cache, tmp_path):
    wrong = hub.inject(faults.corrupt(at=500), file=SHARD, method="GET", times=1)
    result = run(BOTH, python=any_python)
    assert (result.code, summary(result), wrong.hits) == (0, "10 files verified, 10 fetched, 0 repaired", 1), result
    places = [snapshot_folder(cache, repo), tmp_path / "out"]
    assert result.stdout == f"{places[0]}\n"
    assert all("fetchsafe" in each.headers["user-agent"] for each in hub.log.requests("content", method="GET"))

    subprocess.run([any_python, "-c", BOTH], cwd=tmp_path, check=True, capture_output=True)
    hub.log.clear()
    assert summary(run(BOTH, python=any_python)) == "10 files verified, 0 fetched, 0 repaired"
    guarded = asked(hub)
    subprocess.run([any_python, "-c", BOTH], cwd=tmp_path, check=True, capture_output=True)
    assert guarded == asked(hub)

    flip(places[0] / SHARD)
    flip(places[1] / shard_name(1))
    assert summary(run(BOTH, python=any_python)) == "10 files verified, 0 fetched, 2 repaired"
    for place in places:
        assert_holds(place, files)


def test_the_callers_arguments_and_errors_are_kept(run, any_python, make_hub, hub):
    other = make_hub()
    secret = other.add_repo("org/secret", {"a.bin": b"old"}, gated=True)
    secret.tag("v1", secret.head)
    secret.commit({"a.bin": b"new"})
    source = f"""
import json, huggingface_hub as hub
from huggingface_hub import errors
def attempt(name, repo="org/secret", expected=(), **options):
    try:
        return open(hub.hf_hub_download(repo, name, endpoint={other.url!r}, **options)).read()
    except expected:
        return "raised"
print(json.dumps([
    attempt("a.bin", expected=errors.GatedRepoError),
    attempt("a.bin", expected=errors.LocalEntryNotFoundError, token={TOKEN!r}, local_files_only=True),
    attempt("a.bin", token={TOKEN!r}, revision="v1"),
    attempt("a.bin", token={TOKEN!r}, force_download=True),
    attempt("a.bin", local_files_only=True),
    attempt("b.bin", expected=errors.EntryNotFoundError, token={TOKEN!r}),
    attempt("a.bin", "org/none", errors.RepositoryNotFoundError, token={TOKEN!r}),
    attempt("a.bin", expected=errors.RevisionNotFoundError, token={TOKEN!r}, revision="v2"),
]))"""
    result = run(source, "--mirror", hub.url, python=any_python)
    assert json.loads(result.stdout) == ["raised", "raised", "old", "new", "new", "raised", "raised", "raised"], result
    assert summary(result) == "2 files verified, 2 fetched, 0 repaired"
    assert other.log.bytes_served("a.bin") == 6
    assert not other.log.authorized("cdn")
    assert not hub.log.requests("resolve")


def test_offline_damage_is_an_error_that_names_the_file(run, any_python, hub, repo, snapshot, tmp_path):
    witness.download(hub, repo, tmp_path / "out")
    flip(snapshot / SHARD)
    flip(tmp_path / "out" / SHARD)
    hub.log.clear()
    source = f"""
import huggingface_hub as hub
for folder in (None, "out"):
    hub.snapshot_download("org/model", local_dir=folder, local_files_only=True, allow_patterns="*.json")
    for get, names in ((hub.snapshot_download, []), (hub.hf_hub_download, [{SHARD!r}])):
        try:
            get("org/model", *names, local_dir=folder, local_files_only=True)
        except OSError as error:
            print({SHARD!r} + " is damaged" in str(error))
print(hub.try_to_load_from_cache("org/model", {SHARD!r}))"""
    result = run(source, python=any_python)
    assert result.stdout.split() == ["True"] * 4 + ["None"], result
    assert summary(result).endswith("; 2 damaged or not fetched")
    assert not hub.log.requests()


def test_with_xet_on_the_bytes_still_come_through_us(run, any_python, hub, repo, files, cache):
    xet = {"X-Xet-Hash": repo.blob(SHARD).xet_hash, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
    hub.inject(faults.set_headers(xet), route="resolve", file=SHARD, method="HEAD")
    source = "import huggingface_hub.utils._runtime as r; assert r.is_xet_available(); " + BOTH
    result = run(source, python=any_python, env={"HF_HUB_DISABLE_XET": None})
    assert summary(result) == "10 files verified, 10 fetched, 0 repaired", result
    assert_holds(snapshot_folder(cache, repo), files)


def test_what_hf_has_cached_is_proven_without_a_request(run, hub, repo, snapshot):
    shutil.rmtree(snapshot.parent.parent / "trees", ignore_errors=True)
    result = run(ONE.format(SHARD, f", revision={snapshot.name!r}"))
    assert (summary(result), asked(hub)) == ("1 file verified, 0 fetched, 0 repaired", [])


def test_a_cache_without_links_is_healed_too(run, repo, files, cache):
    env = {"HF_HUB_DISABLE_SYMLINKS": 1}
    assert run(ONE.format(SHARD, ""), env=env).code == 0
    pinned, path = ONE.format(SHARD, f", revision={repo['main'].sha!r}"), snapshot_folder(cache, repo) / SHARD
    assert not path.is_symlink()
    flip(path)
    assert summary(run(pinned, env=env)) == "1 file verified, 0 fetched, 1 repaired"
    assert path.read_bytes() == files[SHARD]


def test_an_edited_file_is_set_aside(run, snapshot, cache):
    write_files(snapshot, {"config.json": '{"mine": "an edit that is longer than the file that the repo has, by far"}'})
    result = run(ONE.format("config.json", ""))
    [kept] = [path for path in cache.rglob("*") if path.is_file() and b'"mine"' in path.read_bytes()]
    assert str(kept) in result.stderr
    assert "aside" in kept.parts


def test_without_a_listing_hf_fetches_and_the_digest_still_counts(run, hub, repo):
    hub.inject(faults.status(404), route="tree")
    hub.inject(faults.corrupt(at=500), file=SHARD)
    result = run(f"{ONE.format(shard_name(1), '')}; {ONE.format(SHARD, '')}")
    assert (result.code, len(result.stdout.splitlines())) == (1, 1), result
    assert f"{SHARD} is damaged" in result.stderr


def test_a_mirror_gives_the_bytes(run, hub, make_hub, repo, files):
    mirror = make_hub(mirror_of=hub)
    hub.inject(faults.status(500), route="content", file=SHARD, method="GET")
    assert run(ONE.format(SHARD, ""), "--mirror", mirror.url, "--limit-rate", "50M").code == 0
    assert mirror.log.bytes_served() == len(files[SHARD])


def test_a_cap_is_on_all_downloads_together(run, hub):
    hub.add_repo("org/model", sharded_model(4, MIB))
    hub.inject(faults.throttle(20 * MIB), method="GET")
    assert run(SNAPSHOT.format(", allow_patterns='*.safetensors'"), "--connections", "1").code == 0
    spans = sorted(each.started for each in hub.log.requests("content", method="GET"))
    assert min(later - earlier for earlier, later in zip(spans, spans[1:], strict=False)) > 0.03  # noqa: RUF007


def test_grandchildren_share_one_download(run, hub, repo, files):
    source = f"""
import subprocess, sys
children = [subprocess.Popen([sys.executable, "-c", {ONE.format(SHARD, "")!r}]) for _ in range(3)]
sys.exit(max(child.wait() for child in children))"""
    result = run(source)
    assert (result.code, summary(result)) == (0, "1 file verified, 1 fetched, 0 repaired")
    assert hub.log.bytes_served() == len(files[SHARD])


def test_an_unknown_release_is_left_alone_and_named_once(run, tmp_path):
    library = {"__init__.py": "__version__ = '9.0'", "_snapshot_download.py": "", "file_download.py": "def f(): pass"}
    write_files(tmp_path / "huggingface_hub", library)
    result = run("import huggingface_hub.file_download as f, huggingface_hub._snapshot_download; print(f.f())")
    assert (result.code, result.stdout) == (0, "None\n")
    assert result.stderr == "fetchsafe: downloads are not protected: huggingface_hub 9.0 works differently\n"


@pytest.mark.parametrize("before", ["", "from huggingface_hub import snapshot_download as get"])
def test_install_guards_this_process(snapshot, files, before):
    flip(snapshot / SHARD)
    source = f"""{before}
import asyncio, fetchsafe
fetchsafe.install()
fetchsafe.install(connections=4)
{"" if before else "from huggingface_hub import snapshot_download as get"}
from huggingface_hub.utils import LocalEntryNotFoundError
async def cell():
    try:
        get("org/model", local_files_only=True)
    except LocalEntryNotFoundError:
        print("refused")
    get("org/model")
asyncio.run(cell())"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "refused\n"), result.stderr
    assert f"repaired {SHARD}" in result.stderr
    assert_holds(snapshot, files)


def test_hf_never_puts_its_own_copy_over_a_proven_one(run, any_python, hub, repo, files, tmp_path):
    """It would in a folder: on 0.x at the first download, and on all if its note is gone or has another ETag."""
    source = ONE.format("config.json", ", local_dir='out'")
    note = tmp_path / "out" / ".cache" / "huggingface" / "download" / "config.json.metadata"
    first = run(source, python=any_python)
    assert hub.log.bytes_served() == len(files["config.json"])
    assert first.stdout == subprocess.check_output([any_python, "-c", source], cwd=tmp_path, text=True)

    note.unlink()
    hub.inject(faults.invented_etags())
    hub.inject(faults.corrupt(at=3), method="GET")
    assert summary(run(source, python=any_python)) == "1 file verified, 0 fetched, 0 repaired"
    assert (tmp_path / "out" / "config.json").read_bytes() == files["config.json"]
    assert note.read_text("utf-8").split()[:2] == [repo["main"].sha, repo.blob("config.json").etag]


def test_a_linked_subfolder_is_left_to_hf_and_proven_afterwards(run, hub, tmp_path):
    hub.add_repo("org/model", {"vae/a.bin": b"weights"})
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    try:
        (tmp_path / "out" / "vae").symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    except OSError:
        pytest.skip("no links here")
    result = run(ONE.format("vae/a.bin", ", local_dir='out'"))
    assert (result.code, summary(result)) == (0, "1 file verified, 0 fetched, 0 repaired"), result
    assert (tmp_path / "elsewhere" / "a.bin").read_bytes() == b"weights"


def test_a_file_of_the_users_own_does_not_stop_an_offline_snapshot(run, snapshot):
    write_files(snapshot, {"mine.safetensors": b""})
    result = run(SNAPSHOT.format(", local_files_only=True"))
    assert (result.code, summary(result)) == (0, "5 files verified, 0 fetched, 0 repaired; 1 not checked"), result


def test_our_notes_are_not_uploaded(run, any_python, repo, tmp_path):
    source = f"""{ONE.format("config.json", ", local_dir='out'")}
from huggingface_hub import CommitScheduler, HfApi
class Api(HfApi):
    def create_repo(self, repo_id, **_):
        return type("Repo", (), {{"repo_id": repo_id}})
    def create_commit(self, operations, **_):
        print([each.path_in_repo for each in operations])
CommitScheduler(repo_id="me/copy", folder_path="out", hf_api=Api()).__exit__(None, None, None)"""
    result = run(source, python=any_python)
    assert (tmp_path / "out" / ".fetchsafe").is_dir()
    assert result.stdout.splitlines()[1:2] == ["['config.json']"], result
