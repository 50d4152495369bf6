"""`fleet` on three real Ray nodes, which the tests share.

Run them with: python tools/dev.py fleet
"""

import contextlib
import importlib.util
import subprocess
import threading
from pathlib import Path

import pytest

import fetchsafe as api
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.stores.disk import stat_of
from fetchsafe.stores.folder import FolderDestination
from mock_hub import TOKEN, faults
from tests.cluster.namespaces import why_not_isolated
from tests.cluster.nodes import keep_from_asking_clouds, ray_nodes
from tests.support.builders import MIB, random_bytes
from tests.support.environment import cache_in
from tests.support.folders import assert_holds, snapshot_folder, write_files

_WHY_NOT = why_not_isolated() or (None if importlib.util.find_spec("ray") else "Ray is not installed")
pytestmark = [pytest.mark.skipif(bool(_WHY_NOT), reason=str(_WHY_NOT)), pytest.mark.timeout(300)]

BIG = "data.tar.zst"
FILES = {BIG: random_bytes(24 * MIB), "empty": b"", "sub/a.txt": b"same", "sub/b.txt": b"same", "c.txt": b"c\n" * MIB}
SIZE = sum(map(len, set(FILES.values())))


@pytest.fixture(scope="module")
def nodes():
    with ray_nodes() as started:
        for resources in ({}, {"chosen": 1}, {"chosen": 1}):
            started.add(**resources)
        import ray

        ray.init(address=started.address, logging_level="ERROR", log_to_driver=False)
        yield started
        ray.shutdown()


@pytest.fixture
def repo(hub, home):
    keep_from_asking_clouds(home)
    return hub.add_repo("org/model", FILES, lfs=[BIG])


@pytest.fixture
def folders(nodes, tmp_path):
    """Where this test's `--local-dir` is on each node."""
    return [node.home / tmp_path.name for node in nodes.live]


@pytest.fixture
def words(repo, tmp_path):
    return ["fleet", repo.id, "--local-dir", f"~/{tmp_path.name}"]


@pytest.fixture
def fleet(cli, nodes, words):
    """The command on this process's connection, which lets Ray reuse its workers."""
    return lambda *flags: cli(*words, *flags)


def rows_of(result, nodes):
    rows = {row["node"]: row for row in result.json["nodes"]}
    return [rows[node.id] for node in nodes]


def assert_all_hold(result, folders):
    assert result.code == 0, result
    for folder in folders:
        assert_holds(folder, FILES)


def assert_token_is_nowhere(nodes, result):
    """Not in the output, Ray's logs, the nodes' disks, Ray's table of jobs, or any process of the PID namespace."""
    from ray._private.state import jobs

    on_disk = [path for path in nodes.folder.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in on_disk) and jobs()
    texts = {"output": (result.stdout + result.stderr).encode(), "jobs": repr(jobs()).encode()}
    for path in [*on_disk, *Path("/proc").glob("*/environ"), *Path("/proc").glob("*/cmdline")]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            texts[path] = path.read_bytes()
    assert [place for place, text in texts.items() if TOKEN.encode() in text] == []


def spoil(path):
    data = path.read_bytes()
    path.write_bytes(data[:MIB] + bytes([data[MIB] ^ 1]) + data[MIB + 1 :])


def test_the_nodes_divide_one_download_of_a_gated_repo(hub, repo, nodes, folders, fleet, monkeypatch):
    repo.gated, commit = True, repo["main"].sha
    hub.inject(faults.move_branch(repo, {BIG: b"newer"}), route="resolve", times=1)
    cuts = hub.inject(faults.cut(after=1000), file=BIG, times=2)
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    result = fleet("--json")

    assert_all_hold(result, folders)
    assert cuts.hits == 2 and len(hub.log.requests("revision")) == 1
    assert hub.log.bytes_served() == result.json["bytes_from_origin"] == SIZE
    for row, folder in zip(rows_of(result, nodes.live), folders, strict=True):
        assert (row["status"], row["commit"], row["path"]) == ("verified", commit, str(folder))
        assert row["bytes_received"] == SIZE and row["bytes_from_origin"] > SIZE / 4
    assert not hub.log.authorized("cdn")
    assert api.verify(folders[0], offline=True).ok
    assert_token_is_nowhere(nodes, result)


def test_one_good_copy_spares_the_origin_and_a_corrupt_one_is_replaced(hub, repo, folders, fleet):
    spoil(write_files(folders[0], FILES) / BIG)
    write_files(folders[2], FILES)

    result = fleet()

    assert_all_hold(result, folders)
    assert hub.log.bytes_served() == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["STATUS", *["verified"] * 3, "3"]
    assert f"{BIG} differed, and was replaced" in result.stderr


def test_a_node_whose_verified_file_has_rotted_spoils_no_other_node(hub, repo, folders, fleet):
    path = api.get(repo.id, local_dir=folders[0]).path / BIG
    spoil(path)
    entry = Entry(BIG, len(FILES[BIG]), Digest.of(repo.blob(BIG).sha256, lfs=True))
    # As if the disk had decayed, which leaves the stat as it was.
    FolderDestination(str(folders[0]), RepoId(repo.id), repo["main"].sha).stamp(entry, str(path), stat_of(str(path)))
    hub.log.clear()

    assert_all_hold(fleet(), folders)
    assert hub.log.bytes_served() <= 1.1 * SIZE


