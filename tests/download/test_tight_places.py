"""Small disks, low limits on threads and memory, and forks."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import pytest

import fetchsafe
from fetchsafe import DiskError
from fetchsafe.http.messages import Body
from fetchsafe.runtime import workers
from fetchsafe.stores import writers
from fetchsafe.stores.destination import Destination
from mock_hub import faults
from tests.download.rig import BIG, REPO, SMALL, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import assert_holds, read_files, write_files

pytestmark = pytest.mark.slow

SHARD = 600 * KIB


def used(folder):
    sizes = {}
    for path in folder.rglob("*"):
        try:
            sizes[path.lstat().st_ino] = path.lstat().st_blocks * 512 if path.is_file() else 0
        except FileNotFoundError:
            continue
    return sum(sizes.values())


@pytest.fixture
def shrink_disk(rig, monkeypatch):
    """Makes the destination's disk this much larger than what it holds. A write past that fails the test."""
    if sys.platform != "linux":
        pytest.skip("counts the blocks of sparse files")

    def shrink(room):
        size, pwrite, copy = used(rig.folder) + room, os.pwrite, os.copy_file_range

        def watched(real):
            def write(*arguments):
                count = real(*arguments)
                assert count < 4 * KIB or used(rig.folder) <= size
                return count

            return write

        monkeypatch.setattr(Destination, "free_space", lambda _: size - used(rig.folder))
        monkeypatch.setattr(os, "pwrite", watched(pwrite))
        monkeypatch.setattr(os, "copy_file_range", watched(copy))

    return shrink


def shards(seed):
    return {f"{number}.dat": random_bytes(SHARD, seed + number) for number in range(10)}


def damage_all(rig, fill):
    rig.publish(shards(0), lfs=["*.dat"])
    rig.succeeds()
    for name in rig.files:
        with open(rig.folder / name, "r+b") as file:
            file.seek(4 * KIB)
            file.write(fill * 4 * KIB)


@pytest.mark.parametrize("space_check", [True, False])
@pytest.mark.parametrize("filler", [b"\0", b"?"])
def test_ten_damaged_shards_are_mended_with_room_for_two(rig, shrink_disk, space_check, filler):
    damage_all(rig, filler)
    shrink_disk(2 * SHARD)
    assert fetchsafe.repair(rig.folder, space_check=space_check).ok
    assert_holds(rig.folder, rig.files)


