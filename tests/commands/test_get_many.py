"""`get` of several repos and URLs, on the command line and in lists."""

import io
import os
import sys

import pytest

import fetchsafe
from fetchsafe.stores import disk
from mock_hub import faults
from tests.support.builders import INDEX, random_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, snapshot_folder, write_files

A = {"config.json": b'{"a": 1}', "sub/one.txt": b"one", "sub/two.txt": b"two!"}
B = {"config.json": b'{"b": 2}', "data.txt": random_bytes(5000)}


@pytest.fixture
def repos(hub):
    return hub.add_repo("org/a", A), hub.add_repo("org/b", B)


@pytest.fixture
def get_list(cli, repos, tmp_path):
    def run(text, *flags):
        (tmp_path / "list.txt").write_bytes(text.encode() if isinstance(text, str) else text)
        return cli("get", "-i", "list.txt", *flags)

    return run


@pytest.mark.parametrize("second", ["org/b", "org/b@main", "hf://org/b", "huggingface.co/org/b", "https://hf.co/org/b"])
def test_several_repos_share_a_summary_and_print_a_path_each(cli, repos, cache, second):
    result = cli("get", "org/a", second)
    assert (result.code, result.stdout.split()) == (0, [str(snapshot_folder(cache, repo)) for repo in repos])
    assert_holds(snapshot_folder(cache, repos[1]), B)
    assert "2 of 2 verified: 5 fetched" in result.stderr and result.stderr.count("downloaded") == 1


def test_a_word_that_the_first_repo_has_is_a_file_even_if_it_is_a_repo_too(hub, cli, repos, tmp_path):
    hub.add_repo("org/both", {"org/b": "a file", "org/a/inside.txt": "in a folder", "other.txt": "other"})
    assert cli("get", "org/both", "org/b", "org/a", "--local-dir", "out").code == 0
    assert set(read_files(tmp_path / "out")) == {"org/b", "org/a/inside.txt"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["org/typo"], "nor has the first repo such a file"),
        (["org/b", "org/typo"], "nor has the first repo such a file"),
        (["config.json", "org/b"], "looks like another repo"),
        (["config.json", "https://me:secret@huggingface.co/org/b"], "looks like another repo"),
        (["sub/three"], "no file or folder 'sub/three'"),
        (["vae/model.safetensors"], "no file or folder"),
        (["other/whisper.cpp"], "write hf://other/whisper.cpp"),
    ],
)
def test_a_word_in_doubt_is_an_error_and_nothing_is_fetched(hub, cli, repos, cache, words, message):
    for squatter in ("sub/three", "vae/model.safetensors", "other/whisper.cpp"):
        hub.add_repo(squatter, B)
    result = cli("get", "org/a", *words)
    assert result.code == 2 and message in result.stderr and "secret" not in result.stderr
    assert not cache.exists()


def test_a_word_after_another_registrys_repo_is_not_sent_to_the_hub(hub, scope, cli, repos):
    scope.add_repo("org/there", A)
    result = cli("get", "https://modelscope.cn/models/org/there", "org/b")
    assert result.code == 2 and "hf://org/name" in result.stderr and not hub.log.requests()


def test_a_word_beside_output_is_a_file(cli, repos):
    result = cli("get", "org/a", "org/b", "--output", "mine")
    assert result.code == 2 and "no file or folder" in result.stderr


def test_a_list_that_will_not_fit_says_so_first(get_list, monkeypatch):
    monkeypatch.setattr(disk, "free_space", lambda _: 6000)
    lines = "org/b one\norg/b two"
    result = get_list(lines, "--local-dir", "out")
    assert result.stderr.startswith("warning: all items need about 10.0 kB at "), result
    assert "warning" not in get_list(f"{lines}\norg/b three", "--local-dir", "out").stderr


def test_a_gated_repo_stops_no_other(hub, cli, repos, cache):
    hub.add_repo("org/gated", B, gated=True)
    result = cli("get", "org/a", "org/gated", "org/b", "--json")
    assert (result.code, result.json["error"]["kind"]) == (3, "access")
    assert [download["repo"] for download in result.json["downloads"]] == ["org/a", "org/b"]


def test_where_each_kind_of_line_lands(hub, repos, get_list, cli, tmp_path):
    one, two = (hub.file_url(repos[0], f"sub/{name}.txt") for name in ("one", "two"))
    lines = f"""
```text
        # my models
        org/b
        org/b  "my models/b" # again
        {one}?download=true
        {two}
        {one}\tnew name.txt\ta further column
        {two} deep\\er/
        https://huggingface.co/org/a/tree/main/sub  part
    """
    result = get_list(lines, "--local-dir", "out")
    places = ["b", "my models/b", "one.txt", "two.txt", "new name.txt", "deep/er/two.txt", "part"]
    assert (result.code, result.stdout.splitlines()) == (0, [str(tmp_path / "out" / place) for place in places])
    expected = {"one.txt": b"one", "two.txt": b"two!", "new name.txt": b"one", "deep/er/two.txt": b"two!"}
    expected |= {f"{folder}/{name}": B[name] for folder in ("b", "my models/b") for name in B}
    expected |= {"part/sub/one.txt": b"one", "part/sub/two.txt": b"two!"}
    assert {name: data for name, data in read_files(tmp_path / "out").items() if "/." not in name} == expected
    assert hub.log.bytes_served() == sum(map(len, B.values())) + len(b"onetwo!")
    assert cli("verify", "out/two.txt", "out/new name.txt", "--offline").code == 0


