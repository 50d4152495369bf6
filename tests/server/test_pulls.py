"""`serve --pull`: what it fetches, what that costs the Hub, and what it says when the Hub fails."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import fetchsafe
from fetchsafe.server import pulls, upstream
from mock_hub import TOKEN, faults
from tests.support.builders import KIB, MIB, random_bytes, shard_name
from tests.support.folders import assert_holds, repo_folder, snapshot_folder
from tests.support.process import wait_until
from tests.support.systems import needs_symlinks

SHARD = shard_name(1, 2)
RESOLVE, API = "/org/model/resolve/main/", "/api/models/org/model"
ABSENT = ("EntryNotFound", "RevisionNotFound", "RepoNotFound")
HF = {"User-Agent": "unknown/None; hf_hub/1.0.0; python/3.11"}


@pytest.fixture
def forgetful(monkeypatch):
    """Each request asks the Hub for its branch."""
    monkeypatch.setattr(upstream, "REMEMBERED_FOR", 0)
    monkeypatch.setattr(upstream, "ASK_AGAIN_AFTER_OUTAGE", 0)


def test_a_client_gets_a_repo_through_it_and_the_cache_is_a_standard_one(hub, repo, files, store, cold, serve, folder):
    fetchsafe.get(repo.id, local_dir=folder, endpoint=cold.url)
    cold.http.get(RESOLVE + "sub.txt").raise_for_status()  # fetchsafe does not ask for an empty file
    assert_holds(folder, files)
    assert_holds(snapshot_folder(store, repo), files)
    assert hub.log.bytes_served() == sum(map(len, files.values()))
    assert len(hub.log.requests("revision")) == len(hub.log.requests("tree")) == 1
    assert fetchsafe.verify(repo.id, cache_dir=store, offline=True).status == "verified"
    assert serve().http.get(RESOLVE + SHARD).content == files[SHARD]


def test_heads_and_listings_fetch_no_file_and_write_nothing(hub, repo, files, store, cold):
    head, tree = cold.http.head(RESOLVE + SHARD), cold.http.get(f"{API}/tree/main?recursive=true")
    facts = [head.headers[name] for name in ("etag", "content-length", "x-repo-commit")]
    assert facts == [f'"{repo.blob(SHARD).sha256}"', str(len(files[SHARD])), repo.head]
    assert SHARD in tree.text and "xet" not in f"{tree.text} {head.headers}".lower()
    assert cold.http.get(f"{API}/refs").json()["branches"][0]["targetCommit"] == repo.head
    assert cold.http.head(RESOLVE + "vocab.txt").headers["x-repo-commit"] == repo.head
    assert not hub.log.requests("resolve") and not store.exists()


def test_many_clients_cost_one_download_which_goes_on_when_they_leave(hub, repo, files, cold):
    go = threading.Event()
    hub.inject(faults.stall(at=0.5, until=go), file=SHARD)

    def give_up(_):
        with pytest.raises(httpx.ReadTimeout):  # not even the headers come before the file is verified
            cold.http.get(RESOLVE + SHARD, timeout=0.3)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(give_up, range(20)))
    assert cold.http.get(RESOLVE + "config.json").content == files["config.json"]
    go.set()
    wait_until(lambda: len(cold.lines("pull")) == 2)
    assert cold.http.get(RESOLVE + SHARD).content == files[SHARD]
    assert hub.log.bytes_served(SHARD) == len(files[SHARD]) and len(hub.log.requests("revision")) == 1


def test_no_byte_of_a_wrong_file_is_sent(hub, repo, files, cold):
    hub.inject(faults.corrupt(at=5000))
    answer = cold.http.get(RESOLVE + SHARD, headers={"Range": "bytes=0-9"})
    assert answer.status_code == 502 and answer.headers["x-error-code"] not in ABSENT
    assert "result=failed" in cold.lines("pull")[0]
    hub.heal()
    assert cold.http.get(RESOLVE + SHARD).content == files[SHARD]


def test_a_damaged_file_is_mended_with_its_old_bytes(hub, store, cold):
    hub.add_repo("org/model", {"a.bin": (data := random_bytes(4 * MIB))})
    path = fetchsafe.get("org/model", "a.bin", cache_dir=store).path
    path.write_bytes(data[:9] + b"wrong" + data[14:])
    hub.log.clear()
    assert cold.http.get(RESOLVE + "a.bin").content == data == path.read_bytes()
    assert 0 < hub.log.bytes_served() <= MIB


def test_a_config_that_someone_has_edited_stays_but_one_that_was_pulled_is_restored(repo, files, store, cold):
    edited = fetchsafe.get(repo.id, "config.json", cache_dir=store).path
    cold.http.get(RESOLVE + "sub0")
    for path in (edited, edited.with_name("sub0")):
        path.write_bytes(b'{"mine": 1}')
    assert cold.http.get(RESOLVE + "config.json").status_code == 409 and edited.read_bytes() == b'{"mine": 1}'
    assert cold.log[0][1].endswith("--replace-changed")
    assert cold.http.get(RESOLVE + "sub0").content == files["sub0"]


def test_it_takes_bytes_from_a_mirror(hub, make_hub, repo, files, serve):
    mirror = make_hub(mirror_of=hub)
    hub.inject(faults.status(404), route="resolve")
    assert serve(pull=True, mirrors=[mirror.url]).http.get(RESOLVE + SHARD).content == files[SHARD]


def test_pulls_that_run_at_once_share_the_rate_limit(hub, serve):
    hub.add_repo("org/model", {f"{number}.bin": random_bytes(100 * KIB, number) for number in range(8)})
    served, began = serve(pull=True, limit_rate="1M"), time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda number: served.http.get(f"{RESOLVE}{number}.bin").is_success, range(8)))
    assert time.monotonic() - began > 0.6  # a busy machine can only make it longer


def test_a_branch_is_remembered_and_then_followed(hub, repo, files, store, cold, monkeypatch):
    monkeypatch.setattr(pulls, "REF_DELAY", 0)
    first, ref = repo.head, repo_folder(store, repo) / "refs" / "main"
    for name in ("config.json", SHARD):
        cold.http.get(RESOLVE + name)
    repo.commit({"config.json": b"{}"})
    assert cold.http.get(API).json()["sha"] == first == ref.read_text(encoding="ascii")

    later = time.monotonic() + upstream.REMEMBERED_FOR
    monkeypatch.setattr(upstream, "time", type("Clock", (), {"monotonic": lambda: later}))
    hub.log.clear()
    assert cold.http.get(RESOLVE + "config.json").content == b"{}"
    wait_until(lambda: ref.read_text(encoding="ascii") == repo.head)
    assert_holds(snapshot_folder(store, repo), {"config.json": b"{}", SHARD: files[SHARD]})
    assert cold.http.get(f"/org/model/resolve/{first}/config.json").content == files["config.json"]
    assert hub.log.bytes_served() == 2


def test_a_ref_does_not_move_to_a_snapshot_that_would_not_load(repo, filled, store, cold, monkeypatch):
    tried, move_refs = threading.Event(), pulls.Pulls._move_refs
    monkeypatch.setattr(pulls, "REF_DELAY", 0)
    monkeypatch.setattr(pulls.Pulls, "_move_refs", lambda *arguments: (move_refs(*arguments), tried.set()))
    repo.commit({"config.json": b"{}", SHARD: b"other weights"})
    assert cold.http.get(RESOLVE + "config.json").content == b"{}"
    assert tried.wait(60) and (repo_folder(store, repo) / "refs" / "main").read_text(encoding="ascii") == filled.name


def test_a_ref_does_not_leave_what_get_keeps_for_files_that_may_be_evicted(repo, filled, store, serve, monkeypatch):
    tried, move_refs = threading.Event(), pulls.Pulls._move_refs
    monkeypatch.setattr(pulls, "REF_DELAY", 0)
    monkeypatch.setattr(pulls.Pulls, "_move_refs", lambda *arguments: (move_refs(*arguments), tried.set()))
    repo.commit({SHARD: b"other weights"})
    assert serve(pull=True, max_size=10**9).http.get(RESOLVE + SHARD).content == b"other weights"
    assert tried.wait(60) and (repo_folder(store, repo) / "refs" / "main").read_text(encoding="ascii") == filled.name


def test_hf_gets_the_file_that_its_head_described_though_the_branch_moves(repo, cold, forgetful):
    head = cold.http.head(RESOLVE + "sub0", headers=HF, follow_redirects=True)
    repo.commit({"sub0": b"1"})
    assert (cold.http.get(head.url).content, cold.http.get(RESOLVE + "sub0").content) == (b"0", b"1")


@pytest.mark.parametrize("trouble", [faults.status(503), faults.status(429, retry_after=200), faults.hang_up()])
def test_the_last_answer_is_served_through_an_outage_and_a_restart(
    hub, repo, cold, serve, forgetful, monkeypatch, trouble
):
    monkeypatch.setattr(upstream, "WAIT_FOR_NEWS", 0.05)
    cold.http.get(RESOLVE + "sub0")
    rule = hub.inject(trouble)
    for served in (lambda: cold, lambda: serve(pull=True)):
        http = served().http
        assert http.get(RESOLVE + "sub0").content == b"0"
        assert http.head(RESOLVE + SHARD).status_code == http.get(f"{API}/tree/main").status_code == 200
    wait_until(lambda: rule.hits)


@pytest.mark.slow
@needs_symlinks
def test_an_outage_is_never_reported_as_an_absence(hub, repo, store, cold, cache):
    hub.add_repo("org/unlisted", {"a.txt": "a", "b.txt": "b"})
    root = fetchsafe.get("org/unlisted", "a.txt", cache_dir=store).path.parents[2]
    for saved in [*root.glob("trees/*"), *root.glob(".fetchsafe/records/*")]:
        saved.unlink()
    cold.http.get(API)
    hub.inject(faults.status(500))
    assert cold.http.get("/org/unlisted/resolve/main/a.txt").content == b"a"
    unlisted = ["/org/unlisted/resolve/main/b.txt", "/api/models/org/unlisted/tree/main"]
    for url in (RESOLVE + SHARD, "/org/new/resolve/main/a.txt", f"{API}/revision/v2", *unlisted):
        answer = cold.http.get(url)
        assert (answer.status_code, answer.headers["x-error-code"]) == (503, "UpstreamDown"), url


def test_only_the_hubs_own_word_makes_something_absent(hub, repo, cold):
    hub.inject(faults.status(404, error_code="EntryNotFound"), route="resolve")
    codes = {"/no/such/resolve/main/a": "RepoNotFound", f"{API}/revision/v9": "RevisionNotFound"}
    for url, code in (codes | {RESOLVE + "no": "EntryNotFound", RESOLVE + SHARD: "UpstreamFault"}).items():
        assert cold.http.get(url).headers["x-error-code"] == code


def test_the_token_is_used_only_for_the_listed_repos_and_no_clients_is_passed_on(hub, serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name in ("ours/a", "theirs/private"):
        hub.add_repo(name, {"a.bin": b"secret"}, private=True)
    hub.add_repo("theirs/gated", {"a.bin": b"secret"}, gated=True)
    served = serve(pull=True, token_for=["OURS/*"])
    for name, code in (("theirs/private", "RepoNotFound"), ("theirs/gated", "GatedRepo")):
        answer = served.http.get(f"/{name}/resolve/main/a.bin", headers={"Authorization": f"Bearer {TOKEN}"})
        assert answer.headers["x-error-code"] == code
    assert not hub.log.authorized("hub") and served.log[0][1].endswith("--use-token-for theirs/gated")
    assert served.http.get("/ours/a/resolve/main/a.bin").content == b"secret"


def test_a_private_repo_that_is_in_the_cache_is_served_without_the_token(hub, repo, store, cold):
    repo.private = True
    fetchsafe.get(repo.id, cache_dir=store, token=TOKEN)
    assert cold.http.get(RESOLVE + "sub0").content == b"0"


def test_a_repo_from_an_in_house_endpoint_is_not_named_to_the_hub(hub, make_hub, store, cold):
    in_house = make_hub()
    in_house.add_repo("org/model", {"a.txt": "ours", "b.txt": "ours too"}, private=True)
    hub.add_repo("org/model", {"a.txt": "a namesake"})
    fetchsafe.get("org/model", "a.txt", cache_dir=store, endpoint=in_house.url, token=TOKEN)
    assert cold.http.get(RESOLVE + "a.txt").content == b"ours"
    assert cold.http.get(RESOLVE + "b.txt").status_code == 403
    assert not hub.log.requests()


def test_no_request_makes_it_fetch_from_another_host(hub, make_hub, repo, cold):
    other = make_hub(mirror_of=hub)
    host = other.url.removeprefix("http://")
    for name in (f"http:%2F%2F{host}%2Forg/model", f"@{host}/model", "modelscope:%2F%2Forg/model", "org/model:Q8"):
        assert cold.http.get(f"/{name}/resolve/main/sub0").status_code == 404
    for revision in ("..%2F..%2Fx", f"http:%2F%2F{host}", "%20main"):
        assert cold.http.get(f"/org/model/resolve/{revision}/sub0").status_code == 404
    assert not hub.log.requests()
    assert cold.http.get(f"{RESOLVE}sub0?endpoint={other.url}", headers={"Host": host}).content == b"0"
    assert not other.log.requests()


def test_health_and_metrics(repo, files, cold):
    for name in (SHARD, SHARD, "no"):
        cold.http.get(RESOLVE + name)
    wait_until(lambda: len(cold.lines("download")) == 2)
    lines = (line.rsplit(" ", 1) for line in cold.http.get("/metrics").text.splitlines() if line[0] != "#")
    metrics = {name: float(value) for name, value in lines}
    assert metrics['fetchsafe_sent_bytes_total{key="-"}'] == 2 * len(files[SHARD])
    assert metrics["fetchsafe_pulled_bytes_total"] == len(files[SHARD])
    assert metrics['fetchsafe_refusals_total{code="EntryNotFound"}'] == 1
    assert metrics["fetchsafe_open_pulls"] == 0 and cold.http.get("/healthz").text == "OK"


def test_listing_the_digest_of_a_private_file_does_not_get_its_bytes(hub, store, serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    data = {f"{name}.bin": name.encode() for name in ("got", "pulled", "public")}
    hub.add_repo("ours/a", data, private=True)
    hub.add_repo("open/a", data)
    hub.add_repo("theirs/a", data)
    fetchsafe.get("ours/a", "got.bin", cache_dir=store)
    http = serve(pull=True, token_for=["ours/*"]).http
    assert http.get("/ours/a/resolve/main/pulled.bin").is_success
    assert http.get("/open/a/resolve/main/public.bin").is_success
    hub.inject(faults.status(404), route="resolve")
    assert [http.get(f"/theirs/a/resolve/main/{name}").status_code for name in data] == [502, 502, 200]


def test_a_wrong_name_costs_the_hub_one_request_for_a_while(hub, cold, monkeypatch):
    assert {cold.http.get(API).status_code for _ in range(5)} == {404} and len(hub.log.requests()) == 1
    hub.add_repo("org/model", {"a.txt": "a"})
    later = time.monotonic() + upstream.REFUSAL_REMEMBERED_FOR
    monkeypatch.setattr(upstream, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert cold.http.get(API).is_success


def test_past_its_limits_on_look_ups_and_pulls_it_serves_only_what_it_has(hub, repo, cold, forgetful, monkeypatch):
    cold.http.get(RESOLVE + "sub0")
    monkeypatch.setattr(upstream, "MOST_LOOK_UPS", 0)
    monkeypatch.setattr(pulls, "MOST_PULLS", 0)
    hub.log.clear()
    urls = RESOLVE + "sub0", RESOLVE + SHARD, "/api/models/org/other"
    assert [cold.http.get(url, headers=HF).status_code for url in urls] == [200, 429, 429] and not hub.log.requests()
