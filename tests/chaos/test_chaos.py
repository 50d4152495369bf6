import pytest

from tests.chaos import scenario
from tests.chaos.inspection import bad_in_cache, bad_in_folder
from tests.support.folders import write_files

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(10))
def test_faults_and_kills_break_no_promise(seed):
    assert scenario.run(seed).violations == []


def test_the_inspection_notices_what_it_is_there_for(tmp_path):
    versions = {"c1": {"a": b"right", "b": b"too"}}
    write_files(tmp_path, {"blobs/123": b"x", "snapshots/c1/a": b"wrong", "refs/main": b"c1"})
    assert bad_in_cache(tmp_path, versions) == ["blobs/123", "a", "refs/main"]
    assert bad_in_folder(tmp_path / "snapshots" / "c1", versions) == ["a"]
