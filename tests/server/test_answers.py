"""What the server answers, request by request."""

import contextlib
import http.client
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import pytest

import fetchsafe
from fetchsafe.server import clients, proofs
from fetchsafe.server import files as file_answers
from tests.support.builders import MIB, random_bytes, shard_name
from tests.support.folders import assert_holds, repo_folder
from tests.support.hints import words_of
from tests.support.process import wait_until
from tests.support.systems import needs_symlinks, not_on_windows

SHARD = shard_name(1, 2)
RESOLVE, API = "/org/model/resolve/main/", "/api/models/org/model"


def flip(path, at=5000):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def forget_listings(store, repo):
    for name in ("trees", ".fetchsafe"):
        shutil.rmtree(repo_folder(store, repo) / name)


def connect(served):
    return contextlib.closing(http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=60))


@pytest.fixture
def held_hashing(monkeypatch):
    """Weights are hashed only once `go` is set."""
    go, begun, real = threading.Event(), [], proofs.hash_file

    def hash_file(path, digest, *rest):
        if digest.is_lfs:
            begun.append(path)
            go.wait(60)
        return real(path, digest, *rest)

    monkeypatch.setattr(proofs, "hash_file", hash_file)
    yield go, begun
    go.set()


def test_fetchsafe_takes_it_as_its_endpoint_and_the_hub_is_not_asked(hub, files, filled, served, folder):
    hub.log.clear()
    fetchsafe.get("ORG/Model", local_dir=folder, endpoint=served.url)
    assert_holds(folder, files)
    assert not hub.log.requests()


@pytest.mark.parametrize(
    ("asked", "part"),
    [("0-9", slice(10)), ("7-", slice(7, None)), ("-5", slice(-5, None)), ("9-99999999", slice(9, None))],
)
def test_serve_answers_a_range_with_exactly_those_bytes(files, filled, served, asked, part):
    answer, size = served.http.get(RESOLVE + SHARD, headers={"Range": f"bytes={asked}"}), len(files[SHARD])
    start, end, _ = part.indices(size)
    assert (answer.status_code, answer.headers["content-range"]) == (206, f"bytes {start}-{end - 1}/{size}")
    assert answer.content == files[SHARD][part]


@pytest.mark.parametrize(("asked", "status"), [("99999999-", 416), ("0-1,5-6", 400), ("9-2", 400), ("x", 400)])
def test_serve_refuses_a_malformed_or_unsatisfiable_range(filled, served, asked, status):
    assert served.http.get(RESOLVE + SHARD, headers={"Range": f"bytes={asked}"}).status_code == status


def test_a_range_of_another_version_is_answered_with_the_whole_file(repo, files, filled, served):
    for etag, status, body in ((repo.blob(SHARD).sha256, 206, files[SHARD][9:]), ("0" * 64, 200, files[SHARD])):
        answer = served.http.get(RESOLVE + SHARD, headers={"Range": "bytes=9-", "If-Range": f'"{etag}"'})
        assert (answer.status_code, answer.content) == (status, body)


def test_listings_are_compact_and_name_the_last_commit_if_asked(repo, filled, served):
    plain = served.http.get(f"{API}/tree/main").text
    assert '"type":"file"' in plain and "lastCommit" not in plain
    tree = served.http.get(f"{API}/tree/main?expand=true").json()
    described = served.http.post(f"{API}/paths-info/main", json={"paths": [SHARD], "expand": True}).json()
    assert {item["lastCommit"]["id"] for item in tree + described} == {repo.head} and described


def test_large_bodies_past_the_limit_wait_their_turn(hub, store, serve, monkeypatch):
    hub.add_repo("org/big", {"big.bin": bytes(24 * MIB)})
    fetchsafe.get("org/big", cache_dir=store)
    monkeypatch.setattr(file_answers, "MOST_SENDING", 1)
    served, url = serve(), "/org/big/resolve/main/big.bin"
    with served.http.stream("GET", url):
        with pytest.raises(httpx.ReadTimeout):
            served.http.get(url, timeout=0.2)
        assert served.http.get(url, headers={"Range": "bytes=0-9"}).status_code == 206
    assert len(served.http.get(url).content) == 24 * MIB


def test_pages_add_up_to_the_hubs_listing(repo, filled, served):
    url, items = f"{API}/tree/main?recursive=true&limit=3", []
    while url:
        answer = served.http.get(url)
        assert len(answer.json()) <= 3
        items, url = items + answer.json(), answer.links.get("next", {}).get("url")

    def facts(item):
        return item["path"], *([item["oid"], item["size"], item.get("lfs")] if item["type"] == "file" else [])

    assert sorted(map(facts, items)) == sorted(map(facts, repo["main"].tree))
    assert not any("xetHash" in item for item in items)


