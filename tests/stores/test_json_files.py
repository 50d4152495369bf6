"""JSON in bounded memory: small files whole, and large file lists in batches, packed and shared."""

import hashlib
import json
import tracemalloc

import pytest
import xxhash

import fetchsafe
from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.stores import hf_files, json_files
from fetchsafe.stores.json_files import load_json, parse_json
from fetchsafe.stores.state.records import Record, read_record, write_record
from tests.support.origins import faults_in

COMMIT = "c" * 40


def manifest_of(count):
    entries = {}
    for number in range(count):
        path, digest = f'data/模型 "files": {{{number}}}.parquet', hashlib.sha256(b"%d" % number).hexdigest()
        lfs = Entry(path, number, Digest("sha256", digest), digest[:40], digest[::-1])
        entries[path] = lfs if number % 5 else Entry(path, number, Digest("git-sha1", digest[:40]))
    return FileList(RepoId("org/data", "dataset"), COMMIT, entries)


@pytest.fixture
def home(home):
    (home / "models--org--data/.fetchsafe").mkdir(parents=True)
    return home / "models--org--data"


def save(home, manifest):
    state = str(home / ".fetchsafe")
    write_record(state, Record(manifest, None, selected=set(manifest.entries)))
    hf_files.write_tree(str(home), manifest, state)
    return state, home / f".fetchsafe/records/{COMMIT}.json", home / f"trees/{COMMIT}.json"


@pytest.mark.parametrize("count", [0, 1, 4000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_file_lists_are_plain_json_and_read_back_in_any_layout(home, count, encoding):
    state, record, tree = save(home, manifest := manifest_of(count))
    document = json.loads(record.read_bytes())
    assert document.pop("checksum") == xxhash.xxh3_64_hexdigest(json.dumps(document).encode())
    for path in (record, tree):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False, sort_keys=path == tree)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_record(state, COMMIT).file_list == manifest
    assert hf_files.read_tree(str(home), COMMIT) == manifest.entries


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data + b"x",
        lambda data: data.replace(b', "data/', b' "data/'),
        lambda data: data.replace(b'"files": {"', b'"files": {,"'),
        lambda data: data.replace(b'"files": {"', b'"files": {"a": ' + b"[" * 10**6 + b'"'),
    ],
)
def test_a_broken_file_list_is_a_value_error(home, spoil):
    state, *paths = save(home, manifest_of(3000))
    for path in paths:
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError):
        read_record(state, COMMIT)
    with pytest.raises(ValueError):
        hf_files.read_tree(str(home), COMMIT)


def test_a_file_list_in_memory_is_shared_only_with_an_equal_one(home):
    state, _, tree = save(home, manifest := manifest_of(2000))
    ours = read_record(state, COMMIT).file_list.entries
    assert hf_files.read_tree(str(home), COMMIT) is ours
    original, name = tree.read_bytes(), max(manifest.entries)
    for edit in (lambda files: files.pop(name), lambda files: files[name].update(size=1)):
        edit((document := json.loads(original))["files"])
        tree.write_text(json.dumps(document), encoding="ascii")
        assert not hf_files.same_files(hf_files.read_tree(str(home), COMMIT), ours)


def test_an_entry_takes_little_memory_and_too_many_are_refused(home, monkeypatch):
    save(home, manifest_of(5000))
    tracemalloc.start()
    try:
        entries = hf_files.read_tree(str(home), COMMIT)
        assert tracemalloc.get_traced_memory()[0] < 350 * len(entries)
    finally:
        tracemalloc.stop()
    del entries
    monkeypatch.setattr(json_files, "memory_allowance", lambda: 10**6)
    with pytest.raises(json_files.TooLargeError, match="too many files"):
        hf_files.read_tree(str(home), COMMIT)


@pytest.mark.parametrize("limit", ["memory", "size"])
@pytest.mark.parametrize("place", ["cache", "folder"])
def test_a_record_past_a_limit_is_unchecked_and_kept(hub, folder, monkeypatch, place, limit):
    repo = hub.add_repo("org/many", {f"{number}.txt": b"%d" % number for number in range(20)})
    path = fetchsafe.get(repo.id, local_dir=folder if place == "folder" else None).path
    (record,) = (folder if place == "folder" else path.parents[1]).glob(".fetchsafe/records/*.json")
    before = record.read_bytes()
    # This much memory would hold the entries, but not their check.
    patch = ("memory_allowance", lambda: 20_000) if limit == "memory" else ("LARGEST_FILE_LIST", len(before) - 1)
    monkeypatch.setattr(json_files, *patch)
    for report in fetchsafe.verify(path), fetchsafe.repair(path):
        assert (report.exit_code, list(faults_in(report))) == (3, [f".fetchsafe/records/{record.name}"])
    with pytest.raises(fetchsafe.DiskError):
        fetchsafe.get(repo.id, "0.txt", local_dir=folder if place == "folder" else None)
    assert record.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_is_read_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{"模型": [1]}\r\n'.encode(encoding))
    assert load_json(str(tmp_path / "a.json")) == {"模型": [1]}


def test_only_an_absent_file_gives_none(tmp_path):
    assert load_json(str(tmp_path / "a.json")) is None
    (tmp_path / "a.json").write_bytes(b"null")
    with pytest.raises(ValueError, match="no JSON object"):
        load_json(str(tmp_path / "a.json"))
    with pytest.raises(ValueError, match="larger than 3 bytes"):
        load_json(str(tmp_path / "a.json"), 3)


@pytest.mark.parametrize("unit", [b"[],", b"{},", b'{"":0},'])
def test_a_small_file_of_many_containers_is_refused(unit):
    with pytest.raises(ValueError, match="holds too much"):
        parse_json(b"[" + unit * 10_000_000 + b"0]")


def test_half_a_million_files_of_hfs_listing_are_within_the_limits(monkeypatch):
    facts = {"size": 10**9, "blob_id": "a" * 40, "lfs_sha256": "b" * 64, "lfs_size": 10**9, "xet_hash": "c" * 64}
    files = {f"data/模型/train-{number:06}-of-500000.parquet": facts for number in range(500)}
    data = json.dumps({"files": files}, indent=1).encode()
    monkeypatch.setattr(json_files, "MOST_MEMORY", json_files.MOST_MEMORY // 1000)
    assert len(data) * 1000 < json_files.LARGEST_JSON
    assert parse_json(data) == {"files": files}


def test_another_encoding_is_refused_with_the_place():
    with pytest.raises(ValueError, match="not UTF-8 or UTF-16 at byte 2"):
        parse_json('["数据"]'.encode("gbk"))
