"""Folders that hfd.sh left, finished or not."""

import os

import pytest

from mock_hub import TOKEN
from tests.support import hfd
from tests.support.builders import INDEX, KIB, MIB, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, write_files

WEIGHTS = "unet/model.safetensors"


def take_over(hub, cli, folder, files):
    hub.log.clear()
    result = cli("hfd", "org/model")
    assert result.code == 0, result
    assert_holds(folder, files, hfd.NOT_CONTENT)
    return result


@pytest.mark.skipif(os.name == "nt", reason="aria2c saves its control file on a POSIX Ctrl-C")
@pytest.mark.parametrize(("connections", "each"), [(1, 4 * MIB + 512 * KIB), (4, MIB + 256 * KIB)])
def test_an_aria2c_partial_continues_from_its_pieces(hub, cli, folder, tmp_path, connections, each):
    files = {"config.json": b"{}", WEIGHTS: safetensors_bytes(12 * MIB), "later.txt": b"never begun"}
    repo = hub.add_repo("org/model", files)
    hfd.write_notes(write_files(folder, {"config.json": b"{}"}), hub, repo, files)
    hfd.interrupt_aria2c(hub, repo, WEIGHTS, folder, connections=connections, each=each, scratch=tmp_path)
    assert (folder / f"{WEIGHTS}.aria2").exists()
    assert cli("verify", "model").code == 1
    partial, whole = (folder / WEIGHTS).read_bytes(), files[WEIGHTS]
    # aria2c notes whole blocks of 16 KiB only.
    blocks = [slice(start, start + 16 * KIB) for start in range(0, len(whole), 16 * KIB)]
    lacking = sum(len(whole[block]) for block in blocks if partial[block] != whole[block])
    assert 0 < lacking < len(whole) - 4 * MIB

    result = take_over(hub, cli, folder, files)

    assert lacking <= hub.log.bytes_served(WEIGHTS) <= lacking + connections * 16 * KIB
    assert hub.log.bytes_served("config.json") == 0
    assert "set aside" not in result.stderr


@pytest.mark.parametrize(
    ("name", "build"),
    [
        (WEIGHTS, lambda: safetensors_bytes(3 * MIB)),
        ("raw.dat", lambda: random_bytes(3 * MIB)),
        ("train.jsonl", lambda: b"".join(b'{"n": %9d}\n' % number for number in range(100_000))),
    ],
)
def test_a_wget_partial_continues_from_its_length(hub, cli, folder, tmp_path, name, build):
    files, at = {name: build()}, 17 * 40_000
    repo = hub.add_repo("org/model", files)
    hfd.interrupt_wget(hub, repo, name, folder, at=at, scratch=tmp_path)

    result = take_over(hub, cli, folder, files)

    assert hub.log.bytes_served() == len(files[name]) - at
    assert "set aside" not in result.stderr


def test_finished_files_are_hashed_and_kept_and_stale_control_files_go(hub, cli, folder):
    files = sharded_model()
    hfd.finished_folder(folder, hub, hub.add_repo("org/model", files), files)
    write_files(folder, {f"{shard_name(1)}.aria2": b"\0\1 cut short"})

    result = take_over(hub, cli, folder, files)

    assert hub.log.bytes_served() == 0
    assert "5 already here and checked now" in result.stderr


def test_what_hfd_took_for_finished_is_mended(hub, cli, folder):
    files = sharded_model()
    repo = hub.add_repo("org/model", files)
    holed = files[shard_name(1)][: 32 * KIB].ljust(len(files[shard_name(1)]), b"\0")
    flawed = {INDEX: files[INDEX][:300], shard_name(1): holed, shard_name(2): repo.blob(shard_name(2)).pointer}
    write_files(hfd.finished_folder(folder, hub, repo, files), flawed | {f"{shard_name(1)}.aria2": b""})

    take_over(hub, cli, folder, files)

    assert hub.log.bytes_served(shard_name(3)) == 0
    assert hub.log.bytes_served(INDEX) == len(files[INDEX]) - 300
    assert hub.log.bytes_served(shard_name(1)) < len(holed)


def test_a_partial_of_a_file_that_has_since_changed_is_not_trusted(hub, cli, folder):
    old, new = sharded_model(), sharded_model(seed=1)
    repo = hub.add_repo("org/model", old)
    write_files(hfd.finished_folder(folder, hub, repo, old), {shard_name(3): old[shard_name(3)][: 40 * KIB]})
    repo.commit(new)
    take_over(hub, cli, folder, new)


def test_a_token_in_clear_is_mentioned_and_never_printed(hub, cli, folder):
    files = sharded_model()
    hfd.write_notes(folder, hub, hub.add_repo("org/model", files), files, token=TOKEN)

    plain, as_json = take_over(hub, cli, folder, files), cli("hfd", "org/model", "--json")

    exposed = [".hfd/last_download_command", ".hfd/aria2c_urls.txt"]
    assert all(name in plain.stderr for name in exposed)
    assert [finding["path"] for finding in as_json.json["findings"] if finding["kind"] == "token-on-disk"] == exposed
    assert TOKEN not in plain.stdout + plain.stderr + as_json.stdout + as_json.stderr
    assert not hub.log.authorized("hub")


def test_notes_without_a_token_raise_no_alarm(hub, cli, folder):
    files = sharded_model()
    hfd.write_notes(folder, hub, hub.add_repo("org/model", files), files)
    assert "access token" not in take_over(hub, cli, folder, files).stderr
