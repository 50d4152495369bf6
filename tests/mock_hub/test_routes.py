import hashlib
import sys

import pytest

from mock_hub import TOKEN, TOKEN_WITHOUT_ACCESS, Virtual
from tests.support.builders import MIB, random_bytes
from tests.support.folders import write_files
from tests.support.process import Command, wait_until
from tests.support.raw_http import ask, location, opened, span

WEIGHTS = random_bytes(5000)
FILES = {"hello.txt": b"hello\n", "sub/model.bin": WEIGHTS}


def test_the_tree_lists_folders_and_the_digests_git_would(hub):
    hub.add_repo("org/model", FILES)

    folder, plain, lfs = ask(f"{hub.url}/api/models/org/model/tree/main?recursive=true").json

    assert (folder["type"], folder["path"]) == ("directory", "sub")
    assert plain["oid"] == "ce013625030ba8dba906f756967f9e9ca394464a"
    assert lfs["lfs"]["oid"] == hashlib.sha256(WEIGHTS).hexdigest() != lfs["xetHash"]


@pytest.mark.parametrize(("tail", "paths"), [("", ["sub", "hello.txt"]), ("/sub", ["sub/model.bin"])])
def test_a_tree_that_is_not_recursive_lists_one_level(hub, tail, paths):
    hub.add_repo("org/model", FILES)
    assert [entry["path"] for entry in ask(f"{hub.url}/api/models/org/model/tree/main{tail}").json] == paths


def test_a_plain_file_redirects_within_the_origin(hub):
    repo = hub.add_repo("org/space", FILES, type="space")
    url = hub.file_url(repo, "hello.txt")

    answer = ask(url)

    assert answer.status == 307
    assert answer.headers["Location"].startswith(f"/api/resolve-cache/spaces/org/space/{repo.head}/hello.txt")
    assert ask(location(url)).body == b"hello\n"


def test_an_lfs_file_redirects_to_a_signed_url(hub):
    repo = hub.add_repo("org/model", FILES)

    answer = ask(hub.file_url(repo, "sub/model.bin"), method="HEAD")

    signed = answer.headers["Location"]
    assert (answer.status, answer.headers["X-Linked-Size"], answer.headers["X-Repo-Commit"]) == (302, "5000", repo.head)
    assert signed.startswith(hub.cdn_url)
    assert ask(signed).headers["ETag"] != answer.headers["X-Linked-Etag"]
    assert ask(signed.replace("%27", "'")).status == 403


@pytest.mark.parametrize(
    ("asked", "status", "body"),
    [("10-19", 206, WEIGHTS[10:20]), ("4990-", 206, WEIGHTS[4990:]), ("-5", 206, WEIGHTS[-5:]), ("5000-", 416, b"")],
    ids=["closed", "open", "suffix", "past the end"],
)
def test_a_range_request_gets_its_status_and_bytes(hub, asked, status, body):
    repo = hub.add_repo("org/model", FILES)
    answer = ask(location(hub.file_url(repo, "sub/model.bin")), {"Range": f"bytes={asked}"})
    assert (answer.status, answer.body) == (status, body)


def test_each_revision_keeps_its_files(hub):
    repo = hub.add_repo("legacy", {"a": b"first"})
    first = repo.head
    repo.tag("v1")
    repo.commit({"a": b"proposed"}, branch="refs/pr/1")
    repo.commit({"a": None})

    answers = [ask(hub.file_url(repo, "a", revision)) for revision in (first, "v1", "refs/pr/1", "main", "nowhere")]

    assert [answer.body for answer in answers[:3]] == [b"first", b"first", b"proposed"]
    assert [answer.headers["X-Error-Code"] for answer in answers[3:]] == ["EntryNotFound", "RevisionNotFound"]


@pytest.mark.parametrize(
    ("kind", "token", "status", "code"),
    [
        ("private", None, 401, None),
        ("private", TOKEN_WITHOUT_ACCESS, 404, "RepoNotFound"),
        ("private", "hf_unknown", 401, None),
        ("private", TOKEN, 200, None),
        ("gated", None, 401, "GatedRepo"),
        ("gated", TOKEN_WITHOUT_ACCESS, 403, "GatedRepo"),
        ("gated", TOKEN, 200, None),
    ],
)
def test_private_and_gated_repos_answer_according_to_the_token(hub, kind, token, status, code):
    repo = hub.add_repo("org/model", FILES, **{kind: True})
    answer = ask(hub.file_url(repo, "hello.txt"), token and {"Authorization": f"Bearer {token}"})
    assert (answer.status, answer.headers["X-Error-Code"]) == (status, code)


def test_a_gated_repo_lists_with_masked_digests(hub):
    hub.add_repo("org/model", FILES, gated=True)
    assert ask(f"{hub.url}/api/models/org/model/tree/main/sub").json[0]["lfs"]["oid"] == "*" * 64


def test_a_virtual_file_serves_offsets_past_50_gb(hub):
    huge = Virtual(60 * 10**9, sha256="a" * 64)
    url = location(hub.file_url(hub.add_repo("org/model", {"huge.bin": huge}), "huge.bin"))
    start = 55 * 10**9

    body = ask(url, span(start, start + 3 * MIB)).body

    assert body == huge.read(start, 3 * MIB) != huge.read(start % 2**32, 3 * MIB)


def test_the_log_counts_what_was_asked_and_sent(hub):
    repo = hub.add_repo("org/model", FILES)
    signed = location(hub.file_url(repo, "sub/model.bin"), {"Authorization": f"Bearer {TOKEN}"})
    ask(signed, span(100, 400))
    ask(signed, method="HEAD")

    assert (hub.log.bytes_served("*.bin"), hub.log.bytes_served("*.txt"), hub.log.resolves()) == (300, 0, 1)
    assert [record.origin for record in hub.log.authorized()] == ["hub"]
    (record,) = hub.log.requests("content", method="GET")
    assert (record.origin, record.file, record.status, record.offset) == ("cdn", "sub/model.bin", 206, 100)


def test_abandoned_responses_count_little_more_than_was_read(make_hub):
    hub = make_hub(direct=True)
    url = hub.file_url(hub.add_repo("org/model", {"a.bin": Virtual(1024 * MIB, sha256="a" * 64)}), "a.bin")

    with opened(url), opened(url):
        hub.log.wait_for_bytes(1)
    hub.log.wait_until(lambda: hub.log.open_connections == 0)

    assert (hub.log.peak_connections, hub.log.peak_transfers) == (2, 2)
    assert hub.log.bytes_served() < 16 * MIB


def test_a_mirror_serves_the_same_repos_and_can_go_down_and_come_back(hub, make_hub):
    mirror = make_hub(mirror_of=hub, direct=True)
    url = mirror.file_url(hub.add_repo("org/model", FILES), "hello.txt")

    mirror.stop()
    with pytest.raises(ConnectionRefusedError):
        ask(url)
    mirror.start()

    assert ask(url).body == b"hello\n"
    assert not hub.log.requests()


def test_the_command_serves_a_folder(request, tmp_path):
    folder = write_files(tmp_path / "tiny", FILES)
    with Command([sys.executable, "-m", "mock_hub"], request.config.rootpath) as serve:
        server = serve.spawn(folder)
        wait_until(lambda: "Serving" in server.stdout or not server.running)
        endpoint = server.stdout.splitlines()[0].removeprefix("export HF_ENDPOINT=")

        assert ask(location(f"{endpoint}/mock/tiny/resolve/main/sub/model.bin")).body == WEIGHTS
