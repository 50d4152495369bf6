"""`serve --pull --max-size`: what is removed to make room, and what never is."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import xxhash

import fetchsafe
from fetchsafe.server import pulls
from mock_hub import faults
from tests.support.builders import INDEX, KIB, random_bytes, shard_name, sharded_model
from tests.support.folders import read_files, repo_folder, snapshot_folder
from tests.support.process import wait_until
from tests.support.systems import needs_symlinks

SIZE = 200 * KIB
TWO_FILES = 2 * SIZE + 50 * KIB


@pytest.fixture
def files():
    return {f"{name}.dat": random_bytes(SIZE, seed) for seed, name in enumerate("abcd")} | {"big.dat": bytes(3 * SIZE)}


@pytest.fixture
def get(repo, files):
    def get(served, *names):
        for name in names:
            assert served.http.get(f"/org/model/resolve/main/{name}.dat").content == files[f"{name}.dat"]
            wait_until(lambda: "fetchsafe_open_downloads 0.0" in served.http.get("/metrics").text)

    return get


@pytest.fixture
def here(store, repo):
    """The files in the snapshot, as letters. A dangling link raises."""
    return lambda: "".join(sorted(name[0] for name in read_files(snapshot_folder(store, repo))))


@pytest.mark.parametrize("without_links", ["0", "1"])
def test_the_least_recently_used_file_goes_also_after_a_restart(serve, get, here, store, monkeypatch, without_links):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", without_links)
    get(served := serve(pull=True, max_size=TWO_FILES), "a", "b", "a", "c")
    assert here() == "ac" and "file=b.dat" in served.lines("eviction")[0]
    get(served, "a")
    get(serve(pull=True, max_size=TWO_FILES), "d")
    assert here() == "ad"
    assert sum(path.lstat().st_size for path in store.rglob("*") if not path.is_dir()) <= TWO_FILES
    assert fetchsafe.verify("org/model", cache_dir=store, offline=True).status == "verified"


def test_a_file_that_cannot_fit_is_refused_before_anything_is_fetched_or_removed(hub, serve, get, here, cli):
    get(served := serve(pull=True, max_size=TWO_FILES), "a")
    hub.log.clear()
    answer = served.http.get("/org/model/resolve/main/big.dat")
    assert (answer.status_code, answer.headers["x-error-code"]) == (507, "NoRoom")
    assert "can make room for only" in cli("get", "org/model", "big.dat", "--endpoint", served.url).stderr
    assert here() == "a" and not hub.log.requests() and len(served.lines("refusal")) <= 3


def test_files_from_get_stay_even_if_the_server_pulled_them_first(serve, get, here, store):
    fetchsafe.get("org/model", "a.dat", cache_dir=store)
    get(served := serve(pull=True, max_size=TWO_FILES), "a", "b", "c")
    assert here() == "ac"
    fetchsafe.get("org/model", "c.dat", cache_dir=store)
    assert served.http.get("/org/model/resolve/main/d.dat").status_code == 507 and here() == "ac"


def test_a_pulled_file_that_someone_has_changed_stays(serve, get, here, store, repo):
    get(served := serve(pull=True, max_size=TWO_FILES), "a", "b")
    (changed := snapshot_folder(store, repo) / "a.dat").write_bytes(b"x" * SIZE)
    get(served, "c")
    assert here() == "ac" and changed.read_bytes() == b"x" * SIZE


def test_locked_files_stay_until_the_lock_drops_them(hub, serve, get, here, tmp_path, files):
    fetchsafe.lock("org/model", include="[ab].dat", lock=(lock := tmp_path / "lock"))
    other = hub.add_repo("org/other", {"c.dat": files["c.dat"]})
    get(served := serve(pull=True, max_size=TWO_FILES, lock=lock), "a", "b")
    assert served.http.get("/org/other/resolve/main/c.dat").status_code == 507
    lock.unlink()
    fetchsafe.lock("org/model", include="a.dat", lock=lock)
    assert served.http.get(f"/{other.id}/resolve/main/c.dat").content == files["c.dat"] and here() == "a"


def test_a_pull_waits_for_a_file_that_is_in_use(hub, serve, files, repo):
    go, served = threading.Event(), serve(pull=True, max_size=SIZE + 50 * KIB)
    stall = hub.inject(faults.stall(after=1000, until=go), file="a.dat")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(served.http.get, "/org/model/resolve/main/a.dat")
        wait_until(lambda: stall.hits)
        with pytest.raises(httpx.ReadTimeout):
            served.http.get("/org/model/resolve/main/b.dat", timeout=0.3)
        assert not hub.log.requests("resolve", "b.dat")
        go.set()
        assert first.result().content == files["a.dat"]
    assert served.http.get("/org/model/resolve/main/b.dat").content == files["b.dat"]


def test_the_partial_of_a_failed_pull_is_removed_like_a_file(hub, serve, get, store, repo):
    served = serve(pull=True, max_size=SIZE + 50 * KIB)
    hub.inject(faults.cut(at=0.9), file="a.dat")
    hub.inject(faults.status(500), route="content", file="a.dat", skip=1)
    assert served.http.get("/org/model/resolve/main/a.dat").status_code == 503
    assert list(repo_folder(store, repo).rglob("*.part"))
    get(served, "b")
    assert not list(repo_folder(store, repo).rglob("*.part"))


@needs_symlinks
def test_the_note_on_a_pulled_file_keeps_its_format(serve, get, here, store, repo):
    root = fetchsafe.get("org/model", "a.dat", cache_dir=store).path.parents[2]
    next(root.glob(".fetchsafe/records/*")).unlink()
    oid = repo.blob("a.dat").oid
    note = f'{{"version": 1, "home": "blobs/{oid}", "size": {SIZE}, "digest": "git-sha1:{oid}", "names": ["a.dat"]}}'
    (root / ".fetchsafe" / "pulled").mkdir()
    own_name = xxhash.xxh3_128_hexdigest(f"blobs/{oid}".encode()) + ".json"
    for name, text in {own_name: note, "cut.json": note[:40]}.items():
        (root / ".fetchsafe" / "pulled" / name).write_text(text, encoding="ascii")
    get(serve(pull=True, max_size=TWO_FILES), "b", "c")
    assert here() == "bc"


def test_an_absent_shard_of_a_pulled_model_is_no_damage_and_is_not_repaired(hub, serve, store, cli):
    repo, shards = hub.add_repo("org/model", sharded_model(3, SIZE)), [shard_name(n, 3) for n in (1, 2, 3)]
    served, here = serve(pull=True, max_size=SIZE + 50 * KIB), ["--cache-dir", store]
    for name in (*shards[:2], INDEX, "config.json"):
        served.http.get(f"/org/model/resolve/main/{name}").raise_for_status()
    assert served.lines("eviction")
    hub.log.clear()
    audit = cli("audit", *here, "--json")
    assert audit.code == 0 and [each["kind"] for each in audit.json["findings"]] == ["partly-pulled"]
    assert [cli("repair", *here).code, *(cli(verb, repo.id, *here).code for verb in ("verify", "repair"))] == [0, 3, 3]
    assert not hub.log.bytes_served() and "partly pulled  " in cli("audit", *here).stdout

    (snapshot_folder(store, repo) / shards[1]).write_bytes(b"")
    assert (cli("audit", *here).code, cli("repair", *here).code) == (1, 0)
    assert hub.log.bytes_served() == hub.log.bytes_served(shards[1])
    served.http.get(f"/org/model/resolve/main/{shards[2]}").raise_for_status()  # what was repaired can still go

    fetchsafe.get(repo.id, cache_dir=store)
    (link := snapshot_folder(store, repo) / shards[0]).resolve().unlink()
    link.unlink(missing_ok=True)
    assert cli("audit", *here).code == 1


def test_after_a_repo_is_removed_by_hand_only_what_is_pulled_again_may_go(serve, get, here, store, repo):
    get(served := serve(pull=True, max_size=TWO_FILES), "a", "b")
    shutil.rmtree(root := repo_folder(store, repo))
    fetchsafe.get("org/model", "a.dat", cache_dir=store)
    shutil.rmtree(root / ".fetchsafe")  # as if hf had fetched it
    get(served, "b", "c")
    assert here() == "ac"


@pytest.mark.parametrize(("trouble", "status"), [(faults.hang_up(), 503), (faults.status(403), 403)])
def test_nothing_is_evicted_for_a_file_that_cannot_be_had(hub, serve, get, here, monkeypatch, trouble, status):
    monkeypatch.setattr(pulls, "PROBED_FROM", SIZE)
    get(served := serve(pull=True, max_size=TWO_FILES), "a", "b")
    hub.inject(trouble)
    assert served.http.get("/org/model/resolve/main/c.dat").status_code == status and here() == "ab"
    hub.heal()
    hub.inject(faults.status(500), times=1)
    get(served, "c")
    assert here() == "bc"


def test_update_leaves_a_model_that_was_only_pulled(hub, repo, serve, get, store, cli):
    get(serve(pull=True), "a")
    repo.commit({"a.dat": b"new"})
    hub.log.clear()
    result = cli("update", "--all", "--cache-dir", store)
    assert result.code == 0 and "serve --pull" in result.stdout + result.stderr and not hub.log.bytes_served()
