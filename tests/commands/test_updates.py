"""What an update costs when an earlier version of the file is here."""

import json
import sys

import pytest

import fetchsafe
from mock_hub import faults
from tests.download.tuning import SHORT_PAUSES, tuned
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import write_files

NAME = "model.safetensors"
TENSORS = [random_bytes(64 * KIB, seed) for seed in range(70)]
OTHERS = [tensor[::-1] for tensor in TENSORS]


def checkpoint(tensors, note=""):
    header, offset = {"__metadata__": {"note": note}}, 0
    for index, data in enumerate(tensors):
        header[f"t{index}"] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(tensors)


OLD, MENDED = checkpoint(TENSORS), checkpoint(TENSORS, "mended")


@pytest.fixture(autouse=True)
def _small_files_are_updated():
    with tuned(worth_updating=MIB, **SHORT_PAUSES):
        yield


@pytest.fixture(params=["cache", "folder"])
def place(request, folder):
    return {"local_dir": folder} if request.param == "folder" else {}


def publish(hub, old, new, name=NAME, **place):
    """Fetch `old`, and commit `new`. Returns where the old file is."""
    repo = hub.add_repo("org/model", {name: old})
    path = fetchsafe.get("org/model", **place).path / name
    repo.commit({name: new})
    hub.log.clear()
    return path


def update(hub, old, new, name=NAME, **place):
    """Returns the share of the file that was served, and the share that is reported as reused."""
    old_path, events = publish(hub, old, new, name, **place), []
    download = fetchsafe.get("org/model", progress=events.append, **place)
    assert (download.path / name).read_bytes() == new
    assert place or old_path.read_bytes() == old
    assert not download.findings
    assert not [event for event in events if getattr(event, "kind", None) == "warning"]
    assert hub.log.resolves() == 1
    assert download.bytes_fetched == hub.log.bytes_served()
    return hub.log.bytes_served() / len(new), download.files[0].bytes_reused / len(new)


