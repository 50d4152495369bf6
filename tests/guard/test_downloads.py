"""What `run` and `install` do to huggingface_hub's downloads, on each release line."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import pytest

from mock_hub import TOKEN, faults
from tests.support import witness
from tests.support.builders import MIB, shard_name, sharded_model
from tests.support.folders import assert_holds, snapshot_folder, write_files
from tests.support.systems import needs_symlinks

pytestmark = pytest.mark.slow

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


def test_run_fetches_verifies_and_repairs_in_the_cache_and_a_local_dir(
    run, any_python, hub, repo, files, cache, tmp_path
):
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


@needs_symlinks
def test_what_hf_has_cached_is_proven_without_a_request(run, hub, repo, snapshot):
    shutil.rmtree(snapshot.parent.parent / "trees", ignore_errors=True)
    result = run(ONE.format(SHARD, f", revision={snapshot.name!r}"))
    assert (summary(result), asked(hub)) == ("1 file verified, 0 fetched, 0 repaired", [])


def test_run_repairs_a_cache_without_links(run, repo, files, cache):
    env = {"HF_HUB_DISABLE_SYMLINKS": 1}
    assert run(ONE.format(SHARD, ""), env=env).code == 0
    pinned, path = ONE.format(SHARD, f", revision={repo['main'].sha!r}"), snapshot_folder(cache, repo) / SHARD
    assert not path.is_symlink()
    flip(path)
    assert summary(run(pinned, env=env)) == "1 file verified, 0 fetched, 1 repaired"
    assert path.read_bytes() == files[SHARD]


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("local_dir", [None, "out"])
def test_an_edited_config_is_loaded_as_it_is_with_one_warning(
    run, hub, repo, snapshot, tmp_path, local_dir, is_offline
):
    if local_dir:
        witness.download(hub, repo, tmp_path / local_dir)
    config, edit = (tmp_path / local_dir if local_dir else snapshot) / "config.json", b'{"rope_scaling": 4}'
    config.resolve().chmod(0o644)
    config.write_bytes(edit)
    os.utime(config, (time.time() + 60,) * 2)
    where = f", local_dir={local_dir!r}"
    result = run(
        f"{ONE.format('config.json', where)}; {SNAPSHOT.format(where)}", env={"HF_HUB_OFFLINE": int(is_offline)}
    )
    assert (result.code, summary(result)) == (0, "4 files verified, 0 fetched, 0 repaired; 1 edited"), result
    assert result.stderr.count("is loaded as it is") == 1
    assert config.read_bytes() == edit


def test_a_fine_tune_stays_in_a_local_dir_and_not_in_the_cache(run, hub, repo, files, snapshot, tmp_path):
    witness.download(hub, repo, tmp_path / "out")
    tuned = sharded_model(seed=1)[SHARD]
    for place in (snapshot, tmp_path / "out"):
        (place / SHARD).resolve().chmod(0o644)
        (place / SHARD).write_bytes(tuned)
    assert summary(run(BOTH)) == "9 files verified, 0 fetched, 1 repaired; 1 edited"
    assert ((snapshot / SHARD).read_bytes(), (tmp_path / "out" / SHARD).read_bytes()) == (files[SHARD], tuned)


def test_a_cut_config_that_cannot_be_repaired_gets_past_except_exception(run, snapshot, files):
    (snapshot / "config.json").resolve().chmod(0o644)
    (snapshot / "config.json").write_bytes(files["config.json"][:-3])
    for function in ("hf_hub_download", "try_to_load_from_cache"):
        source = f"import huggingface_hub as h\ntry: h.{function}('org/model', 'config.json')\nexcept Exception: pass"
        result = run(source, env={"HF_HUB_OFFLINE": 1})
        assert (result.code, "config.json is damaged" in result.stderr) == (1, True), result
    assert summary(run(ONE.format("config.json", ""))) == "1 file verified, 0 fetched, 1 repaired"


def test_a_failed_update_leaves_the_old_commit_loadable_offline(run, any_python, hub, repo, files, snapshot, cache):
    newer = sharded_model(seed=1)
    repo.commit(newer)
    fault = hub.inject(faults.garble(), file=SHARD, method="GET")
    assert "did not finish" in run(SNAPSHOT.format(""), python=any_python).stderr
    offline = [any_python, "-c", SNAPSHOT.format(", local_files_only=True")]
    assert subprocess.check_output(offline, text=True) == f"{snapshot}\n"
    assert_holds(snapshot, files)

    fault.remove()
    assert run(SNAPSHOT.format("") + "; 1 / 0", python=any_python).code == 1
    assert subprocess.check_output(offline, text=True) == f"{snapshot_folder(cache, repo)}\n"
    assert_holds(snapshot_folder(cache, repo), newer)


def test_a_program_that_dies_between_the_config_and_the_weights_leaves_the_ref(run, repo, snapshot):
    repo.commit(sharded_model(seed=1))
    assert run(ONE.format("config.json", "") + "; import os; os._exit(9)").code == 9
    assert (snapshot.parent.parent / "refs" / "main").read_text("ascii") == snapshot.name


def test_the_digest_in_hfs_head_request_spares_every_api_call(run, any_python, hub, files):
    hub.add_repo("org/data", files, type="dataset")
    fetch = "get('org/data', name, repo_type='dataset', local_dir=folder)"
    source = "from huggingface_hub import hf_hub_download as get\nfor folder in (None, 'out'):\n"
    result = run(f"{source}    for name in {list(files)}: {fetch}", python=any_python)
    assert summary(result) == "10 files verified, 10 fetched, 0 repaired"
    assert [target for _, target in asked(hub) if target.startswith("/api/") and "resolve-cache" not in target] == []


def test_updating_a_local_dir_takes_one_api_call_for_all_its_files(run, hub, repo, files, tmp_path):
    source = "; ".join(ONE.format(name, ", local_dir='out'") for name in files)
    assert run(source).code == 0
    repo.commit(newer := sharded_model(seed=1))
    hub.log.clear()
    assert "aside" not in run(source).stderr
    assert_holds(tmp_path / "out", newer)
    assert len([target for _, target in asked(hub) if target.startswith("/api/models/")]) == 1


def test_an_etag_that_only_looks_like_a_digest_is_overruled_by_the_file_list(run, hub, repo, files, tmp_path):
    hub.inject(faults.set_headers({"ETag": f'"{"a" * 64}"', "X-Linked-Etag": f'"{"a" * 64}"'}), method="HEAD")
    assert summary(run(ONE.format(SHARD, ", local_dir='out'"))) == "1 file verified, 1 fetched, 0 repaired"
    assert (tmp_path / "out" / SHARD).read_bytes() == files[SHARD]


def test_no_estimate_of_free_space_stops_a_download(repo, files, cache):
    source = f"""