def test_shards_that_must_be_set_aside_are_replaced_as_far_as_there_is_room(rig, shrink_disk):
    rig.publish(shards(0), lfs=["*.dat"])
    write_files(rig.folder, shards(10))
    shrink_disk(5 * SHARD // 2)
    with pytest.raises(DiskError, match="not enough disk space"):
        rig.run(force_download=True)
    assert sum(data == rig.files[name] for name, data in read_files(rig.folder).items()) == 2


def test_an_update_works_within_the_room_for_one_file_and_is_refused_with_less(rig, shrink_disk):
    rig.publish(shards(0), lfs=["*.dat"])
    rig.succeeds()
    rig.repo.commit(shards(10))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DiskError, match="not enough disk space"):
        patch.setattr(Destination, "free_space", lambda _: SHARD // 2)
        rig.run()
    rig.files = shards(10)
    shrink_disk(3 * SHARD // 2)
    rig.succeeds()


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_partial_from_another_container_is_continued_without_room_for_a_copy(rig, shrink_disk, has_journal):
    rig.keep_connections()
    rig.publish({"big.dat": random_bytes(20 * MIB)}, lfs=["*.dat"])
    idle = rig.leave_partial([(0, 16 * MIB)], "big.dat")
    theirs = Path(idle.data).rename(idle._replace(owner="otherhost-otherboot-1-abc").data)
    if not has_journal:
        os.unlink(idle.journal)
    shrink_disk(9 * MIB)
    with theirs.open("r+b") as still_open:
        assert rig.succeeds().bytes_fetched == 4 * MIB
        still_open.write(b"what a living writer might do")
    assert_holds(rig.folder, rig.files)
    assert list(rig.partials.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="needs ulimit")
def test_it_runs_under_a_login_nodes_limits_on_a_machine_with_many_cores(rig):
    rig.publish({f"{number}.dat": random_bytes(2 * MIB, number) for number in range(12)}, lfs=["*.dat"])
    # The system counts all of a user's processes, and spares root, so the threads are counted here.
    code = """if True:
        import os, sys, threading, fetchsafe
        os.sched_getaffinity = lambda _: range(128)
        start = threading.Thread.start
        def start_counted(thread):
            assert threading.active_count() < 14
            start(thread)
        threading.Thread.start = start_counted
        assert fetchsafe.verify(fetchsafe.get(sys.argv[1], local_dir=sys.argv[2]).path).ok
    """
    limits = "ulimit -v 1000000; " + ("ulimit -u 20; " if os.geteuid() == 0 else "")
    subprocess.run(["bash", "-c", limits + 'exec "$@"', "-", sys.executable, "-c", code, REPO, rig.folder], check=True)
    assert_holds(rig.folder, rig.files)


@pytest.fixture
def grant_threads(monkeypatch):
    """From the call on, the system starts only so many threads for fetchsafe."""

    def grant(most):
        start, before = threading.Thread.start, set(threading.enumerate())

        def is_ours(thread):
            return thread.name.startswith(("fetchsafe", "AnyIO")) and thread not in before

        def start_few(thread):
            if is_ours(thread) and sum(map(is_ours, threading.enumerate())) >= most:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_few)

    return grant


@pytest.mark.parametrize("most", [2, 3])
def test_threads_that_the_system_refuses_are_done_without(rig, grant_threads, most):
    grant_threads(most)
    assert rig.succeeds().bytes_fetched >= size_of(rig.files)


def test_no_thread_for_the_loop_is_named_as_the_cause(rig, grant_threads):
    grant_threads(0)
    with pytest.raises(fetchsafe.UsageError, match="refuses to start a thread"):
        rig.run()


def test_no_worker_thread_is_named_as_the_cause(rig, monkeypatch):
    async def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_NO_THREAD_TRIES", 2)
    monkeypatch.setattr("anyio.to_thread.run_sync", refuse)  # anyio may have idle threads from other tests
    with pytest.raises(fetchsafe.UsageError, match="refuses to start a thread"):
        rig.run()


@pytest.mark.parametrize(("most", "notes"), [(0, 0), (4, 6)])
def test_looking_for_updates_takes_no_thread_for_each_folder(rig, grant_threads, monkeypatch, tmp_path, most, notes):
    monkeypatch.setattr("fetchsafe.commands.verify._UPDATE_PATIENCE", 60)
    rig.tune(news_patience=60)
    folders = [rig.run(files=SMALL, local_dir=tmp_path / str(number)).path.parent for number in range(6)]
    rig.repo.commit({"new.txt": b"new"})
    grant_threads(most)
    report = fetchsafe.verify(folders)
    assert (report.ok, [finding.kind for finding in report.findings]) == (True, ["outdated"] * notes)


def test_a_thread_at_long_work_is_waited_for(grant_threads, monkeypatch):
    monkeypatch.setattr(workers, "_NO_THREAD_TRIES", 0)
    grant_threads(1)
    began, may_end, ended = threading.Event(), threading.Event(), []

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(workers.workers().run, "hash", lambda: (began.set(), may_end.wait()))
            while not began.is_set():
                await anyio.sleep(0.01)
            group.start_soon(workers.workers().run, "sync", lambda: ended.append(True))
            try:
                await anyio.sleep(0.1)
            finally:
                may_end.set()

    anyio.run(main)
    assert ended


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_get_does_not_keep_hfs_locks(rig):
    lock, children, resume = str(rig.folder / f".cache/huggingface/download/{BIG}.lock"), [], threading.Event()
    rig.hub.inject(faults.stall(until=resume), file=BIG, times=1)

    def fork_once(_):
        if not children and writers.is_held(lock):
            if (child := os.fork()) == 0:
                time.sleep(120)
                os._exit(0)
            children.append(child)
            resume.set()

    rig.keep_connections()
    try:
        rig.succeeds(watch=fork_once)
        assert children and not writers.is_held(lock)
    finally:
        for child in children:
            os.kill(child, 9)
            os.waitpid(child, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_get_can_get_too(rig, monkeypatch, tmp_path):
    take, parent, reading, resume, endings = Body.take, os.getpid(), threading.Event(), threading.Event(), []

    def take_slowly(body, buffer):
        if os.getpid() == parent and threading.current_thread().name.startswith("AnyIO"):
            reading.set()
            resume.wait()
        return take(body, buffer)

    def fork_once(_):
        if reading.is_set() and not endings:
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(40)
                try:
                    fetchsafe.get(REPO, local_dir=tmp_path / "child", connections=128)
                finally:
                    os._exit(0)
            endings.append(os.waitpid(child, 0)[1])
            resume.set()

    monkeypatch.setattr(Body, "take", take_slowly)
    rig.keep_connections()
    rig.tune(tick=1.0, smallest_lease=MIB)  # so that a buffer fills, after which a thread reads on
    rig.succeeds(watch=fork_once, connections=128)
    assert endings == [0]
    assert_holds(tmp_path / "child", rig.files)