def test_a_text_file_that_comes_whole_whatever_the_range_is_sent_once(hub, repo, folders, fleet):
    repo.commit({"vocab.txt": (text := b"word\n" * (9 * MIB // 5))})
    hub.inject(faults.ignore_range(), file="vocab.txt")
    assert fleet("--include", "vocab.txt").code == 0
    assert_holds(folders[0], {"vocab.txt": text})
    assert hub.log.bytes_served() == len(text)


def test_no_node_is_verified_if_the_origins_copy_is_bad(hub, repo, folders, fleet):
    hub.inject(faults.corrupt(at=2), file="sub/*")
    result = fleet("--json", "--exclude", BIG)
    assert result.code == 3 and result.json["error"]["kind"] == "wrong-bytes", result
    assert [row["status"] for row in result.json["nodes"]] == ["incomplete"] * 3
    for folder in folders:
        assert_holds(folder, {name: FILES[name] for name in ("empty", "c.txt")})


def test_a_full_disk_stops_one_node_and_a_rerun_finishes(hub, nodes, folders, fleet):
    folders[1].mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", folders[1]], check=True)
    with contextlib.ExitStack() as mounted:
        mounted.callback(subprocess.run, ["umount", "-l", folders[1]])
        for flags, cause in ((["--no-space-check"], "the disk is full"), ([], "not enough disk space")):
            result = fleet("--json", *flags)
            rows = rows_of(result, nodes.live)
            assert result.code == 3 and cause in rows[1]["detail"], result
            assert [row["status"] for row in rows] == ["verified", "incomplete", "verified"]
        subprocess.run(["mount", "-o", "remount,size=64m", folders[1]], check=True)

        result = fleet("--json")

        assert_all_hold(result, folders)
    assert rows_of(result, nodes.live)[1]["bytes_received"] < SIZE - 4 * MIB
    assert hub.log.bytes_served() <= 1.1 * SIZE


def test_fleet_from_python_takes_a_lock_a_resource_and_the_cache(hub, repo, nodes, tmp_path):
    data = hub.add_repo("org/data", {"a.csv": "1", "b.csv": "2"}, type="dataset")
    api.lock(repo.id, lock=tmp_path / "lock", include="sub/*")
    api.lock("datasets/org/data", lock=tmp_path / "lock")
    hub.log.clear()
    events = []

    report = api.fleet(lock=tmp_path / "lock", resource="chosen", progress=events.append)

    assert report.ok and len(report.nodes) == 4 and not hub.log.requests("tree")
    assert not cache_in(nodes.live[0].home).exists()
    for node in nodes.live[1:]:
        assert_holds(snapshot_folder(cache_in(node.home), repo), {"sub/a.txt": "same", "sub/b.txt": "same"})
        assert_holds(snapshot_folder(cache_in(node.home), data), {"a.csv": "1", "b.csv": "2"})
        assert api.audit(cache_in(node.home), offline=True).ok
    last = {event.phase: event for event in events if isinstance(event, api.Progress)}
    assert all(last[phase].done == last[phase].total > 0 for phase in ("downloading", "hashing"))
    with pytest.raises(api.UsageError, match="no live node has the resource"):
        api.fleet(repo.id, resource="absent")


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("org/model", 2, "fetchsafe starts none"),
        ("org/model --ray-address local", 2, "fetchsafe starts none"),
        ("RAY_ADDRESS=local org/model --ray-address auto", 2, "fetchsafe starts none"),
        ("org/model --ray-address auto --token secret", 2, "unrecognized arguments: --token"),
        ("org/model --ray-address auto --endpoint http://:secret@127.0.0.1:1", 2, "the password"),
        ("org/model --ray-address 127.0.0.1:1", 3, "no Ray cluster answers"),
        ("org/model --ray-address WEB", 3, "a web server does"),
        ("--ray-address auto", 2, "name a repo"),
        ("org/model --ray-address auto --local-dir here", 2, "cannot be relative"),
        ("modelscope://org/model --ray-address auto", 2, "only the Hub's repos"),
        ("org/model org/other --ray-address auto --local-dir /m", 2, "takes one repo"),
    ],
)
def test_fleet_refuses_bad_arguments(nodes, hub, cli, monkeypatch, flags, code, cause):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was called"))
    words = flags.replace("WEB", hub.url.removeprefix("http://")).split()
    if "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("="))
    result = cli("fleet", *words)
    assert result.code == code and cause in result.stderr and "secret" not in result.stderr, result


def test_the_other_nodes_finish_when_one_is_killed_half_way(
    hub, repo, nodes, folders, fleet, fetchsafe, words, monkeypatch
):
    repo.gated = True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    before, go_on = list(nodes.live), threading.Event()
    hub.inject(faults.stall(after=1000, until=go_on), file=BIG, skip=30)
    running = fetchsafe.spawn(*words, "--json", "--ray-address", nodes.address)
    hub.log.wait_until(lambda: len(hub.log.requests("content", BIG)) >= 36, timeout=200)
    nodes.kill(before[2])
    go_on.set()

    result = running.wait()

    assert result.code == 3, result
    assert [row["error"] for row in rows_of(result, before)] == [None, None, "node-lost"]
    assert not (folders[2] / BIG).exists()
    assert SIZE < hub.log.bytes_served() <= 1.1 * SIZE
    assert_token_is_nowhere(nodes, result)

    hub.log.clear()
    replacement = nodes.add(chosen=1)
    assert_all_hold(fleet(), [*folders[:2], replacement.home / folders[2].name])
    assert hub.log.bytes_served() == 0
