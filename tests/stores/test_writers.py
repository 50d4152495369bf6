"""Whether a file has a writer is answered for this moment, and cheaply over many files."""

import sys

import pytest

from fetchsafe.stores import disk, open_files

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="needs the leases and the lists of open files that Linux has"
)


def is_written(path):
    """As for a file that has not changed for long, so that an earlier list of open files could apply."""
    return open_files.is_open_for_writing(str(path), disk.stat_of(str(path))._replace(ctime_ns=0))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "_KEPT_FOR_ITS_COST_TIMES", 1e6)
    monkeypatch.setattr(open_files, "_last_list", (0.0, 0.0, frozenset()))
    monkeypatch.setattr(open_files, "_refusing_leases", set())
    (tmp_path / "file").write_bytes(b"data")
    return tmp_path / "file"


def test_a_writer_is_seen_as_soon_as_it_opens_the_file(path, tmp_path):
    if not open_files._try_lease(str(path))[0]:
        pytest.skip("this file system grants no leases")
    with open(tmp_path / "other", "wb"):
        assert is_written(tmp_path / "other")
    with open(path, "ab"):
        assert is_written(path)


@pytest.mark.parametrize("has_leases", [True, False])
def test_a_writer_is_forgotten_as_soon_as_it_closes_the_file(path, monkeypatch, has_leases):
    if not has_leases:
        monkeypatch.setattr(open_files, "_try_lease", lambda _: (False, None))
    with open(path, "ab"):
        assert is_written(path)
    assert not is_written(path)


@pytest.mark.parametrize("lease", [(False, None), (False, 7)], ids=["not ours", "always refused"])
def test_without_leases_many_files_share_one_list_of_open_files(path, monkeypatch, lease):
    lists, list_again = [], open_files._list_again
    monkeypatch.setattr(open_files, "_try_lease", lambda _: lease)
    monkeypatch.setattr(open_files, "_list_again", lambda: lists.append(1) or list_again())
    assert not any(is_written(path) for _ in range(100))
    assert len(lists) == 1
