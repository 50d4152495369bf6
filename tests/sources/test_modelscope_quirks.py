"""ModelScope's null for an empty list, and what its client's parallel workers leave."""

import pytest

import fetchsafe
from tests.support.builders import random_bytes
from tests.support.folders import read_files, write_files
from tests.support.modelscope import snapshot

ID = "org/model"
DATA = random_bytes(3000)


def test_an_unknown_branch_is_not_found(scope):
    scope.add_repo(ID, {"a": b"a"})
    scope.tells_commits = False
    with pytest.raises(fetchsafe.NotFoundError, match="has no revision 'typo'"):
        fetchsafe.get(f"modelscope://{ID}", revision="typo")


def test_a_dataset_whose_last_page_is_full_is_listed(scope):
    scope.add_repo(ID, {f"{number}.txt": b"x" for number in range(200)}, type="dataset")
    assert len(fetchsafe.get(f"modelscope://{ID}", repo_type="dataset", dry_run=True).files) == 200


@pytest.mark.parametrize("first", ["a.dat_0_999", "a.dat.parallel_tmp"])
def test_the_parts_of_parallel_workers_are_continued_and_removed_and_look_alikes_stay(scope, first):
    scope.add_repo(ID, files := {"a.dat": DATA, "a.dat_1_2": b"of"})
    mine = {"a.dat_2024_9999": b"beyond the file", "a.dat_5_6": b"longer than its range"}
    folder = write_files(snapshot(ID), {first: DATA[:1000], "a.dat_1000_1999": DATA[1000:1500]} | mine)
    assert fetchsafe.get(f"modelscope://{ID}").bytes_fetched == 2002
    assert read_files(folder) == files | mine


def test_a_check_takes_a_workers_part_for_a_missing_file(scope):
    scope.add_repo(ID, {"config.json": b"{}", "a.dat": DATA})
    folder = write_files(snapshot(ID), {"config.json": b"{}", "a.dat_1000_1999": DATA[1000:1500]})
    assert [(found.path, found.kind) for found in fetchsafe.verify(folder).findings] == [("a.dat", "missing")]
