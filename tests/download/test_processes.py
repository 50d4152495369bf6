"""Several processes on one destination."""

import contextlib
import os
import signal
import sys
import threading

import pytest

from fetchsafe import DiskError, Notice
from fetchsafe.check.hashes import Hashes
from fetchsafe.download import repo_download, transfer
from fetchsafe.stores import writers
from mock_hub import faults
from tests.chaos.children import Get
from tests.download.rig import BIG, REPO, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import assert_holds, repo_folder, snapshot_folder, write_files
from tests.support.process import sizes_now, wait_until
from tests.support.systems import needs_symlinks

pytestmark = pytest.mark.slow

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP or flock")


@pytest.fixture
def spawn(tmp_path):
    children = []

    def start(*arguments, **options):
        children.append(Get(tmp_path, REPO, *arguments, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def holder(rig, spawn):
    """Another fetchsafe, which holds the first two MiB of the only file and waits for `resume`."""
    rig.publish({BIG: rig.files[BIG]})
    resume = threading.Event()
    rig.hub.inject(faults.stall(at=2 * MIB + 1000, until=resume), times=1)
    tuning = {"silence": 100.0, "slow_factor": 1e30, "largest_lease": 256 * KIB}
    child = spawn("--local-dir", rig.folder, "--connections", 1, tuning=tuning)
    wait_until(lambda: any(size > 2 * MIB for size in sizes_now(rig.partials, "*.part")))
    child.resume = resume.set
    return child


def on_waiting(action):
    return lambda event: isinstance(event, Notice) and event.kind == "wait" and action()


@pytest.mark.parametrize("into_cache", [False, True])
@pytest.mark.parametrize("flock", [None, "no-op", "unsupported"])
def test_ranks_divide_the_files_and_fetch_each_byte_once(rig, spawn, tmp_path, into_cache, flock):
    rig.publish({f"{number}.dat": random_bytes(100 * KIB, number) for number in range(12)}, lfs=["*.dat"])
    all_started = threading.Event()
    rig.hub.inject(faults.stall(after=0, until=all_started))
    place = ["--cache-dir", tmp_path / "cache"] if into_cache else ["--local-dir", rig.folder]
    ranks = [spawn(*place, "--connections", 1, flock=flock, tuning={"silence": 100.0}) for _ in range(3)]
    rig.hub.log.wait_until(lambda: len(rig.hub.log.requests("content")) == 3)
    all_started.set()
    assert [rank.wait() for rank in ranks] == [0, 0, 0], [rank.stderr for rank in ranks]
    assert_holds(ranks[0].json["path"], rig.files)
    assert all(rank.json["bytes_fetched"] for rank in ranks)
    assert rig.hub.log.bytes_served() == size_of(rig.files)


def test_a_waiter_says_whom_it_waits_for_and_fetches_nothing(rig, holder):
    [file] = rig.succeeds(watch=on_waiting(holder.resume)).files
    assert (file.state, file.bytes_fetched) == ("shared", 0)
    assert f"pid {holder.process.pid} on" in rig.said("wait")
    assert holder.wait() == 0


def test_a_file_that_appears_while_the_plan_is_made_is_neither_damaged_nor_fetched(rig, monkeypatch):
    compute = Hashes.compute

    def meanwhile_another_process_finishes(hashes, wanted):
        if not (rig.folder / BIG).exists():
            write_files(rig.folder, rig.files)
        compute(hashes, wanted)

    monkeypatch.setattr(Hashes, "compute", meanwhile_another_process_finishes)
    download = rig.succeeds()
    assert (download.findings, download.bytes_fetched) == ([], 0)


def test_a_holder_that_is_killed_is_taken_over_with_its_bytes(rig, holder):
    rig.tune(stale_after=1000.0)
    assert rig.succeeds(watch=on_waiting(holder.kill)).bytes_fetched < 1.3 * MIB
    assert list(rig.partials.iterdir()) == []


@posix_only
def test_a_frozen_holder_is_taken_over_by_copy_and_does_no_harm_when_it_wakes(rig, holder):
    rig.tune(stale_after=0.3)
    os.kill(holder.process.pid, signal.SIGSTOP)
    [theirs] = rig.partials.glob("*.part")
    with theirs.open("r+b") as still_open:
        assert rig.succeeds().bytes_fetched < 1.3 * MIB
        still_open.write(b"what a woken writer might do")
    assert_holds(rig.folder, rig.files)
    os.kill(holder.process.pid, signal.SIGCONT)
    holder.resume()
    assert holder.wait() == 0, holder.stderr
    assert_holds(rig.folder, rig.files)
    assert list(rig.partials.iterdir()) == []


def test_processes_that_all_take_each_other_for_dead_still_end_right(rig, spawn):
    rig.hub.inject(faults.throttle(20 * MIB, shared=True))
    ranks = [spawn("--local-dir", rig.folder, flock="no-op", tuning={"stale_after": 0.0}) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0], [rank.stderr for rank in ranks]
    assert_holds(rig.folder, rig.files)


@pytest.mark.parametrize("into_cache", [False, True])
def test_a_running_hf_is_waited_for(rig, hf, cache, into_cache):
    rig.publish({BIG: rig.files[BIG]})
    resume = threading.Event()
    rig.hub.inject(faults.stall(until=resume))
    official = hf.spawn("download", REPO, *[] if into_cache else ["--local-dir", rig.folder])
    rig.hub.log.wait_for_bytes(MIB)
    rig.succeeds(watch=on_waiting(resume.set), **{"local_dir": None} if into_cache else {})
    assert "waiting for hf" in rig.said("wait")
    assert official.wait().code == 0
    assert rig.hub.log.bytes_served() == size_of(rig.files)


def hold_hf_lock(rig, cache, name):
    lock = cache / ".locks" / repo_folder(cache, rig.repo).name / f"{rig.repo.blob(name).sha256}.lock"
    return writers.try_lock(str(lock))


def after_the_transfer(monkeypatch, action):
    async def download_and_act(*arguments, **options):
        result = await transfer.download(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(repo_download, "download", download_and_act)


@needs_symlinks
def test_a_blob_is_left_to_hf_until_it_has_made_the_link(rig, cache):
    """hf links by deleting first, so a link of ours would vanish for a moment, perhaps after we had exited."""
    rig.publish({BIG: rig.files[BIG]})
    unlock, was_linked = hold_hf_lock(rig, cache, BIG), []

    def let_go():
        was_linked.append((snapshot_folder(cache, rig.repo) / BIG).exists())
        unlock()

    def move_blob_in():
        write_files(repo_folder(cache, rig.repo), {f"blobs/{rig.repo.blob(BIG).sha256}": rig.files[BIG]})
        threading.Timer(0.3, let_go).start()

    rig.succeeds(local_dir=None, watch=on_waiting(move_blob_in))
    assert was_linked == [False]
    assert rig.hub.log.bytes_served() == 0


@posix_only
@pytest.mark.parametrize("was_here", [False, True])
def test_a_link_that_hf_is_making_anew_is_waited_for(rig, cache, monkeypatch, was_here):
    link, restore = snapshot_folder(cache, rig.repo) / BIG, contextlib.ExitStack()
    if was_here:
        rig.succeeds(local_dir=None)

    def unlink():
        restore.callback(hold_hf_lock(rig, cache, BIG))
        restore.callback(link.symlink_to, link.readlink())
        link.unlink()

    after_the_transfer(monkeypatch, unlink)
    rig.succeeds(local_dir=None, watch=on_waiting(restore.close))
    assert "waiting for hf" in rig.said("wait")


@pytest.mark.parametrize("outcome", ["right", "wrong", "hung"])
def test_a_file_that_hf_fetches_again_is_judged_when_hf_is_done(rig, monkeypatch, outcome):
    """An older hf that has waited for our lock deletes the file in a folder, and starts over."""
    finish = contextlib.ExitStack()

    def start_over():
        finish.callback(writers.try_lock(str(rig.folder / f".cache/huggingface/download/{BIG}.lock")))
        finish.callback(write_files, rig.folder, {BIG: rig.files[BIG][:: 1 if outcome == "right" else -1]})
        (rig.folder / BIG).unlink()

    after_the_transfer(monkeypatch, start_over)
    if outcome == "hung":
        rig.tune(hf_idle_limit=0.2)
    with finish:
        if outcome == "right":
            rig.succeeds(watch=on_waiting(finish.close))
        else:
            with pytest.raises(DiskError, match=f"{BIG}: another program removed or changed it"):
                rig.run(watch=on_waiting(finish.close) if outcome == "wrong" else None)
    assert "waiting for hf" in rig.said("wait")


def test_hf_waits_for_us(rig, hf, spawn, cache):
    rig.publish({"a.dat": random_bytes(100 * KIB)}, lfs=["*.dat"])
    resume = threading.Event()
    rig.hub.inject(faults.stall(until=resume))
    ours = spawn("--cache-dir", cache, tuning={"silence": 100.0})
    rig.hub.log.wait_for_bytes(1)
    official = hf.spawn("download", REPO)
    wait_until(lambda: rig.hub.log.requests("revision")[1:] or not official.running)
    threading.Timer(0.5, resume.set).start()
    assert (ours.wait(), official.wait().code) == (0, 0)
    assert_holds(snapshot_folder(cache, rig.repo), rig.files)
    assert rig.hub.log.bytes_served() == size_of(rig.files)


def test_a_lock_whose_holder_makes_no_progress_is_passed(rig, cache):
    rig.tune(hf_idle_limit=0.2)
    unlock = hold_hf_lock(rig, cache, BIG)
    rig.succeeds(local_dir=None)
    unlock()
    assert f"has locked {BIG} makes no progress" in rig.said("warning")


@posix_only
def test_a_soft_lock_that_outlived_its_holder_is_passed(rig, spawn, cache):
    locks = cache / ".locks" / repo_folder(cache, rig.repo).name
    locks.mkdir(parents=True)
    (locks / f"{rig.repo.blob(BIG).sha256}.lock.soft").touch()
    child = spawn("--cache-dir", cache, flock="unsupported", tuning={"hf_idle_limit": 0.2})
    assert child.wait() == 0
    assert "makes no progress" in child.stderr