def test_serve_lists_folders_refs_and_single_paths(repo, filled, served):
    def paths(answer):
        return [item["path"] for item in answer.json()]

    odd = "sub/a b+%20é#.txt"
    assert paths(served.http.get(f"{API}/tree/main/sub")) == [odd, "sub/deep"]
    assert paths(served.http.get(f"{API}/tree/main/sub?recursive=True")) == [odd, "sub/deep", "sub/deep/x.txt"]
    assert paths(served.http.get(f"{API}/tree/main/sub%2Fdeep")) == ["sub/deep/x.txt"]
    assert served.http.get(f"{API}/tree/main/no").headers["x-error-code"] == "EntryNotFound"
    for body in ("data", "json"):
        answer = served.http.post(f"{API}/paths-info/main", **{body: {"paths": [odd, "no", "sub"]}})
        assert paths(answer) == [odd, "sub"]
    [branch] = served.http.get(f"{API}/refs").json()["branches"]
    assert (branch["name"], branch["targetCommit"]) == ("main", repo["main"].sha)


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "model"), ("squad", "dataset"), ("org/app", "space")])
def test_serve_finds_repos_by_each_form_of_id_and_revision(hub, store, served, folder, name, kind):
    hub.add_repo(name, {"a.txt": "a"}, type=kind).commit({"a.txt": "proposed"}, branch="refs/pr/1")
    fetchsafe.get(name, repo_type=kind, revision="refs/pr/1", cache_dir=store)
    fetchsafe.get(name, repo_type=kind, revision="refs/pr/1", endpoint=served.url, local_dir=folder)
    assert_holds(folder, {"a.txt": "proposed"})


def test_only_what_the_repo_lacks_is_said_to_be_absent_from_the_commit(repo, store, served):
    fetchsafe.get(repo.id, "config.json", cache_dir=store)
    assert served.http.head(RESOLVE + "vocab.txt").headers["x-repo-commit"] == repo["main"].sha
    lacking = served.http.head(RESOLVE + SHARD)
    assert lacking.status_code == 404 and "x-repo-commit" not in lacking.headers
    forget_listings(store, repo)
    assert "x-repo-commit" not in served.http.head(RESOLVE + "vocab.txt").headers


def test_the_logged_commands_mend_each_lack_while_it_runs(repo, files, store, served, cli):
    def mend(url):
        assert served.http.get(url).is_error
        assert cli(*words_of(served.log.pop()[1])[1:]).code == 0
        return served.http.get(url).raise_for_status()

    snapshot = fetchsafe.get(repo.id, "config.json", cache_dir=store).path.parent
    assert mend(RESOLVE + SHARD).content == files[SHARD]
    flip(snapshot / SHARD)
    assert mend(RESOLVE + SHARD).content == files[SHARD]
    forget_listings(store, repo)
    assert mend(f"{API}/tree/main").json()


