"""A file of the user's that becomes the partial must be there to give back, byte for byte."""

import os
import struct

import pytest

from fetchsafe import NetworkError, clean
from mock_hub import faults
from tests.download.rig import BIG
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import write_files

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_files_are_adopted(rig):
    rig.tune(worth_adopting=0)
    rig.keep_connections()
    rig.publish({BIG: rig.files[BIG]})


def leave(rig, data):
    """With an aria2 control file that lists the first MiB. Returns the file's inode."""
    control = b"\0\1" + struct.pack(">IIIQQIBI", 0, 0, MIB, len(rig.files[BIG]), 0, 1, 0x80, 0)
    write_files(rig.folder, {BIG: bytes(data), f"{BIG}.aria2": control})
    os.utime(rig.folder / BIG, (0, 0))
    return (rig.folder / BIG).stat().st_ino


def set_aside(rig):
    return [path.read_bytes() for path in rig.folder.glob(f".fetchsafe/aside/**/{BIG}")]


def unfinished(data):
    """A listed MiB, a block that aria2c wrote and never listed, and holes."""
    kept = bytearray(data[:MIB].ljust(len(data), b"\0"))
    kept[2 * MIB : 2 * MIB + 20 * KIB] = data[2 * MIB : 2 * MIB + 20 * KIB]
    return kept


@pytest.mark.parametrize("tail", [b"", b"longer"])
def test_a_fine_tune_beside_a_stale_control_file_is_kept_whole(rig, tail):
    mine = safetensors_bytes(3 * MIB, seed=9) + tail
    inode = leave(rig, mine)
    rig.succeeds()
    assert set_aside(rig) == [mine]
    assert (rig.folder / BIG).stat().st_ino != inode


def test_a_true_partial_with_unlisted_blocks_is_continued_in_place(rig):
    inode = leave(rig, unfinished(rig.files[BIG]))
    assert rig.succeeds().bytes_fetched < len(rig.files[BIG]) - MIB
    assert ((rig.folder / BIG).stat().st_ino, set_aside(rig)) == (inode, [])


@pytest.mark.parametrize("edit_at", [50 * KIB, 2 * MIB + KIB], ids=["listed", "unlisted"])
def test_an_adopted_file_that_fails_the_digest_is_set_aside_as_it_was(rig, edit_at):
    mine = unfinished(rig.files[BIG])
    mine[edit_at : edit_at + 2052] = bytes(KIB) + b"mine" + bytes(KIB)
    inode = leave(rig, mine)
    rig.succeeds()
    assert ((rig.folder / BIG).stat().st_ino, set_aside(rig)) == (inode, [mine])


@pytest.fixture
def stranded(rig):
    """The user's bytes, which a run that broke off has left in its partial alone."""
    mine = unfinished(safetensors_bytes(3 * MIB, seed=9))
    leave(rig, mine)
    rig.hub.inject(faults.cut(after=100 * KIB), route="content", times=1)
    rig.hub.inject(faults.status(503, retry_after=86400), route="content", skip=1)
    with pytest.raises(NetworkError):
        rig.run(connections=1)
    rig.hub.heal()
    assert not (rig.folder / BIG).exists()
    return mine


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("larger_rival", [False, True])
def test_a_later_run_sets_a_stranded_file_aside(rig, stranded, force, larger_rival):
    if larger_rival:
        rig.leave_partial([(0, 2 * MIB)])
    download = rig.succeeds(force_download=force)
    assert set_aside(rig) == [stranded]
    assert any(finding.moved_to for finding in download.findings)


def test_clean_takes_a_stranded_file_for_one_set_aside(rig, stranded):
    (partial,) = rig.partials.glob("*.part")
    os.utime(partial, (0, 0))
    report = clean(str(rig.folder), set_aside=False, confirm=True)
    assert [finding.kind for finding in report.findings] == ["set-aside"] and partial.exists()
    clean(str(rig.folder), set_aside=True, confirm=True)
    assert list(rig.partials.iterdir()) == []
