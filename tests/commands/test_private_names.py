"""A private name reaches no server that was not told it, and a saved origin never directs a request."""

import json

import pytest

import fetchsafe
from fetchsafe.names.privacy import may_hear
from fetchsafe.stores.single_file import note_on
from fetchsafe.stores.state.records import usable_records
from mock_hub import TOKEN, faults
from tests.support.folders import assert_holds, write_files

FILES = {"config.json": b"{}", "data.bin": bytes(range(256)) * 40}
HUB, OPEN_MIRROR, IN_HOUSE = "https://huggingface.co", "https://hf-mirror.com", "https://acme.example/api/hf"


@pytest.mark.parametrize(
    ("endpoint", "address", "if_public", "if_private"),
    [
        (HUB, HUB, True, True),
        (HUB, "https://hf.co", True, True),
        (HUB, OPEN_MIRROR, True, False),
        (HUB, IN_HOUSE, True, False),
        (HUB, "https://huggingface.co.example", True, False),
        (OPEN_MIRROR, HUB, True, True),
        (OPEN_MIRROR, OPEN_MIRROR, True, True),
        (OPEN_MIRROR, IN_HOUSE, True, False),
        (IN_HOUSE, "https://ACME.example:443/other", True, True),
        (IN_HOUSE, "https://acme.example:8443", True, False),
        (IN_HOUSE, HUB, False, False),
        (IN_HOUSE, OPEN_MIRROR, False, False),
        ("http://127.0.0.1:1", "http://localhost:2", True, False),
        ("http://[", "http://[", False, False),
    ],
)
def test_who_may_hear_a_name(endpoint, address, if_public, if_private):
    assert [may_hear(address, endpoint=endpoint, private=p) for p in (False, True)] == [if_public, if_private]


@pytest.fixture
def mirror(hub, make_hub):
    return make_hub(mirror_of=hub)


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "fetchsafe.lock"


def edit_lock(lock, **fields):
    document = json.loads(lock.read_bytes())
    document["repos"] = [{k: v for k, v in (pin | fields).items() if v is not None} for pin in document["repos"]]
    lock.write_text(json.dumps(document), "utf-8")


@pytest.mark.parametrize("private", [False, True])
def test_records_notes_and_locks_keep_the_origin(hub, folder, lock, tmp_path, private):
    hub.add_repo("org/model", FILES, private=private)
    fetchsafe.lock("org/model", lock=lock, token=TOKEN)
    fetchsafe.get("org/model", local_dir=folder, token=TOKEN)
    fetchsafe.get("org/model", local_dir=tmp_path / "locked", lock=lock, token=TOKEN)
    fetchsafe.get("org/model", "data.bin", output=tmp_path / "one.bin", token=TOKEN)
    records = [usable_records(str(place / ".fetchsafe"))[0] for place in (folder, tmp_path / "locked")]
    manifests = [saved.file_list for saved in (*records, note_on(str(tmp_path / "one.bin")))]
    assert [(manifest.endpoint, manifest.private) for manifest in manifests] == [(hub.url, private)] * 3


def test_a_locked_private_repo_goes_to_no_mirror(hub, mirror, folder, lock):
    hub.add_repo("org/model", FILES, private=True)
    fetchsafe.lock("org/model", lock=lock, token=TOKEN)
    fetchsafe.get("org/model", lock=lock, local_dir=folder, mirrors=[mirror.url], token=TOKEN)
    assert_holds(folder, FILES)
    assert not mirror.log.requests()


@pytest.mark.parametrize("private", [False, True])
def test_in_an_outage_only_a_public_repo_is_repaired_from_a_mirror(hub, mirror, folder, private):
    hub.add_repo("org/model", FILES, private=private)
    fetchsafe.get("org/model", local_dir=folder, token=TOKEN)
    (folder / "data.bin").unlink()
    hub.inject(faults.status(429, retry_after=100000))
    assert fetchsafe.repair(folder, mirrors=[mirror.url], token=TOKEN).ok is not private
    assert bool(mirror.log.requests()) is not private


