"""A tested file is replaced only if it proves to be a damaged copy. These tests drive the planner itself."""

import json
import os
import shutil
import sys

import pytest

from fetchsafe.catalog import Access
from fetchsafe.core.model import RepoId
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import make_plan
from fetchsafe.download.transfer import download
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import open_session
from fetchsafe.stores import disk
from fetchsafe.stores.folder import FolderDestination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from mock_hub import faults
from tests.download.rig import BIG, REPO, SMALL, rig  # noqa: F401
from tests.download.tuning import tuned
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes
from tests.support.folders import read_files, write_files

pytestmark = pytest.mark.slow

# ruff: noqa: F811
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")


def mend(rig, *, together=(), cache=None, **settings):
    """Mends with every file under test."""
    rig.hub.log.clear()
    with open_session(Settings.load(**settings), None) as session:
        listing = session.catalog.file_list(RepoId(REPO), "main")
        kind, place = (CacheDestination, cache) if cache else (FolderDestination, rig.folder)
        destination = kind(str(place), listing.repo, listing.commit)
        entries, copies = list(listing.entries.values()), LocalCopies(session)
        options = {"trust_stamps": False, "tested": listing.entries, "together": together}
        plan = make_plan(session, destination, listing, entries, copies, **options)
        access = Access(listing.commit, branch="main")
        return session.loop.call(lambda: download(session, destination, plan, access, check_space=True))


def rewritten(data, start, length):
    return data[:start] + bytes(byte ^ 0x55 or 1 for byte in data[start : start + length]) + data[start + length :]


def zeroed(data, start, length):
    return data[:start] + bytes(length) + data[start + length :]


def pruned(data):
    sparse = bytearray(data)
    sparse[KIB::8] = bytes(len(sparse[KIB::8]))
    return bytes(sparse)


def lay(rig, changed):
    write_files(rig.folder, rig.files | changed)
    rig.keep_connections()


def assert_left(rig, outcome, name, data):
    assert (list(outcome.left), outcome.faults, outcome.findings) == ([name], [], [])
    assert (rig.folder / name).read_bytes() == data
    assert not [*rig.partials.glob("*.part"), *rig.partials.glob("*.journal")]
    assert not (rig.folder / ".fetchsafe/aside").exists()


def assert_mended(rig, outcome):
    assert (outcome.left, outcome.held_back, outcome.faults) == ({}, set(), [])
    assert read_files(rig.folder) == rig.files
    assert not [*rig.partials.glob("*.part"), *rig.partials.glob("*.journal")]


