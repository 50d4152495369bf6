"""Updates from unusual predecessors, and through sources that misbehave."""

import hashlib
import json
import struct

import pytest

import fetchsafe
from fetchsafe.formats import matching
from fetchsafe.runtime.monitor import Progress
from mock_hub import faults
from tests.commands.test_updates import MENDED, NAME, OLD, OTHERS, TENSORS, checkpoint, publish
from tests.download.tuning import SHORT_PAUSES, tuned
from tests.support.builders import KIB, MIB
from tests.support.folders import repo_folder, write_files


@pytest.fixture(autouse=True)
def _small_files_are_updated():
    with tuned(worth_updating=MIB, **SHORT_PAUSES):
        yield


def test_a_download_that_hf_began_does_not_prevent_the_update(hub, cache):
    repo = hub.add_repo("org/model", {NAME: OLD})
    fetchsafe.get("org/model")
    repo.commit({NAME: MENDED})
    write_files(repo_folder(cache, repo), {f"blobs/{hashlib.sha256(MENDED).hexdigest()}.incomplete": MENDED[:MIB]})
    download = fetchsafe.get("org/model")
    assert download.bytes_fetched < 0.02 * len(MENDED)
    assert download.files[0].bytes_reused == len(MENDED) - MIB


def test_a_mirror_that_is_a_cache_supplies_an_earlier_commit(hub, folder):
    publish(hub, OLD, MENDED, cache_dir=folder)
    assert fetchsafe.get("org/model", mirrors=[str(folder)]).bytes_fetched < 0.02 * len(MENDED)


@pytest.mark.parametrize("zeros", [0, KIB, 40 * KIB])
def test_a_mirror_supplies_an_earlier_version_of_the_same_size(hub, folder, zeros):
    padded = TENSORS[0][:77] + bytes(zeros) + TENSORS[0]
    new = checkpoint([padded, *OTHERS[:7], *TENSORS[7:]])
    hub.add_repo("org/model", {NAME: new})
    write_files(folder, {NAME: checkpoint([padded, *TENSORS])})
    assert fetchsafe.get("org/model", mirrors=[str(folder)]).bytes_fetched < 0.15 * len(new)


def test_a_predecessor_may_claim_tensors_far_past_its_end(hub, folder):
    hub.add_repo("org/model", {NAME: MENDED})
    header = json.dumps({"t0": {"dtype": "U8", "shape": [64 * KIB], "data_offsets": [2**63, 2**63 + 64 * KIB]}})
    write_files(folder, {NAME: struct.pack("<Q", len(header)) + header.encode() + MENDED})
    assert (fetchsafe.get("org/model", mirrors=[str(folder)]).path / NAME).read_bytes() == MENDED


def test_an_endless_header_is_parsed_no_further_than_it_was_fetched(hub, monkeypatch):
    publish(hub, OLD, MENDED)
    half_a_billion_strings = b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 1) + b"k" + struct.pack("<IIQ", 9, 8, 1 << 29)
    hub.inject(faults.other_file(half_a_billion_strings.ljust(len(MENDED), b"\0")), route="content", times=3)
    layout_of = matching.layout_of

    def watched(read_at, size):
        def read(offset, count):
            data = read_at(offset, count)
            assert offset == 0 or not data or offset < hub.log.bytes_served() + 64 * KIB
            return data

        return layout_of(read, size)

    monkeypatch.setattr(matching, "layout_of", watched)
    assert (fetchsafe.get("org/model").path / NAME).read_bytes() == MENDED


def test_a_source_that_drips_is_left_for_another(hub, make_hub):
    mirror = make_hub(mirror_of=hub, direct=True)
    publish(hub, OLD, MENDED)
    hub.inject(faults.trickle(100), route="content")
    with tuned(worth_updating=MIB, **SHORT_PAUSES | {"silence": 1.0}):
        assert (fetchsafe.get("org/model", mirrors=[mirror.url]).path / NAME).read_bytes() == MENDED


def test_progress_is_not_negative_while_samples_are_taken(hub):
    publish(hub, OLD, MENDED)
    hub.inject(faults.latency(0.05), route="content")
    events = []
    fetchsafe.get("org/model", progress=events.append)
    assert min(event.done for event in events if isinstance(event, Progress)) >= 0


def test_only_the_longest_of_very_many_runs_are_copied():
    matches = [matching.Match(10 * index, 10 * index + 1 + index % 5, index) for index in range(10_000)]
    runs = matching.agreeing_runs(matches, {0: True})
    assert (len(runs), sum(end - start == 5 for start, end, _ in runs)) == (2048, 2000)
    assert runs == sorted(runs)


def test_a_users_fine_tune_serves_as_the_predecessor_and_is_kept(hub, folder):
    mine = checkpoint([data[:999] + b"mine" + data[1003:] for data in TENSORS], "my own work")
    publish(hub, OLD, MENDED, local_dir=folder).write_bytes(mine)
    download = fetchsafe.get("org/model", local_dir=folder)
    assert (folder / NAME).read_bytes() == MENDED
    assert (folder / download.findings[0].moved_to).read_bytes() == mine
