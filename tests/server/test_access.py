"""Keys, `--allow` and `--lock`: who gets which repos, at which commits."""

import pytest

import fetchsafe
from fetchsafe.core.errors import UsageError
from mock_hub import TOKEN
from tests.support.builders import shard_name
from tests.support.folders import assert_holds

ANA, BO = "hf_" + "a" * 40, "hf_" + "b" * 40
SHARD = shard_name(1, 2)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def keys(tmp_path):
    text = f"# The team\r\nana\t{ANA}\r\n\r\n bo {BO}  org/model datasets/lab/*  # until May\r\n"
    (tmp_path / "keys").write_text(text, encoding="utf-8-sig", newline="")
    return tmp_path / "keys"


def test_a_key_opens_and_lists_only_its_repos(hub, serve, keys):
    repos = ["models/org/model", "models/lab/x", "datasets/lab/x", "datasets/org/model"]
    served = serve(pull=True, keys=keys)
    for kind, name in (repo.split("s/", 1) for repo in repos):
        added = hub.add_repo(name, {"a.txt": "a"}, type=kind)
        url = hub.file_url(added, "a.txt").replace(hub.url, served.url)
        assert served.http.get(url, headers=bearer(ANA)).content == b"a"
    assert [served.http.get(f"/api/{repo}", headers=bearer(BO)).status_code for repo in repos] == [200, 403, 200, 200]
    for route in ("tree/main", "refs", "auth-check", "commits/main", "revision/main"):
        assert served.http.get(f"/api/models/LAB/x/{route}", headers=bearer(BO)).status_code == 403
    assert served.http.get("/lab/x/resolve/main/a.txt", headers=bearer(BO)).status_code == 403

    def listed(query, key):
        return [item["id"] for item in served.http.get(f"/api/{query}", headers=bearer(key)).json()]

    assert (listed("models", ANA), listed("models", BO)) == (["lab/x", "org/model"], ["org/model"])
    assert listed("datasets?author=lab", BO) == listed("datasets?search=X", BO) == ["lab/x"]
    assert " key=ana " in served.lines("pull")[0] and " key=bo " in served.lines("refusal")[0]
    assert not hub.log.authorized("hub") and not any(ANA in line or BO in line for line in served.events)


def test_only_the_health_check_needs_no_key(serve, keys):
    served = serve(keys=keys)
    assert [served.http.get(path).status_code for path in ("/healthz", "/metrics", "/api/models")] == [200, 401, 401]


def test_a_route_that_it_lacks_is_not_logged_as_a_wrong_key(serve, keys):
    assert serve(keys=keys).http.get("/api/agent-harnesses").headers["x-error-code"] == "NoRoute"


def test_allow_limits_what_is_served_and_what_is_pulled(hub, repo, filled, serve):
    hub.add_repo("lab/x", {"a.txt": "a"})
    served = serve(pull=True, allow=["lab/*"])
    hub.log.clear()
    assert {served.http.get(f"/api/models/{name}").status_code for name in ("org/model", "org/other")} == {403}
    assert not hub.log.requests() and served.http.get("/api/models").json() == []
    assert served.http.get("/lab/x/resolve/main/a.txt").content == b"a"


def test_the_key_file_is_read_again_and_a_mistake_in_it_admits_no_one_more(serve, keys):
    def admitted():
        return [key for key in (ANA, BO) if served.http.get("/api/models", headers=bearer(key)).is_success]

    served = serve(keys=keys)
    assert admitted() == [ANA, BO]
    keys.write_text(f"bo {BO}", encoding="ascii")
    assert admitted() == [BO] and not served.log
    keys.write_text(f"ana {ANA}\nbo {BO} org/a,org/b", encoding="ascii")
    assert admitted() == [ANA] and "line 2" in served.log[0][0]
    keys.unlink()
    assert admitted() == []


@pytest.mark.parametrize("text", [f"{ANA} {BO}", f"{ANA} org/*", f"a {ANA}\nb {ANA}", "a short", "# no one", ""])
def test_a_wrong_key_file_is_refused_without_being_quoted(serve, keys, text):
    keys.write_text(text, encoding="ascii")
    with pytest.raises(UsageError) as caught:
        serve(keys=keys)
    assert ANA not in caught.value.message and BO not in caught.value.message


def test_a_name_in_a_request_cannot_forge_a_line_of_the_log(served):
    served.http.get('/org/model/resolve/main/a%0A2026%20download%20key=ana%20"')
    [line] = served.events
    assert "\n" not in line and r'path="/org/model/resolve/main/a\n2026 download key=ana \""' in line


@pytest.fixture
def lock(repo, tmp_path):
    """Of a tag, and without one shard. The branch has moved on since."""
    repo.tag("v1", repo.head)
    fetchsafe.lock(repo.id, revision="v1", exclude=SHARD, lock=tmp_path / "lock")
    repo.commit({"sub0": b"1"})
    return tmp_path / "lock"


@pytest.mark.parametrize("pull", [False, True])
def test_a_locked_selection_is_the_whole_repo_whatever_the_refs_say(hub, repo, files, lock, store, serve, cache, pull):
    if not pull:
        fetchsafe.get(repo.id, cache_dir=store)
        fetchsafe.get(repo.id, lock=lock, cache_dir=store)
    hub.log.clear()
    served, commit = serve(lock=lock, pull=pull), repo["v1"].sha
    for revision in ("main", "v1", commit):
        assert served.http.get(f"/ORG/model/resolve/{revision}/sub0").content == b"0"
    assert served.http.get(f"/org/model/resolve/{repo.head}/sub0").status_code == 404
    unlocked = served.http.get(f"/org/model/resolve/main/{SHARD}")
    assert unlocked.status_code == 404 and "x-repo-commit" not in unlocked.headers
    assert {each["targetCommit"] for each in served.http.get("/api/models/org/model/refs").json()["branches"]} == {
        commit
    }

    snapshot = fetchsafe.get(repo.id, endpoint=served.url, allow_broken_upstream=True).path
    assert_holds(snapshot, {name: data for name, data in files.items() if name != SHARD})
    assert not list(cache.glob("*/trees/*"))
    assert not hub.log.requests("revision") and bool(hub.log.requests()) == pull


def test_a_changed_lock_is_followed_and_a_broken_one_is_not(repo, lock, serve):
    served = serve(lock=lock, pull=True)
    lock.write_text("<<<<<<< ours", encoding="ascii")
    assert served.http.get("/org/model/resolve/main/sub0").content == b"0" and "merge conflict" in served.log[0][0]
    lock.unlink()
    fetchsafe.lock(repo.id, lock=lock)
    assert served.http.get("/org/model/resolve/main/sub0").content == b"1"


@pytest.mark.parametrize(
    ("private", "token_for", "statuses"),
    [(True, "*", [200, 403]), (True, "org/*", [403, 403]), (False, "org/*", [200, 200])],
)
def test_a_former_name_does_not_open_a_private_repo(hub, repo, serve, keys, monkeypatch, private, token_for, statuses):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    repo.private = private
    hub.rename_repo(repo, "lab/secret")
    http = serve(pull=True, keys=keys, token_for=[token_for]).http
    answers = [http.get("/org/model/resolve/main/sub0", headers=bearer(key)) for key in (ANA, BO)]
    assert [answer.status_code for answer in answers] == statuses and "secret" not in answers[1].text
