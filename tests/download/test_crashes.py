"""A kill at each step of the write order, and what a power cut leaves."""

import itertools
import os
import sys
from pathlib import Path

import pytest

from mock_hub import faults
from tests.chaos.children import Get
from tests.chaos.inspection import bad_in_cache, bad_in_folder
from tests.download.rig import BIG, HELD_BYTES, REPO, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import repo_folder
from tests.support.process import sizes_now, wait_until
from tests.support.systems import WINDOWS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("into_cache", [False, True])
def test_a_kill_before_any_change_to_the_disk_leaves_what_the_next_run_finishes(rig, tmp_path, into_cache):
    data = random_bytes(40 * KIB)
    rig.publish({"a.dat": data, "sub/twin.dat": data}, lfs=["*.dat"])
    small_leases = {"smallest_lease": 16 * KIB, "largest_lease": 16 * KIB}
    rig.tune(unwritten_after=0.0)
    for step in itertools.count(step=5 if WINDOWS else 1):  # there, each child takes seconds to start
        place = tmp_path / str(step)
        flag = "--cache-dir" if into_cache else "--local-dir"
        rig.hub.log.clear()
        ending = Get(tmp_path, REPO, flag, place, "--connections", 1, tuning=small_leases, die_at=step).wait()
        root, inspect = (repo_folder(place, rig.repo), bad_in_cache) if into_cache else (place, bad_in_folder)
        assert inspect(root, {rig.repo.head: rig.files}) == [], step
        rig.succeeds(**{"cache_dir": place, "local_dir": None} if into_cache else {"local_dir": place})
        assert inspect(root, {rig.repo.head: rig.files}) == [], step
        assert rig.hub.log.bytes_served() <= len(data) + 24 * KIB, step  # the lease in flight
        assert not list(root.glob(".fetchsafe/partial/*.part")), step
        if ending != "killed":
            break
    assert (ending, step > 20) == (0, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_file_is_written_synced_renamed_and_linked_before_the_ref(rig, monkeypatch):
    rig.publish({BIG: rig.files[BIG]})
    steps, inodes = [], {}

    def spy(name, note):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (note(*args), real(*args))[1])

    def renamed(source, target):
        inodes[target] = os.lstat(source).st_ino
        steps.append(next((part for part in ("blobs", "snapshots", "refs") if part in Path(target).parts), None))

    spy("pwrite", lambda fd, *_: steps.append(("write", os.fstat(fd).st_ino)))
    spy("fsync", lambda fd: steps.append(("sync", os.fstat(fd).st_ino)))
    spy("replace", renamed)
    blob = (rig.succeeds(local_dir=None).path / BIG).stat().st_ino
    names = {("write", blob): "data", ("sync", blob): "sync", "blobs": "rename", "snapshots": "link", "refs": "ref"}
    order = [name for name, _ in itertools.groupby(names[step] for step in steps if step in names)]
    assert order == ["data", "sync", "rename", "link", "ref"]


@pytest.mark.parametrize("direct", [False, True])
def test_a_killed_download_is_continued(rig, tmp_path, direct):
    rig.hub.direct = direct
    rig.keep_connections()
    rig.publish({BIG: rig.files[BIG]})
    rig.hub.inject(faults.stall(at=2 * MIB + 1000))
    child = Get(tmp_path, REPO, "--local-dir", rig.folder, "--connections", 1)
    wait_until(lambda: any(size > 2 * MIB for size in sizes_now(rig.partials, "*.part")))
    child.kill()
    rig.hub.heal()
    assert rig.succeeds(connections=5).bytes_fetched <= size_of(rig.files) - MIB
    assert not list(rig.partials.glob("*.part"))


def overwrite(offset, data):
    return lambda old: old[:offset] + data + old[offset + len(data) :]


def same(old):
    return old


def zeroed(old):
    return bytes(len(old))


# What happens to the data and to the journal, and how many of the held bytes that may cost.
DAMAGE = {
    "a-flipped-byte": (overwrite(1000, b"rot"), same, 256 * KIB),
    "a-hole": (overwrite(300 * KIB, bytes(4 * KIB)), same, 256 * KIB),
    "data-zeroed": (zeroed, same, HELD_BYTES),
    "data-cut": (lambda old: old[: MIB + 5], same, MIB // 2),
    "data-emptied": (lambda old: b"", same, HELD_BYTES),
    "data-too-long": (lambda old: old + bytes(2 * MIB), same, 0),
    "data-gone": (lambda old: None, same, HELD_BYTES),
    "journal-zeroed": (same, zeroed, 16),
    "journal-gone": (same, lambda old: None, 16),
    "journal-garbage": (same, lambda old: random_bytes(len(old)), 16),
    "journal-cut": (same, lambda old: old[:-5], 256 * KIB),
    "journal-entry-flipped": (same, lambda old: old[:-20] + b"\xff" + old[-19:], 256 * KIB),
    "both-zeroed": (zeroed, zeroed, HELD_BYTES),
    "flipped-and-no-journal": (overwrite(1000, b"rot"), zeroed, 3 * MIB),
}


@pytest.mark.parametrize(("to_data", "to_journal", "cost"), DAMAGE.values(), ids=DAMAGE)
def test_damage_between_runs_costs_only_what_it_must(rig, to_data, to_journal, cost):
    rig.keep_connections()
    partial = rig.leave_partial()
    for path, damage in ((Path(partial.data), to_data), (Path(partial.journal), to_journal)):
        if (left := damage(path.read_bytes())) is None:
            path.unlink()
        else:
            path.write_bytes(left)
    rig.succeeds()
    assert rig.hub.log.bytes_served() <= size_of(rig.files) - HELD_BYTES + cost


def test_wrong_bytes_from_an_earlier_run_are_replaced(rig):
    right, rig.files[BIG] = rig.files[BIG], random_bytes(len(rig.files[BIG]))
    partial = rig.leave_partial()
    rig.files[BIG] = right
    for path in (partial.data, partial.journal):
        os.rename(path, path.replace(partial.key, rig.repo.blob(BIG).sha256))
    rig.succeeds()
    assert "the digest does not match" in rig.said("retry")


def test_the_partials_of_two_runs_are_joined(rig):
    rig.keep_connections()
    rig.leave_partial([(0, MIB)])
    rig.leave_partial([(MIB // 2, 2 * MIB)])
    assert rig.succeeds().bytes_fetched == size_of(rig.files) - 2 * MIB
    assert list(rig.partials.iterdir()) == []
