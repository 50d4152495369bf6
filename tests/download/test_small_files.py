"""Many small files take the short way, which keeps the promises of the long one."""

import errno
import os
import threading

import anyio
import pytest
from huggingface_hub import snapshot_download

import fetchsafe
from fetchsafe.runtime import workers
from fetchsafe.stores.state.claims import Claims
from mock_hub import faults
from tests.chaos.children import Get
from tests.download.rig import REPO, size_of
from tests.support.builders import KIB, random_bytes
from tests.support.folders import assert_holds, read_files, snapshot_folder, write_files

FILES = {f"data/{number % 3}/{number}.txt": random_bytes(2 * KIB + number, number) for number in range(80)}
ONE = "data/1/7.txt"


@pytest.fixture
def rig(rig):
    rig.publish(FILES)
    return rig


@pytest.mark.parametrize("into_cache", [False, True])
def test_each_file_costs_one_request_and_no_lock_and_hf_accepts_the_result(rig, cache, into_cache):
    place = {"local_dir": None} if into_cache else {}
    assert rig.succeeds(**place).bytes_fetched == size_of(FILES)
    assert len(rig.hub.log.requests("content")) == len(FILES)
    root = cache if into_cache else rig.folder
    assert not [*root.rglob("*.lock"), *root.rglob("*.claim"), *root.rglob("*.part")]
    rig.hub.log.clear()
    assert {file.state for file in rig.succeeds(**place).files} == {"unchanged"}
    snapshot_download(REPO, endpoint=rig.hub.url, cache_dir=cache, local_dir=None if into_cache else rig.folder)
    assert rig.hub.log.bytes_served() == 0


def test_every_file_is_synced_before_it_gets_its_name(rig, monkeypatch):
    synced, unsynced, fsync, replace = set(), [], os.fsync, os.replace

    def watch_replace(source, target):
        if source.endswith(".part") and os.stat(source).st_ino not in synced:
            unsynced.append(target)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.add(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "replace", watch_replace)
    rig.succeeds()
    assert len(synced) >= len(FILES)
    assert unsynced == []


def test_a_file_whose_sync_fails_gets_no_name(rig, monkeypatch):
    def fsync(fd):
        if os.fstat(fd).st_size == len(FILES[ONE]):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    rig.fails(fetchsafe.DiskError, "Input/output error")
    assert ONE not in read_files(rig.folder)


@pytest.mark.parametrize(
    "fault",
    [faults.garble(), faults.login_page(), faults.status(503), faults.hang_up()],
    ids=["garbled", "page", "503", "hang-up"],
)
def test_a_passing_fault_sends_a_file_the_long_way(rig, fault):
    rig.hub.inject(fault, route="content", every=5, times=6)
    rig.succeeds()


def test_a_cut_body_is_continued_where_it_broke_off(rig):
    rig.hub.inject(faults.cut(at=KIB), route="content", file=ONE, times=1)
    assert rig.succeeds().bytes_fetched == size_of(FILES)


def test_bytes_that_are_always_wrong_get_no_name_and_stop_no_other_file(rig):
    rig.hub.inject(faults.garble(), route="content", file=ONE)
    rig.fails(fetchsafe.IntegrityError, "wrong bytes")
    assert read_files(rig.folder).keys() == FILES.keys() - {ONE}


def test_a_refusal_is_not_asked_for_a_second_time(rig):
    rule = rig.hub.inject(faults.status(404), route="resolve", file=ONE)
    rig.fails(fetchsafe.NotFoundError, "not found")
    assert rule.hits == 1


def test_a_rate_limit_pauses_the_short_way_too(rig):
    rule = rig.hub.inject(faults.status(429, retry_after=1), route="resolve")
    threading.Timer(0.9, rig.hub.heal).start()
    rig.succeeds(connections=4)
    assert rule.hits <= 4


def test_a_mirror_shares_the_files_and_one_that_lies_is_found_out(rig, make_hub):
    honest, liar = make_hub(mirror_of=rig.hub), make_hub(mirror_of=rig.hub)
    liar.inject(faults.garble(), route="content")
    rig.succeeds(mirrors=[honest.url, liar.url])
    assert honest.log.bytes_served()
    assert f"{liar.url} sent wrong bytes" in rig.said("warning")