@pytest.mark.parametrize("flags", [(), ("--local-dir", "out")])
def test_the_urls_of_one_repo_cost_one_look_up_and_are_one_download(hub, get_list, flags):
    files = {f"deep/{name}": data for name, data in sharded_model().items()}
    repo = hub.add_repo("org/model", files)
    names = [f"deep/{INDEX}", f"deep/{shard_name(2)}", "deep/config.json", "deep/config.json"]
    result = get_list("\n".join(hub.file_url(repo, name) for name in names), "--json", *flags)
    assert (result.code, len(result.json["downloads"]), len(hub.log.requests("revision"))) == (0, 1, 1)
    for name, path in zip(names, result.json["paths"], strict=True):
        with open(path, "rb") as file:
            assert file.read() == files[name]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_a_list_reads_the_same_however_it_was_saved(get_list, tmp_path, encoding):
    assert get_list("# 我的模型列表\r\n\r\n org/a\u3000模型 \r\n'org/b'".encode(encoding), "--local-dir", ".").code == 0
    assert_holds(tmp_path / "模型", A)
    assert_holds(tmp_path / "b", B)


@pytest.mark.parametrize("words", [("-i", "-"), ("-",)])
def test_a_list_on_standard_input(cli, repos, monkeypatch, words):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"org/a\norg/b\n"), encoding="ascii"))
    assert len(cli("get", *words).stdout.split()) == 2


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("org/typo", "not found"),
        ("https://example.invalid/x.bin?token=secret", "example.invalid"),
        ("hf://org/a/absent.txt", "no file or folder"),
        ("org/a config.json", "is a file of the repo"),
        ("org/a --revision v1", "a flag"),
        ("https://huggingface.co/org/a/resolve/main/config.json?download=true,mine.json", "comma"),
        ("org/a ../up", "leaves the folder"),
        ("org/a /abs", "leaves the folder"),
        ("hf://org/a/config.json .git/config", "leaves the folder"),
    ],
)
def test_a_bad_line_is_named_and_stops_no_other(get_list, tmp_path, line, why):
    result = get_list(f"{line}\norg/b\n", "--local-dir", "out", "--quiet")
    assert (result.code, result.stdout) == (3, f"{tmp_path / 'out' / 'b'}\n")
    assert "not fetched list.txt, line 1: " in result.stderr and why in result.stderr and "secret" not in result.stderr
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "out")) == (["list.txt", "out"], ["b"])


def test_one_bad_file_fails_alone_in_its_download(hub, get_list, tmp_path):
    hub.inject(faults.corrupt(0), file="sub/one.txt")
    result = get_list("hf://org/a/sub/one.txt\nhf://org/a/sub/two.txt", "--local-dir", "out")
    assert (result.code, result.stdout) == (3, f"{tmp_path / 'out' / 'two.txt'}\n")
    assert "1 of 2 failed: list.txt, line 1: " in result.stderr


@pytest.mark.parametrize(
    "lines",
    [
        "hf://org/a/config.json\nhf://org/b/config.json",
        "org/a same\norg/b same",
        "org/b\nhf://org/a/config.json b/",
        "hf://org/a/config.json b\norg/b",
        "org/b\nhf://org/a/config.json b",
        "hf://org/a@v1/sub same\nhf://org/a@main/sub same",
    ],
)
def test_two_lines_that_want_one_path_are_refused_beforehand(repos, get_list, tmp_path, lines):
    repos[0].tag("v1", repos[0].head)
    repos[0].commit({"new.txt": "new"})
    result = get_list(lines, "--local-dir", "out")
    assert result.code == 2 and "line 1" in result.stderr and "line 2" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"# nothing\n", "lists nothing"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "is not text"),
        (b"org/a\n  out=mine\n", "line 2: aria2c's options"),
        (b'{"version": 1, "repos": []}', "not a ComfyUI workflow"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=["empty", "picture", "aria2", "lock", "nested"],
)
def test_a_file_that_is_no_list_is_refused_whole(hub, get_list, data, why):
    result = get_list(data)
    assert result.code == 2 and why in result.stderr and not hub.log.requests()


def test_a_dry_run_writes_nothing(get_list, tmp_path):
    result = get_list("org/a\norg/b", "--local-dir", "out", "--dry-run")
    assert result.code == 0 and result.stdout.endswith("5.0 kB to fetch in all.\n")
    assert not (tmp_path / "out").exists()


def test_what_a_list_replaces_is_named_and_can_be_put_back(get_list, cli, tmp_path):
    write_files(tmp_path / "out", {"one.txt": "mine"})
    assert "set aside" in get_list("hf://org/a/sub/one.txt\nhf://org/a/sub/two.txt", "--local-dir", "out", "-q").stderr
    assert cli("repair", "--undo", "out").code == 0
    assert (tmp_path / "out/one.txt").read_text() == "mine"


def test_progress_is_that_of_the_whole_run(repos):
    events = []
    report = fetchsafe.get_many(["org/a", "org/b"], include=iter(["*"]), progress=events.append)
    reports = [event for event in events if getattr(event, "phase", None) == "downloading"]
    size = sum(map(len, [*A.values(), *B.values()]))
    assert {(event.total, event.files_total) for event in reports} == {(size, 5)}
    assert [event.done for event in reports] == sorted(event.done for event in reports)
    assert (reports[-1].done, reports[-1].moved, len(report.paths)) == (size, size, 2)


def test_the_api_raises_with_the_report(repos):
    with pytest.raises(fetchsafe.NotFoundError) as caught:
        fetchsafe.get_many("org/typo", input_file=io.BytesIO(b"org/a"))
    assert [download.repo for download in caught.value.report.downloads] == ["org/a"]