DAMAGE = {
    "a flipped byte": lambda data: rewritten(data, 2 * MIB + 7, 1),
    "a bad sector": lambda data: rewritten(data, MIB, 4 * KIB),
    "a hole": lambda data: zeroed(data, MIB, MIB + 5),
    "a cut": lambda data: data[: MIB + 3],
    "a cut and a flip": lambda data: rewritten(data[: 2 * MIB], 5000, 1),
    "a cut and a hole": lambda data: zeroed(data[: 2 * MIB], 8 * KIB, 64 * KIB),
    "a surplus": lambda data: data + b"more" * 5000,
    "a surplus and a flip": lambda data: rewritten(data, 5000, 1) + b"more",
    "a web page": lambda _: b"<!doctype html><title>Sign in</title>",
    "nothing": lambda _: b"",
}
WORK = {
    "one byte more than a sector": lambda data: rewritten(data, MIB + 100_000, 4 * KIB + 1),
    "a fine-tune": lambda _: safetensors_bytes(3 * MIB, seed=5),
    "a cut fine-tune": lambda _: safetensors_bytes(3 * MIB, seed=5)[: 2 * MIB],
    "a smaller model": lambda _: safetensors_bytes(MIB, seed=5),
    "a larger model": lambda _: safetensors_bytes(4 * MIB, seed=5),
    "a pruned model": pruned,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("has_block_sums", [False, True])
def test_damage_passes_and_is_mended(rig, damage, has_block_sums):
    if has_block_sums:
        rig.succeeds()
    lay(rig, {BIG: DAMAGE[damage](rig.files[BIG])})
    assert_mended(rig, mend(rig))
    assert rig.hub.log.bytes_served() <= len(rig.files[BIG]) + (MIB if "and" in damage else 0)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("right_bytes", ["from the hub", "with block sums", "from the cache", "without ranges"])
def test_work_fails_and_stays(rig, work, right_bytes):
    if right_bytes == "with block sums":
        rig.succeeds()
    elif right_bytes == "from the cache":
        rig.succeeds(local_dir=None)
    elif right_bytes == "without ranges":
        rig.hub.inject(faults.ignore_range())
    lay(rig, {BIG: (mine := WORK[work](rig.files[BIG]))})
    assert_left(rig, mend(rig), BIG, mine)
    assert right_bytes != "from the cache" or rig.hub.log.bytes_served() == 0


@pytest.mark.parametrize(("damage", "cost"), [("a cut", lambda size: size - MIB - 3), ("a surplus", lambda _: 0)])
def test_a_cut_or_overlong_file_fetches_only_what_it_lacks(rig, damage, cost):
    lay(rig, {BIG: DAMAGE[damage](rig.files[BIG])})
    outcome = mend(rig)
    assert outcome.bytes_fetched == rig.hub.log.bytes_served() == cost(len(rig.files[BIG]))


def test_a_source_without_ranges_sends_a_damaged_file_once(rig):
    rig.hub.inject(faults.ignore_range())
    lay(rig, {BIG: DAMAGE["a flipped byte"](rig.files[BIG])})
    assert_mended(rig, outcome := mend(rig))
    assert outcome.bytes_fetched == len(rig.files[BIG])


def test_a_local_copy_mends_without_the_network(rig):
    rig.succeeds(local_dir=None)
    lay(rig, {BIG: DAMAGE["a cut and a flip"](rig.files[BIG])})
    assert_mended(rig, mend(rig))
    assert rig.hub.log.bytes_served() == 0


@pytest.mark.parametrize(
    "tuned_part", ["all", "the last layer", "the last rows of the embedding", "all, and it is cut"]
)
def test_a_large_fine_tune_is_told_by_less_than_a_mebibyte(rig, tuned_part):
    data = safetensors_bytes(24 * MIB, names=["embed", *(f"layer{number:02}" for number in range(11))])
    rig.publish({BIG: data})
    end_of_embedding = len(data) - 22 * MIB
    mine = {
        "all": lambda: data[:2000] + random_bytes(len(data) - 2000),
        "the last layer": lambda: data[: -2 * MIB] + random_bytes(2 * MIB),
        "the last rows of the embedding": lambda: rewritten(data, end_of_embedding - 6 * KIB, 6 * KIB),
        "all, and it is cut": lambda: data[:2000] + random_bytes(4 * MIB),
    }[tuned_part]()
    lay(rig, {BIG: mine})
    assert_left(rig, mend(rig), BIG, mine)
    assert rig.hub.log.bytes_served() < MIB


@pytest.mark.parametrize(
    ("size", "changed", "passes"), [(10, 1, True), (10, 2, False), (1000, 10, True), (1000, 11, False)]
)
def test_a_small_binary_file_may_differ_in_one_byte_or_one_in_a_hundred(rig, size, changed, passes):
    rig.publish({"table.dat": (data := b"\xff" * size)})
    lay(rig, {"table.dat": rewritten(data, 3, changed)})
    assert bool(mend(rig).left) != passes
    assert ((rig.folder / "table.dat").read_bytes() == data) == passes


@pytest.mark.parametrize(
    ("edit", "passes"),
    [
        (lambda text: text.replace(b"mock", b"mack"), False),
        (lambda text: text + b"\n", False),
        (lambda text: text.replace(b"mock", b"m"), False),
        (lambda text: text[:-1], True),
        (lambda text: text[:40], True),
        (lambda text: text.replace(b"mock", b"m\xefck"), True),
        (lambda text: text.replace(b":", b";", 1), True),
    ],
)
def test_well_formed_text_passes_only_if_it_is_cut_short(rig, edit, passes):
    lay(rig, {SMALL: (mine := edit(rig.files[SMALL]))})
    outcome = mend(rig)
    if passes:
        assert_mended(rig, outcome)
        assert [open(finding.moved_to, "rb").read() for finding in outcome.findings] == [mine]  # noqa: SIM115
    else:
        assert_left(rig, outcome, SMALL, mine)


def test_a_file_that_nobody_has_written_since_it_was_verified_has_rotted(rig):
    download = rig.succeeds()
    (rig.folder / BIG).write_bytes(rewritten(rig.files[BIG], MIB, 100 * KIB))
    digest = next(file.digest for file in download.files if file.path == BIG)
    with (rig.folder / ".fetchsafe/stamps.jsonl").open("a") as stamps:
        stamps.write(json.dumps([1, BIG, digest, *disk.stat_of(str(rig.folder / BIG))]) + "\n")
    assert_mended(rig, mend(rig))


@needs_links
def test_a_link_to_a_fine_tune_stays_a_link(rig, tmp_path):
    lay(rig, {})
    (tmp_path / "tuned").write_bytes(mine := WORK["a fine-tune"](None))
    (rig.folder / BIG).unlink()
    (rig.folder / BIG).symlink_to("../tuned")
    assert_left(rig, mend(rig), BIG, mine)
    assert os.readlink(rig.folder / BIG) == "../tuned"


@needs_links
def test_a_snapshots_link_to_an_edited_file_stays_although_the_blob_is_right(rig, tmp_path, cache):
    link = rig.succeeds(local_dir=None).path / SMALL
    (tmp_path / "edited").write_bytes(b'{"mine": true}')
    link.unlink()
    link.symlink_to(tmp_path / "edited")
    assert list(mend(rig, cache=cache).left) == [SMALL]
    assert link.resolve() == tmp_path / "edited"


@pytest.fixture
def shards(rig):
    rig.publish({f"{name}.safetensors": safetensors_bytes(3 * MIB, seed=seed) for seed, name in enumerate("abcd")})
    return list(rig.files)


def test_no_weights_of_a_model_are_replaced_or_added_if_one_is_left(rig, shards):
    flipped, cut, tuned_shard, absent = shards
    changed = {flipped: DAMAGE["a flipped byte"](rig.files[flipped]), cut: rig.files[cut][:MIB]}
    lay(rig, changed | {tuned_shard: WORK["a fine-tune"](None)})
    (rig.folder / absent).unlink()
    before = read_files(rig.folder)
    outcome = mend(rig, together=[shards])
    assert (list(outcome.left), outcome.held_back, outcome.faults) == ([tuned_shard], {flipped, cut, absent}, [])
    assert read_files(rig.folder) == before
    assert rig.hub.log.files_served() == {flipped, tuned_shard}

    assert list(mend(rig).left) == [tuned_shard]
    assert read_files(rig.folder) == rig.files | {tuned_shard: before[tuned_shard]}
    assert rig.hub.log.bytes_served(flipped) < 3 * MIB  # the first comparison is not repeated


def test_a_model_with_a_file_that_could_not_be_tested_is_held_back(rig, shards):
    lay(rig, {name: DAMAGE["a flipped byte"](rig.files[name]) for name in shards[:2]})
    rig.hub.inject(faults.status(404), file=shards[0])
    before = read_files(rig.folder)
    outcome = mend(rig, together=[shards])
    assert (outcome.left, outcome.held_back, len(outcome.faults)) == ({}, {shards[1]}, 1)
    assert read_files(rig.folder) == before


def test_identical_files_are_each_tested_and_fetched_once(rig):
    data = rig.files[BIG]
    rig.publish(dict.fromkeys(["a.safetensors", "b.safetensors", "c.safetensors", "d.safetensors"], data))
    mine = {"c.safetensors": WORK["a fine-tune"](None)}
    lay(rig, {"a.safetensors": rewritten(data, MIB, 1), "b.safetensors": rewritten(data, 2 * MIB, 1)} | mine)
    (rig.folder / "d.safetensors").unlink()
    assert list(mend(rig).left) == ["c.safetensors"]
    assert read_files(rig.folder) == rig.files | mine
    assert rig.hub.log.bytes_served() < len(data) + MIB


@pytest.mark.parametrize("liar", ["endpoint", "mirror"])
def test_one_source_that_sends_wrong_bytes_does_not_pass_damage_off_as_work(rig, make_hub, liar):
    mirror = make_hub()
    mirror.add_repo(REPO, rig.files)
    (mirror if liar == "mirror" else rig.hub).inject(faults.other_file(WORK["a fine-tune"](None)), file=BIG)
    lay(rig, {BIG: DAMAGE["a flipped byte"](rig.files[BIG])})
    assert_mended(rig, mend(rig, mirrors=[mirror.url]))


def test_a_wrong_partial_does_not_pass_damage_off_as_work(rig):
    name = rig.leave_partial()
    with open(name.data, "r+b") as partial:
        partial.write(random_bytes(MIB))
    lay(rig, {BIG: DAMAGE["a flipped byte"](rig.files[BIG])})
    assert_mended(rig, mend(rig))


def test_a_comparison_that_broke_off_goes_on_where_it_was(rig):
    lay(rig, {BIG: rewritten(rig.files[BIG], 3 * MIB - 100 * KIB, 1)})
    rig.hub.inject(faults.cut(at=2 * MIB), file=BIG)
    rig.hub.inject(faults.status(404), file=BIG, route="content", skip=14)
    with tuned(patience=0.05, longest_patience=0.1):
        assert mend(rig, connections=1).faults
    first = rig.hub.log.bytes_served()
    rig.hub.heal()
    assert_mended(rig, mend(rig))
    assert first > MIB // 2
    assert rig.hub.log.bytes_served() < len(rig.files[BIG]) - first // 2


def test_a_file_that_is_written_during_the_comparison_stays(rig, tmp_path):
    lay(rig, {BIG: DAMAGE["a flipped byte"](rig.files[BIG])})
    (tmp_path / "new").write_bytes(mine := WORK["a fine-tune"](None))
    rig.hub.inject(
        faults.call(lambda *_: shutil.move(tmp_path / "new", rig.folder / BIG) and None), route="content", times=1
    )
    assert list(mend(rig).left) == [BIG]
    assert (rig.folder / BIG).read_bytes() == mine


def test_a_fine_tune_is_told_by_a_mirror_while_the_endpoint_sends_nothing(rig, make_hub):
    mirror = make_hub()
    mirror.add_repo(REPO, rig.files)
    rig.hub.inject(faults.status(503), route="resolve")
    lay(rig, {BIG: (mine := WORK["a fine-tune"](None))})
    assert_left(rig, mend(rig, mirrors=[mirror.url]), BIG, mine)


def test_repair_mends_a_flipped_byte_and_leaves_a_fine_tune_until_told_otherwise(rig, shards, fetchsafe):
    rig.succeeds()
    lay(rig, {shards[0]: DAMAGE["a flipped byte"](rig.files[shards[0]])})
    assert fetchsafe("repair", rig.folder).code == 0
    lay(rig, mine := {shards[0]: WORK["a fine-tune"](None)})
    assert (fetchsafe("repair", rig.folder, "--yes").code, read_files(rig.folder)) == (1, rig.files | mine)
    assert (fetchsafe("repair", rig.folder, "--replace-changed").code, read_files(rig.folder)) == (0, rig.files)
    assert (fetchsafe("repair", "--undo", rig.folder).code, read_files(rig.folder)) == (0, rig.files | mine)


def weights(kind, count, seed, nudged=False):
    """As a trained model has them. `nudged` gives the same numbers after a little more training."""
    import numpy as np

    numbers = np.random.default_rng(seed).normal(0, 0.02, count) + nudged * np.random.default_rng(7).normal(
        0, 0.002, count
    )
    data = numbers.astype("<f4")
    return (data if kind == "f32" else (data.view("<u4") >> 16).astype("<u2")).tobytes()


@pytest.mark.parametrize("kind", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("change", "start", "passes"),
    [
        ("a tuned row", 100_200, False),
        ("a tuned row", 102_400, False),
        ("a new row", 100_200, False),
        ("a sector of other weights", 102_400, True),
        ("garbage", 100_200, True),
    ],
)
def test_one_row_of_other_numbers_is_work_and_a_spoilt_sector_is_not(rig, kind, change, start, passes):
    width = 4 if kind == "f32" else 2
    rig.publish({"weights.bin": (data := weights(kind, MIB // 2, 0))})
    part = {
        "a tuned row": weights(kind, MIB // 2, 0, nudged=True)[start : start + 768 * width],
        "a new row": weights(kind, 768, 1),
        "a sector of other weights": weights(kind, 4 * KIB // width, 1),
        "garbage": random_bytes(3000),
    }[change]
    lay(rig, {"weights.bin": (mine := data[:start] + part + data[start + len(part) :])})
    outcome = mend(rig)
    assert_mended(rig, outcome) if passes else assert_left(rig, outcome, "weights.bin", mine)