def test_a_gguf_with_a_new_chat_template_costs_under_2_percent(hub, place, tmp_path, monkeypatch):
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    from gguf.scripts import gguf_new_metadata

    old, new = tmp_path / "old.gguf", tmp_path / "new.gguf"
    writer = gguf.GGUFWriter(old, "llama")
    writer.add_chat_template("{{ messages }}")
    writer.add_token_list([f"token{number}" for number in range(2500)])
    for index, data in enumerate(TENSORS):
        writer.add_tensor(f"blk.{index}.weight", numpy.frombuffer(data * 2, "f4"))
        writer.add_tensor(f"blk.{index}.norm", numpy.frombuffer(data[:100], "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    monkeypatch.setattr(sys, "argv", ["mend", str(old), str(new), "--chat-template", "{{ mended }}" * 20])
    gguf_new_metadata.main()
    assert new.stat().st_size != old.stat().st_size
    cost, reused = update(hub, old.read_bytes(), new.read_bytes(), "model.gguf", **place)
    assert cost < 0.02
    assert reused > 0.98
    assert len(hub.log.requests("content")) <= 20


def test_a_new_safetensors_header_costs_under_2_percent(hub, place):
    assert update(hub, OLD, MENDED, **place)[0] < 0.02
    assert len(hub.log.requests("content")) <= 20


def test_a_header_that_has_grown_much_is_found(hub):
    assert update(hub, OLD, checkpoint(TENSORS, "long" * 50_000))[0] < 0.06


@pytest.mark.parametrize("note", ["", "step 2000"])
def test_a_tenth_of_the_tensors_costs_under_15_percent(hub, place, note):
    tensors = [OTHERS[index] if index % 10 == 3 else data for index, data in enumerate(TENSORS)]
    assert 0.1 < update(hub, OLD, checkpoint(tensors, note), **place)[0] < 0.15


def test_a_large_tensor_with_unchanged_edges_is_seen_to_differ(hub):
    old, new = (TENSORS[0] + b"".join(rows[:4]) + TENSORS[1] for rows in (TENSORS, OTHERS))
    assert update(hub, checkpoint([old, *TENSORS]), checkpoint([new, *TENSORS]))[0] < 0.1


def test_a_fine_tune_costs_at_most_102_percent(hub, place):
    cost, reused = update(hub, OLD, checkpoint(OTHERS), **place)
    assert cost <= 1.02
    assert not reused
    assert sum(record.bytes_sent <= KIB for record in hub.log.requests("content")) <= 17


@pytest.mark.parametrize("base", [OLD, MENDED, checkpoint(OTHERS[:7] + TENSORS[7:])], ids=["alone", "header", "tenth"])
def test_a_change_that_the_samples_miss_costs_at_most_102_percent(hub, place, base):
    cost, reused = update(hub, OLD, base[:-9007] + b"changed" + base[-9000:], **place)
    assert 1 < cost <= 1.02
    assert not reused


def test_a_missed_change_blames_neither_of_two_sources(hub, make_hub, cli):
    mirror, new = make_hub(mirror_of=hub), MENDED[:-9007] + b"changed" + MENDED[-9000:]
    publish(hub, OLD, new)
    result = cli("get", "org/model", "--mirror", mirror.url, "--json")
    assert (result.code, result.json["findings"]) == (0, [])
    assert "warning" not in result.stderr
    assert result.json["bytes_fetched"] <= 1.02 * len(new)


def test_another_format_is_tried_as_a_prefix(hub, place):
    old = b"".join(TENSORS)
    assert update(hub, old, old + random_bytes(200 * KIB), "data.raw", **place)[0] < 0.05


def test_the_summary_says_what_was_reused(hub, cli):
    publish(hub, OLD, MENDED)
    assert f"reused 4.6 MB from the earlier version of {NAME}" in cli("get", "org/model").stderr


def test_force_reuses_nothing(hub):
    publish(hub, OLD, MENDED)
    assert fetchsafe.get("org/model", force_download=True).bytes_fetched == len(MENDED)


def test_a_version_of_unknown_origin_is_used_and_set_aside(hub, folder):
    hub.add_repo("org/model", {NAME: MENDED})
    write_files(folder, {NAME: OLD})
    download = fetchsafe.get("org/model", local_dir=folder)
    assert download.bytes_fetched < 0.02 * len(MENDED)
    assert (folder / download.findings[0].moved_to).read_bytes() == OLD


def test_a_mirror_folder_supplies_the_earlier_version(hub, folder):
    hub.add_repo("org/model", {NAME: MENDED})
    write_files(folder, {NAME: OLD})
    assert fetchsafe.get("org/model", mirrors=[str(folder)]).bytes_fetched < 0.02 * len(MENDED)


def test_it_works_through_a_mirror_alone(hub, make_hub):
    mirror = make_hub(mirror_of=hub, direct=True)
    publish(hub, OLD, MENDED)
    hub.inject(faults.status(503), route="resolve")
    assert fetchsafe.get("org/model", mirrors=[mirror.url]).bytes_fetched < 0.02 * len(MENDED)


def test_the_old_file_stays_whole_when_the_new_one_cannot_be_verified(hub, place):
    old_path = publish(hub, OLD, MENDED, **place)
    hub.inject(faults.other_file(checkpoint(TENSORS, "wrong!")))
    with pytest.raises(fetchsafe.IntegrityError):
        fetchsafe.get("org/model", **place)
    assert old_path.read_bytes() == OLD


@pytest.mark.parametrize("fault", [faults.status(500), faults.status(429, retry_after=0), faults.cut()])
def test_a_failed_sample_is_tried_again(hub, fault):
    publish(hub, OLD, MENDED)
    hub.inject(fault, route="content", skip=2, times=1)
    assert fetchsafe.get("org/model").bytes_fetched < 0.02 * len(MENDED)


def test_samples_keep_to_the_number_of_connections(hub):
    publish(hub, OLD, MENDED)
    hub.inject(faults.latency(0.01), route="content")
    assert fetchsafe.get("org/model", connections=1).files[0].bytes_reused
    assert len({record.connection for record in hub.log.requests("content")}) == 1


def test_a_source_without_ranges_sends_the_whole_file(hub):
    publish(hub, OLD, MENDED)
    hub.inject(faults.ignore_range())
    assert (fetchsafe.get("org/model").path / NAME).read_bytes() == MENDED


def test_an_update_from_modelscope_costs_its_header(scope):
    repo = scope.add_repo("org/model", {NAME: OLD})
    fetchsafe.get("modelscope://org/model")
    repo.commit({NAME: MENDED})
    download = fetchsafe.get("modelscope://org/model")
    assert (download.path / NAME).read_bytes() == MENDED
    assert download.bytes_fetched < len(MENDED) / 10
