import gzip
import io
import tarfile
import tracemalloc
import zipfile

import pytest

from fetchsafe.formats import zip_archive
from tests.formats.specimens import damage, filler, notes, tar_file, zip_file


def test_a_zip_with_zip64_records_and_a_comment_is_read(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a", filler(100))
        archive.writestr("b", filler(100))
        archive.comment = b"a comment"
    data = buffer.getvalue()
    assert b"PK\6\6" in data
    assert notes("a.zip", data, deep=True) == []
    assert damage("a.zip", data[:-1]) == ["truncated"]


def test_a_zip_entry_without_its_local_header_is_damage():
    data = zip_file({"a": b"1", "b": b"2"})
    second = data.index(b"PK\3\4", 1)
    assert damage("a.zip", data[:second] + bytes(30) + data[second + 30 :]) == ["zeroed"]
    assert damage("a.zip", data[:second] + data[second + 1 :]) == ["malformed"]


def test_a_self_extracting_archive_is_a_note():
    assert notes("a.zip", b"MZ program" + zip_file({"a": b"1"}), deep=True) == ["surplus"]


def test_an_unsupported_zip_compression_is_a_note():
    assert notes("a.zip", zip_file({"a": b"1"}, zipfile.ZIP_BZIP2), deep=True) == ["oddity"]


def test_a_deep_check_inflates_a_zip_in_little_memory():
    data = zip_file({"zeros": bytes(20_000_000)}, zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        assert notes("a.zip", data, deep=True) == []
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert damage("a.zip", data[:100] + filler(50) + data[150:], deep=True) != []


def test_a_zip_with_too_many_entries_is_a_note(monkeypatch):
    monkeypatch.setattr(zip_archive, "MAX_ENTRIES", 1)
    assert notes("a.zip", zip_file({"a": b"", "b": b""})) == ["too-large"]


@pytest.mark.parametrize("format_", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_fails_unless_cut_between_members(format_):
    data = tar_file(format_)
    last = len(data) - 1024
    assert notes("a.tar", data) == []
    assert [size for size in range(512, last + 1, 64) if not damage("a.tar", data[:size])] == [1536, last]
    assert notes("a.tar", data[:last]) == ["oddity"]
    assert damage("a.tar", data[:1540] + b"X" + data[1541:]) == ["malformed"]


def test_a_pax_size_overrides_the_size_in_a_tar_header():
    member = tarfile.TarInfo("big")
    member.pax_headers = {"size": "1024"}
    data = member.tobuf(tarfile.PAX_FORMAT) + filler(1024) + bytes(1024)
    assert notes("a.tar", data) == []
    assert damage("a.tar", data[:-1100]) == ["truncated"]


def test_gzip_is_read_only_by_a_deep_check():
    data = gzip.compress(bytes(1_000_000)) + gzip.compress(filler(5000))
    assert notes("a.tar.gz", data, deep=True) == notes("a.tar.gz", data[:-1]) == []
    assert damage("a.tar.gz", data[:-1], deep=True) == ["truncated"]
    assert damage("a.tar.gz", data[:-8] + b"oops" + data[-4:], deep=True) == ["bad-checksum"]