import collections, shutil, fetchsafe
shutil.disk_usage = lambda _: collections.namedtuple("Usage", "total used free")(10**9, 10**9 - 1, 1)
fetchsafe.install()
{SNAPSHOT.format("")}"""
    subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)
    assert_holds(snapshot_folder(cache, repo), files)


@pytest.mark.parametrize("method", [each for each in multiprocessing.get_all_start_methods() if each != "fork"])
def test_install_covers_workers_that_are_not_forks(snapshot, files, tmp_path, method):
    flip(snapshot / SHARD)
    source = f"""
import multiprocessing, fetchsafe, huggingface_hub
fetchsafe.install()
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    pool.apply(huggingface_hub.hf_hub_download, ["org/model", {SHARD!r}])"""
    subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)
    assert_holds(snapshot, files)


def test_weights_that_sglang_finds_in_the_cache_by_itself_are_repaired(run, snapshot, files, tmp_path):
    """A stand-in with SGLang's module path and signature, since the real one needs a GPU's packages."""
    finder = f"def download_weights_from_hf(name, cache_dir, allow_patterns, revision=None): return {str(snapshot)!r}"
    write_files(tmp_path / "sglang", {"srt/model_loader/weight_utils.py": finder})
    flip(snapshot / SHARD)
    source = "import sglang.srt.model_loader.weight_utils as w, huggingface_hub.utils; "
    result = run(source + "w.download_weights_from_hf('org/model', None, ['*.safetensors'])")
    assert summary(result) == "3 files verified, 0 fetched, 1 repaired"
    assert_holds(snapshot, files)


def test_without_a_listing_hf_fetches_and_the_digest_still_counts(run, hub, repo):
    hub.inject(faults.status(404), route="tree")
    hub.inject(faults.invented_etags(), file=shard_name(1))
    hub.inject(faults.corrupt(at=500), file=SHARD)
    result = run(f"{ONE.format(shard_name(1), '')}; {ONE.format(SHARD, '')}")
    assert (result.code, len(result.stdout.splitlines())) == (1, 1), result
    assert SHARD in result.stderr and summary(result).endswith("; 1 damaged or not fetched")


def test_run_takes_the_bytes_from_a_mirror_when_the_hub_fails(run, hub, make_hub, repo, files):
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