def test_an_old_lock_is_kept_from_mirrors_until_it_is_refreshed(hub, mirror, tmp_path, lock):
    repo = hub.add_repo("org/model", FILES)
    fetchsafe.lock("org/model", lock=lock)
    fresh = lock.read_bytes()
    edit_lock(lock, origin=None, private=None)
    fetchsafe.get("org/model", lock=lock, local_dir=tmp_path / "a", mirrors=[mirror.url])
    assert not mirror.log.requests()

    repo.commit({"data.bin": b"newer"})
    fetchsafe.lock("org/model", lock=lock)
    assert lock.read_bytes() == fresh
    hub.inject(faults.status(404), route="resolve")
    fetchsafe.get("org/model", lock=lock, local_dir=tmp_path / "b", mirrors=[mirror.url])
    assert_holds(tmp_path / "b", FILES)


@pytest.mark.parametrize("origin", ["in-house", "private"])
def test_a_lock_from_another_endpoint_sends_nothing_to_either(hub, mirror, folder, lock, origin):
    hub.add_repo("org/model", FILES)
    fetchsafe.lock("org/model", lock=lock)
    edit_lock(lock, **({"origin": IN_HOUSE} if origin == "in-house" else {"origin": mirror.url, "private": True}))
    hub.log.clear()
    with pytest.raises(fetchsafe.AccessError, match="no other endpoint is asked"):
        fetchsafe.get("org/model", lock=lock, local_dir=folder, token=TOKEN)
    with pytest.raises(fetchsafe.AccessError, match="no other endpoint is asked"):
        fetchsafe.lock(lock=lock, update=True, token=TOKEN)
    assert not hub.log.requests() + mirror.log.requests()

    fetchsafe.lock("org/model", lock=lock)
    assert fetchsafe.get("org/model", lock=lock, local_dir=folder).ok


def test_a_public_repo_that_came_through_a_mirror_is_repaired_from_the_hub(hub, mirror, folder):
    hub.add_repo("org/model", FILES)
    fetchsafe.get("org/model", local_dir=folder, endpoint=mirror.url)
    (folder / "data.bin").unlink()
    mirror.log.clear()
    assert fetchsafe.repair(folder, token=TOKEN).ok
    assert not mirror.log.requests()


@pytest.mark.parametrize("place", ["folder", "file", "cache"])
def test_a_check_tells_another_endpoint_nothing_of_a_private_repo(hub, mirror, folder, cache, place):
    hub.add_repo("org/model", FILES, private=True)
    where = {"folder": {"local_dir": folder}, "file": {"output": folder / "data.bin"}, "cache": {}}[place]
    path = fetchsafe.get("org/model", "data.bin", token=TOKEN, **where).path
    target = {"folder": folder, "file": path, "cache": cache}[place]
    hub.log.clear()
    assert fetchsafe.verify(target, endpoint=mirror.url, token=TOKEN).ok
    path.write_bytes(FILES["data.bin"][:100])
    assert not fetchsafe.repair(target, endpoint=mirror.url, token=TOKEN).ok
    assert not hub.log.requests() + mirror.log.requests()
    if place == "folder":
        assert fetchsafe.repair(target, repo="org/model", endpoint=mirror.url, token=TOKEN).ok


def noted_by(tool, endpoint):
    if tool == "hfd":
        return {".hfd/last_download_command": f"REPO_ID=org/model HF_ENDPOINT={endpoint} REVISION=main".encode()}
    return {"huggingface-metadata.txt": f"url: {endpoint}/org/model\nbranch: main\n".encode()}


@pytest.mark.parametrize("tool", ["hfd", "webui"])
def test_a_folder_that_another_tool_got_in_house_is_asked_about_there_alone(hub, mirror, folder, tool):
    hub.add_repo("org/model", FILES)
    write_files(folder, FILES | noted_by(tool, hub.url))
    assert not fetchsafe.verify(folder, endpoint=mirror.url).ok
    assert not fetchsafe.repair(folder, endpoint=mirror.url).ok
    assert not hub.log.requests() + mirror.log.requests()
    assert fetchsafe.verify(folder).ok
    assert fetchsafe.verify(folder, repo="org/model", endpoint=mirror.url).ok


@pytest.mark.parametrize("tool", ["hfd", "webui"])
def test_a_folder_that_another_tool_got_from_an_open_mirror_is_checked_at_any_endpoint(hub, folder, tool):
    hub.add_repo("org/model", FILES)
    write_files(folder, FILES | noted_by(tool, OPEN_MIRROR))
    assert fetchsafe.verify(folder).ok
