"""Hashing in vector lanes: the same results as hashlib's, only where it is quicker, and never the last word."""

import hashlib
import os
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fetchsafe
from fetchsafe.check import hashes
from fetchsafe.core.model import Digest
from fetchsafe.download import finishing
from fetchsafe.runtime import threads, workers
from fetchsafe.stores import hashing, lanes
from fetchsafe.stores.lanes import HashQueue, Lanes, hash_together
from mock_hub import faults
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.origins import faults_in, flip
from tests.support.process import wait_until

stringzilla = pytest.importorskip("stringzilla")

GIB = 1024 * MIB
AVX2, AVX512, WITH_SHA = Lanes(8, 2.9), Lanes(16, 2.9), Lanes(8, 9.0)
FILES = {f"part-{number}.safetensors": safetensors_bytes(MIB + (number + 1) * KIB, seed=number) for number in range(6)}
ONE, TWO, *_ = FILES


def by_hashlib(path, size):
    running = hashing.hash_file(path, Digest("sha256", ""), size, lambda _: None)
    return running.result(), bytes(running.block_sums)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 55, 56, 64, 8191, 8192, 8193]) | st.integers(0, 30_000), min_size=1, max_size=17))
def test_lanes_agree_with_hashlib(tmp_path, monkeypatch, sizes):
    for module in (lanes, hashing):
        monkeypatch.setattr(module, "BLOCK", 8 * KIB)
    monkeypatch.setattr(hashing, "_buffers", threading.local())
    files, counted = [(str(tmp_path / str(lane)), size) for lane, size in enumerate(sizes)], [0] * len(sizes)
    for lane, size in enumerate(sizes):
        (tmp_path / str(lane)).write_bytes(random_bytes(size + lane % 2, seed=lane))

    def count(lane, length):
        counted[lane] += length

    assert hash_together(files, count) == [by_hashlib(*file) for file in files]
    assert counted == sizes


def test_a_short_or_absent_file_has_no_digest_and_spoils_no_other(tmp_path):
    write_files(tmp_path, FILES)
    whole = str(tmp_path / ONE), len(FILES[ONE])
    files = [(str(tmp_path / TWO), 2 * MIB), (str(tmp_path / "absent"), MIB), whole, (str(tmp_path), MIB)]
    assert hash_together(files, lambda *_: None) == [None, None, by_hashlib(*whole), None]


def groups(monkeypatch, cpu, sizes, *, cores, hashed=0):
    """How many files each turn takes, if each turn ends before the next."""
    monkeypatch.setattr(lanes, "measured_lanes", lambda: cpu)
    monkeypatch.setattr(lanes, "soft_limit", lambda _: 1024)
    queue, left, taken = HashQueue(cores, 64), sum(sizes), []
    for size in sizes:
        queue.add(size, size, hashed)
    while left:
        with queue.taking(left) as files:
            taken.append(len(files))
            left -= sum(files)
    return taken


@pytest.mark.parametrize(
    ("cpu", "sizes", "cores", "expected"),
    [
        (AVX2, [GIB] * 32, 2, [8] * 4),
        (AVX512, [GIB] * 32, 2, [16] * 2),
        (AVX2, [GIB] * 19, 2, [8, 8, 1, 1, 1]),
        (AVX2, [GIB] * 5, 2, [1] * 5),
        (AVX512, [GIB] * 32, 16, [1] * 32),
        (AVX2, [GIB] * 8 + [20 * GIB], 2, [1, 8]),
        (WITH_SHA, [GIB] * 32, 2, [1] * 32),
        (None, [GIB] * 32, 2, [1] * 32),
    ],
    ids=["avx2", "avx512", "the last few", "few", "many cores", "one huge file", "sha instructions", "no lanes"],
)
def test_lanes_are_used_where_they_are_quicker(monkeypatch, cpu, sizes, cores, expected):
    assert groups(monkeypatch, cpu, sizes, cores=cores) == expected


def test_files_that_hashlib_has_nearly_finished_are_not_started_over(monkeypatch):
    assert groups(monkeypatch, AVX2, [GIB] * 8, cores=1, hashed=900 * MIB) == [1] * 8


def test_no_more_lanes_are_in_use_than_allowed(monkeypatch):
    monkeypatch.setattr(lanes, "measured_lanes", lambda: AVX2)
    queue = HashQueue(4, 10)
    for number in range(32):
        queue.add(number, GIB)
    with queue.taking(99 * GIB) as first, queue.taking(99 * GIB) as second:
        assert (len(first), len(second)) == (8, 1)
    with queue.taking(99 * GIB) as third:
        assert len(third) == 8


def test_lanes_are_measured_unless_stringzilla_is_absent(monkeypatch):
    measured = lanes.measured_lanes.__wrapped__()
    assert (measured.width in (8, 16) and measured.slowdown > 0) if sys.platform == "linux" else measured is None
    monkeypatch.setitem(sys.modules, "stringzilla", None)
    assert lanes.measured_lanes.__wrapped__() is None


def test_a_small_job_does_not_measure_the_lanes(hub, folder, monkeypatch):
    monkeypatch.delattr(lanes, "measured_lanes")
    hub.add_repo("org/model", FILES)
    fetchsafe.get("org/model", local_dir=folder)
    assert fetchsafe.verify(folder).ok


class Spy:
    """The digests that each way has computed. With `lies`, the lanes get every digest wrong."""

    def __init__(self):
        self.in_lanes, self.by_hashlib, self.lies = [], [], False

    def hash_together(self, files, on_block):
        results = hash_together(files, on_block)
        self.in_lanes += [result[0] for result in results if result]
        return [("0" * 64, b"") for _ in results] if self.lies else results

    def hash_file(self, path, *rest):
        self.by_hashlib.append(os.path.basename(path))
        return hashing.hash_file(path, *rest)