@pytest.mark.parametrize("is_listed", [True, pytest.param(False, marks=needs_symlinks)])
@pytest.mark.parametrize("damage", [flip, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_file_is_not_served(repo, files, store, filled, served, damage, is_listed):
    if not is_listed:
        forget_listings(store, repo)
    assert served.http.get(RESOLVE + SHARD).content == files[SHARD]
    damage(filled / SHARD)
    for method in ("HEAD", "GET"):
        answer = served.http.request(method, RESOLVE + SHARD, headers={"Range": "bytes=0-9"})
        assert answer.status_code == 409 and "x-repo-commit" not in answer.headers
    [(message, hint)] = served.log
    assert SHARD in message and hint.startswith("fetchsafe repair ")


def test_a_file_that_changes_while_it_is_sent_never_arrives_whole(hub, store, served):
    hub.add_repo("org/big", {"big.bin": random_bytes(MIB) * 48})
    path = fetchsafe.get("org/big", "big.bin", cache_dir=store).path
    with served.http.stream("GET", "/org/big/resolve/main/big.bin") as answer:
        flip(path, 47 * MIB)
        with pytest.raises(httpx.TransportError):
            answer.read()


@not_on_windows("Windows cannot replace an open file")
def test_a_file_that_is_swapped_while_it_is_hashed_is_looked_at_again(files, filled, served, held_hashing):
    (go, begun), blob = held_hashing, (filled / SHARD).resolve()
    flip(blob)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(served.http.get, RESOLVE + SHARD, follow_redirects=True)
        wait_until(lambda: begun)
        (good := blob.with_name("good")).write_bytes(files[SHARD])
        good.replace(blob)
        go.set()
        assert answer.result().content == files[SHARD]


def test_clients_share_one_hash_and_each_is_kept_waiting_as_it_can_bear(
    files, filled, served, held_hashing, monkeypatch
):
    def statuses(agent, seconds=60):
        until = time.monotonic() + seconds
        with connect(served) as connection:
            connection.request("GET", RESOLVE + SHARD, headers={"User-Agent": agent})
            with connection.sock.makefile("rb") as raw:
                while time.monotonic() < until:
                    yield (status := raw.readline().split()[1])
                    if status != b"100" or not raw.readline():
                        return

    go, begun = held_hashing
    monkeypatch.setattr(clients, "INTERIM_GAP", 0.005)
    monkeypatch.setattr(clients, "REDIRECT_AFTER", 0.15)
    assert list(statuses("node")) == [b"307"]
    assert set(statuses("fetchsafe/1.0")) == {b"100", b"307"}
    assert set(statuses("unknown/None; hf_hub/1.0.0; python/3.11", 0.5)) == {b"100"}
    assert served.http.get(RESOLVE + "config.json", follow_redirects=True).content == files["config.json"]
    monkeypatch.undo()
    go.set()
    assert served.http.get(RESOLVE + SHARD).content == files[SHARD]
    assert len(begun) == 1


def test_requests_past_the_limit_are_refused_until_others_end(filled, served, held_hashing, monkeypatch):
    go, begun = held_hashing
    monkeypatch.setattr(file_answers, "MOST_REQUESTS", 1)
    with connect(served) as first:
        first.request("HEAD", RESOLVE + SHARD)
        wait_until(lambda: begun)
        busy = served.http.get(RESOLVE + "sub0")
        assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
        assert served.http.get(API).status_code == 200  # huggingface_hub would not ask for that again
        go.set()
        assert first.getresponse().status == 200
    wait_until(lambda: served.http.get(RESOLVE + "sub0").status_code == 200)


def test_serve_refuses_requests_that_are_too_large_or_malformed(filled, served):
    post = f"{API}/paths-info/main"
    assert served.http.post(post, json={"paths": ["a"] * 1001}).status_code == 400
    assert served.http.post(post, data={"paths": "a" * MIB}).status_code == 413
    assert served.http.post(post, content="[" * 10**5, headers={"Content-Type": "application/json"}).status_code == 400
    assert served.http.get(f"{API}/tree/main?cursor=-1").status_code == 400
    assert served.http.get(RESOLVE + "a" * 17_000).status_code == 400
    assert served.http.get(API, headers={f"X-{number}": "1" for number in range(70)}).status_code == 400
    assert served.http.put(RESOLVE + "config.json", content=b"{}").status_code == 405
    assert not served.log


def test_no_name_leads_out_of_the_cache(repo, store, filled, served, tmp_path):
    forget_listings(store, repo)
    (tmp_path / "private").write_text(secret := repo["main"].sha, encoding="ascii")
    up = "../../../../private"
    targets = [
        RESOLVE + name for name in (up, quote(up, safe=""), f"{tmp_path}/private", "..%5Cx", "%00", "%ff", "%0d%0a")
    ]
    targets += [f"{API}/revision/..%2F..%2F..%2Fprivate", "/api/models/..%2F../x", f"{API}/revision/%00"]
    for target in targets:
        with connect(served) as connection:
            connection.request("GET", target)
            answer = connection.getresponse()
            assert answer.status in (400, 404) and secret not in answer.read().decode(), target


@pytest.mark.parametrize("link_is_blob", [True, False])
def test_no_link_leads_out_of_the_cache(filled, served, tmp_path, link_is_blob):
    link = (filled / SHARD).resolve() if link_is_blob else filled / SHARD
    shutil.copy(link, tmp_path / "outside")
    link.unlink()
    link.symlink_to(tmp_path / "outside")
    assert served.http.get(RESOLVE + SHARD).status_code == 409


def test_serve_without_a_key_answers_only_requests_to_localhost(filled, served):
    for host, status in {"localhost:1": 200, "[::1]:1": 200, "page.example": 403}.items():
        assert served.http.get(API, headers={"Host": host}).status_code == status
