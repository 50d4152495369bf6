"""An endpoint that refuses the tree route, as Nexus does."""

import pytest

from fetchsafe import FetchsafeError, ListingError, lock
from mock_hub import faults
from tests.download.rig import BIG, REPO, SMALL
from tests.support.folders import read_files


@pytest.fixture
def nexus(rig):
    rig.hub.inject(faults.status(400), route=["tree", "paths-info"])
    return rig


def refuse_treesize(rig):
    rig.hub.inject(faults.status(400), route="treesize")


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 501])
@pytest.mark.parametrize("routes", [["tree"], ["tree", "treesize"]], ids="+".join)
def test_a_short_list_of_siblings_stands_in_for_the_tree(rig, status, routes):
    rig.hub.inject(faults.status(status), route=routes)
    rig.succeeds()


def test_siblings_that_do_not_add_up_to_the_repos_size_serve_only_files_that_are_named(nexus):
    nexus.hub.page_size = 2
    assert "--lock" in nexus.fails(ListingError, "tree route.*HTTP 400.*cut short").hint
    nexus.fails(ListingError, "cut short", include=["extra/*"])
    nexus.run(files=[SMALL])
    assert read_files(nexus.folder) == {SMALL: nexus.files[SMALL]}
    nexus.fails(ListingError, "cut short")


@pytest.mark.parametrize("refused", [["tree"], ["tree", "paths-info"]], ids="+".join)
@pytest.mark.parametrize("direct", [False, True])
def test_named_files_beyond_a_cut_list_of_siblings_are_fetched(rig, refused, direct):
    rig.hub.page_size, rig.hub.direct = 2, direct
    rig.publish(rig.files | {"z.txt": b"last"})
    rig.hub.inject(faults.status(400), route=refused)
    rig.run(files=[BIG, "z.txt"])
    assert read_files(rig.folder) == {BIG: rig.files[BIG], "z.txt": b"last"}
    with pytest.raises(FetchsafeError, match="has no file or folder"):
        rig.run(files=["absent.txt"])


def test_an_etag_that_comes_without_the_commit_is_not_taken_for_a_digest(nexus):
    nexus.hub.page_size = 2
    nexus.hub.inject(faults.set_headers({"X-Repo-Commit": "0" * 40}), route="resolve")
    nexus.fails(ListingError, "cut short", files=[BIG])


def test_a_long_list_of_siblings_is_trusted_only_if_it_adds_up(nexus):
    nexus.hub.page_size = 2000
    nexus.publish({f"{number}.txt": b"x" for number in range(1000)})
    assert len(nexus.run(dry_run=True, cache_dir=nexus.folder / "one").files) == 1000
    refuse_treesize(nexus)
    nexus.fails(ListingError, "cut short")


def test_siblings_without_digests_are_refused(nexus):
    def forget_blobs(request, response):
        names = [{"rfilename": item["rfilename"]} for item in response.document["siblings"]]
        response.set_json(response.document | {"siblings": names})

    nexus.hub.inject(faults.call(forget_blobs), route="revision")
    assert "--lock" in nexus.fails(ListingError, "tree route.*lacks sizes or digests").hint


def test_a_lock_needs_no_tree_route(rig, tmp_path):
    lock(REPO, lock=tmp_path / "models.lock")
    rig.hub.inject(faults.status(400), route=["tree", "paths-info"])
    rig.hub.page_size = 1
    rig.succeeds(lock=tmp_path / "models.lock")