@pytest.fixture
def spy(hub, monkeypatch):
    """One core, with quick lanes, that starts hashing only once every file is waiting."""
    hub.add_repo("org/model", FILES)
    spy, added, add, taking = Spy(), [], HashQueue.add, HashQueue.taking

    def once_all_wait(*arguments):
        wait_until(lambda: len(added) >= len(FILES))
        return taking(*arguments)

    monkeypatch.setattr(HashQueue, "add", lambda *arguments: added.append(add(*arguments)))
    monkeypatch.setattr(HashQueue, "taking", once_all_wait)
    monkeypatch.setattr(lanes, "measured_lanes", lambda: Lanes(8, 0.001))
    monkeypatch.setattr(lanes, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)
    monkeypatch.setattr(hashes, "hash_file", spy.hash_file)
    for module in (hashes, finishing):
        monkeypatch.setattr(module, "hash_together", spy.hash_together)
    return spy


DIGESTS = sorted(hashlib.sha256(data).hexdigest() for data in FILES.values())


def test_a_check_proves_files_in_lanes(spy, folder):
    events = []
    assert fetchsafe.verify(write_files(folder, FILES), repo="org/model", progress=events.append).ok
    assert (sorted(spy.in_lanes), spy.by_hashlib) == (DIGESTS, [])
    last = [event for event in events if event.phase == "hashing"][-1]
    assert (last.done, last.files_done, last.active) == (sum(map(len, FILES.values())), len(FILES), ())


def test_hashlib_confirms_a_mismatch(spy, folder):
    flip(write_files(folder, FILES) / TWO)
    assert faults_in(fetchsafe.verify(folder, repo="org/model")) == {TWO: "mismatch"}
    assert (len(spy.in_lanes), spy.by_hashlib) == (len(FILES), [TWO])


def test_swapped_files_do_not_pass_in_lanes(spy, hub, folder):
    files = {name: safetensors_bytes(MIB + KIB, seed=seed) for seed, name in enumerate(FILES)}
    hub.add_repo("org/even", files)
    write_files(folder, files | {ONE: files[TWO], TWO: files[ONE]})
    assert faults_in(fetchsafe.verify(folder, repo="org/even")).keys() == {ONE, TWO}
    assert len(spy.in_lanes) == len(FILES)


@pytest.mark.parametrize("lies", [False, True])
def test_a_tree_is_hashed_before_its_digests_are_known_and_wrong_lanes_raise_no_alarm(spy, hub, tmp_path, lies):
    spy.lies = lies
    weights = [safetensors_bytes(MIB + KIB, seed=seed) for seed in range(len(FILES))]
    for number, data in enumerate(weights):
        hub.add_repo(f"org/m{number}", {"model.safetensors": data})
        write_files(tmp_path / "org" / f"m{number}", {"model.safetensors": data})
    assert fetchsafe.verify(tmp_path / "org", guess=True).ok
    assert (len(spy.in_lanes), len(spy.by_hashlib)) == (len(FILES), len(FILES) * lies)


def test_a_file_that_cannot_be_read_in_its_lane_is_unchecked(spy, folder, monkeypatch):
    read_into = lanes.SequentialFile.read_into

    def failing(file, offset, buffer):
        if offset and file.path.endswith(TWO):
            raise OSError(5, "Input/output error")
        return read_into(file, offset, buffer)

    monkeypatch.setattr(lanes.SequentialFile, "read_into", failing)
    report = fetchsafe.verify(write_files(folder, FILES), repo="org/model")
    assert (report.exit_code, faults_in(report), len(spy.in_lanes)) == (3, {TWO: "unreadable"}, len(FILES) - 1)


@pytest.fixture
def piled_up(spy, monkeypatch):
    """A download whose hashing begins only when all files have arrived."""
    all_arrived, arrived, finish, sync = threading.Event(), set(), finishing.Finisher.finish, finishing._sync

    def noting(finisher, file):
        finish(finisher, file)
        arrived.add(file)
        if len(arrived) == len(FILES):
            all_arrived.set()

    monkeypatch.setattr(finishing.Finisher, "follow", lambda *_: None)
    monkeypatch.setattr(finishing.Finisher, "finish", noting)
    monkeypatch.setattr(finishing, "_sync", lambda files: all_arrived.wait(60) and sync(files))
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    return spy


@pytest.mark.parametrize("lies", [False, True])
def test_a_download_hashes_its_backlog_in_lanes_and_wrong_lanes_cost_no_byte(piled_up, hub, folder, lies):
    piled_up.lies = lies
    assert fetchsafe.get("org/model", local_dir=folder).ok
    assert_holds(folder, FILES)
    assert (sorted(piled_up.in_lanes), hub.log.bytes_served()) == (DIGESTS, sum(map(len, FILES.values())))
    # Its block sums are right, since they narrow a repair down to one block.
    flip(folder / TWO)
    (finding,) = fetchsafe.verify(folder).findings
    assert finding.bytes_to_fetch == len(FILES[TWO]) - MIB


def test_wrong_bytes_are_not_published_from_a_lane(piled_up, hub, folder):
    hub.inject(faults.corrupt(), route="content", times=1)
    assert fetchsafe.get("org/model", local_dir=folder).ok
    assert_holds(folder, FILES)
    assert len(set(piled_up.in_lanes) - set(DIGESTS)) == 1