def test_a_file_that_the_user_saves_meanwhile_is_kept(rig):
    def save(*_):
        write_files(rig.folder, {ONE: b"mine"})

    rig.hub.inject(faults.call(save), route="content", file=ONE)
    rig.succeeds()
    assert fetchsafe.repair(rig.folder, undo=True).ok
    assert (rig.folder / ONE).read_bytes() == b"mine"


def test_an_empty_partial_of_an_earlier_run_is_cleared_away(rig):
    rig.publish(FILES, lfs=[ONE])
    rig.partials.mkdir(parents=True)
    (rig.partials / f"{rig.repo.blob(ONE).sha256}.00000000.idle.part").touch()
    rig.succeeds()
    assert list(rig.partials.iterdir()) == []


def test_a_link_that_cannot_be_made_stops_no_other_file(rig, cache, tmp_path):
    snapshot = snapshot_folder(cache, rig.repo)
    (snapshot / "data").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (snapshot / "data/1").symlink_to(tmp_path / "elsewhere")
    error = rig.fails(fetchsafe.DiskError, "leads outside", local_dir=None)
    failed = {file.path for file in error.report.files if file.state == "failed"}
    assert failed == {name for name in FILES if name.startswith("data/1/")}


def test_progress_counts_the_files_that_are_still_arriving(rig):
    rest, done = threading.Event(), []
    rig.keep_connections()
    rig.hub.inject(faults.stall(at=KIB, until=rest))

    def watch(event):
        if isinstance(event, fetchsafe.Progress) and event.phase == "downloading":
            done.append(event.done)
            if event.done or len(done) > 200:
                rest.set()

    rig.succeeds(watch=watch, connections=1)
    assert next(filter(None, done)) == KIB
    assert done == sorted(done) and done[-1] == size_of(FILES)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_on_a_slow_disk_the_loop_leaves_claims_to_threads(rig, monkeypatch, backend):
    on_the_loop = {"take": [], "release": []}

    def watched(method):
        def call(claims, key):
            if key.startswith("small-"):
                on_the_loop[method.__name__].append(threading.current_thread() is threading.main_thread())
            return method(claims, key)

        return call

    monkeypatch.setattr(workers, "_QUICK_DISK", 1e-9)
    monkeypatch.setattr(workers, "_SLOW_DISK_FOR", 1000.0)
    monkeypatch.setattr(Claims, "take", watched(Claims.take))
    monkeypatch.setattr(Claims, "release", watched(Claims.release))
    anyio.run(lambda: fetchsafe.aget(REPO, local_dir=rig.folder), backend=backend)
    assert_holds(rig.folder, FILES)
    # The first calls are what shows the disk to be slow, and the last claims go when the engine has stopped.
    assert not any(on_the_loop["take"][5:]) and not all(on_the_loop["release"])
    assert (list(rig.partials.iterdir()), rig.hub.log.bytes_served()) == ([], size_of(FILES))


def test_a_group_that_another_process_has_claimed_is_left_until_it_is_free(rig):
    rig.partials.mkdir(parents=True)
    other, key = Claims(str(rig.partials)), f"small-{rig.repo.blob(ONE).etag[:2]}"
    other.take(key)
    unserved = []

    def watch(event):
        if isinstance(event, fetchsafe.Notice) and event.kind == "wait":
            unserved.append(ONE not in rig.hub.log.files_served())
            other.release(key)

    rig.succeeds(watch=watch)
    assert unserved[0]


@pytest.mark.slow
@pytest.mark.parametrize("into_cache", [False, True])
def test_ranks_that_share_a_disk_fetch_each_small_file_once(rig, tmp_path, cache, into_cache):
    rig.hub.inject(faults.latency(0.02))
    place = ["--cache-dir", cache] if into_cache else ["--local-dir", rig.folder]
    ranks = [Get(tmp_path, REPO, *place, "--connections", 2) for _ in range(3)]
    assert [rank.wait(60) for rank in ranks] == [0, 0, 0]
    assert_holds(snapshot_folder(cache, rig.repo) if into_cache else rig.folder, FILES)
    assert rig.hub.log.bytes_served() == size_of(FILES)
