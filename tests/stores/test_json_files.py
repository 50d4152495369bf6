import json

import pytest

from fetchsafe.stores import json_files
from fetchsafe.stores.json_files import load_json, parse_json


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
