"""A folder as a mirror."""

import shutil

import pytest

import fetchsafe
from mock_hub import faults
from tests.support.builders import MIB, safetensors_bytes
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files
from tests.support.origins import flip

pytestmark = pytest.mark.slow

NAME = "model.safetensors"
WEIGHTS = safetensors_bytes(4 * MIB)
FILES = {NAME: WEIGHTS, "config.json": b"{}"}
OTHER = {"config.json": b"[]", "empty": b"", NAME: safetensors_bytes(4 * MIB, seed=1)}


def state_of(folder):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_size) for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def usb(tmp_path):
    return tmp_path / "usb"


def pack(hub, cli, usb, layout, **repos):
    """Lock the repos, and fetch them onto the disk."""
    added = [hub.add_repo(f"org/{name}", files) for name, files in repos.items()]
    assert cli("lock", *(repo.id for repo in added)).code == 0
    for repo in added:
        fetchsafe.get(repo.id, **({"cache_dir": usb} if layout == "cache" else {"local_dir": usb / "a" / repo.id}))
    hub.log.clear()
    return added


def unpack(cli, *folders):
    return cli("get", "--lock", "fetchsafe.lock", "--offline", *(f"--mirror={folder}" for folder in folders))


@pytest.mark.parametrize("layout", ["cache", "tree", "folders"])
def test_a_lock_and_a_disk_carry_several_repos_across_an_air_gap(hub, cli, cache, usb, layout):
    repos = pack(hub, cli, usb, layout, model=FILES, other=OTHER)
    before = state_of(usb)
    result = unpack(cli, *(["usb/a/org/model", "usb/a/org/other"] if layout == "folders" else [usb]))
    assert result.code == 0, result
    assert "warning" not in result.stderr
    assert not hub.log.requests()
    assert state_of(usb) == before
    shutil.rmtree(usb)
    for repo, files in zip(repos, (FILES, OTHER), strict=True):
        assert_holds(snapshot_folder(cache, repo), files)
        assert (repo_folder(cache, repo) / "refs/main").read_text() == repo.head


def test_from_pretrained_finds_them(hub, cli, cache, usb, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    models = {name: transformers.GPT2Model(config) for name in ("one", "two")}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    pack(hub, cli, usb, "cache", **{name: read_files(tmp_path / name) for name in models})
    assert unpack(cli, usb).code == 0
    for name, model in models.items():
        loaded = transformers.AutoModel.from_pretrained(f"org/{name}", cache_dir=cache, local_files_only=True)
        assert torch.equal(loaded.wte.weight, model.wte.weight)


def test_files_are_matched_by_content(hub, usb):
    hub.add_repo("org/model", FILES)
    write_files(usb, {"a/b.bin": WEIGHTS, "a/c.bin": WEIGHTS[::-1], "d": b"{}"})
    assert_holds(fetchsafe.get("org/model", mirrors=[usb]).path, FILES)
    assert hub.log.bytes_served() == 0


@pytest.mark.parametrize("layout", ["cache", "tree"])
@pytest.mark.parametrize("damaged", [WEIGHTS[:-MIB], WEIGHTS[:MIB] + b"rot" + WEIGHTS[MIB + 3 :]], ids=["cut", "rot"])
def test_a_damaged_file_is_named_and_its_good_parts_are_used(hub, cli, cache, usb, layout, damaged):
    [repo] = pack(hub, cli, usb, layout, model=FILES)
    (path := next(usb.rglob(NAME))).write_bytes(damaged)
    before = state_of(usb)
    result = cli("get", "org/model", "--mirror", usb)
    assert f"{path} in the mirror is damaged:" in result.stderr
    assert result.stderr.count("warning") == 1
    assert_holds(snapshot_folder(cache, repo), FILES)
    assert hub.log.bytes_served() == MIB
    assert state_of(usb) == before


def test_offline_a_damaged_file_fails_its_own_repo_until_another_disk_has_the_rest(hub, cli, cache, usb, tmp_path):
    repo, other = pack(hub, cli, usb, "tree", model=FILES, other=OTHER)
    second = shutil.copytree(usb, tmp_path / "second")
    flip(usb / "a/org/model" / NAME, MIB)
    flip(second / "a/org/model" / NAME, 3 * MIB)
    result = unpack(cli, usb)
    assert result.code == 3
    assert f"{NAME} in the mirror is damaged" in result.stderr
    assert not (repo_folder(cache, repo) / "refs/main").exists()
    assert_holds(snapshot_folder(cache, other), OTHER)
    assert unpack(cli, usb, second).code == 0
    assert_holds(snapshot_folder(cache, repo), FILES)


def test_the_disk_is_mended_where_the_hub_can_be_reached(hub, cli, usb):
    pack(hub, cli, usb, "cache", model=FILES)
    flip(next(usb.rglob(NAME)))
    assert unpack(cli, usb).code == 3
    assert cli("repair", "--lock", "fetchsafe.lock", "--cache-dir", usb).code == 0
    assert unpack(cli, usb).code == 0


def test_repair_takes_a_folder_offline(hub, cli, usb, folder):
    pack(hub, cli, usb, "cache", model=FILES)
    fetchsafe.get("org/model", local_dir=folder)
    flip(folder / NAME)
    assert cli("repair", folder, "--offline", "--mirror", usb).code == 0
    assert (folder / NAME).read_bytes() == WEIGHTS


@pytest.mark.parametrize("destination", ["usb/out", "."])
def test_a_destination_that_reaches_into_a_mirror_is_refused(hub, cli, usb, destination):
    hub.add_repo("org/model", {"usb/file": b"new"})
    usb.mkdir()
    before = state_of(usb)
    result = cli("get", "org/model", "--local-dir", destination, "--mirror", usb)
    assert (result.code, "never written to" in result.stderr) == (2, True)
    assert state_of(usb) == before


def test_a_mirror_may_lie_beside_the_output(hub, cli, usb, tmp_path):
    hub.add_repo("org/model", FILES)
    write_files(usb, FILES)
    assert cli("get", "org/model", NAME, "--output", "copy.safetensors", "--mirror", usb).code == 0
    assert (tmp_path / "copy.safetensors").read_bytes() == WEIGHTS
    assert hub.log.bytes_served() == 0


def test_an_absent_disk_is_a_warning_and_a_mistyped_name_an_error(hub, cli, usb):
    hub.add_repo("org/model", FILES)
    result = cli("get", "org/model", "--mirror", usb)
    assert (result.code, f"the mirror {usb} cannot be read" in result.stderr) == (0, True)
    result = cli("get", "org/model", "--mirror", "usb")
    assert (result.code, "usb is not a URL" in result.stderr) == (2, True)
    result = cli("get", "org/model", "--mirror", "box/x?key=SECRET")
    assert (result.code, "SECRET" in result.stderr) == (2, False)


def test_repair_mends_what_lies_outside_a_mirror_and_only_checks_the_rest(hub, cli, usb, folder):
    pack(hub, cli, usb, "cache", model=FILES, other=OTHER)
    fetchsafe.get("org/model", local_dir=folder)
    flip(folder / NAME)
    (usb / "models--org--other/refs/main").write_text("")
    before = state_of(usb)
    result = cli("repair", folder, usb, "--mirror", usb)
    assert state_of(usb) == before
    assert (result.code, "never written to" in result.stdout + result.stderr) == (1, True)
    assert (folder / NAME).read_bytes() == WEIGHTS


def test_repair_leaves_no_record_in_a_mirror(hub, cli, usb):
    hub.add_repo("org/model", FILES)
    write_files(usb, FILES)
    before = state_of(usb)
    assert cli("repair", usb, "--repo", "org/model", "--mirror", usb).code == 0
    assert state_of(usb) == before


def test_no_link_is_made_in_a_snapshot_that_is_a_mirror(hub, cli, cache):
    repo = hub.add_repo("org/model", FILES)
    fetchsafe.get("org/model", NAME)
    before = state_of(snapshot := snapshot_folder(cache, repo))
    assert cli("get", "org/model", "--mirror", snapshot).code == 2
    assert state_of(snapshot) == before


def test_a_file_that_the_disk_lacks_is_named(hub, cli, usb):
    pack(hub, cli, usb, "tree", model=FILES)
    next(usb.rglob("config.json")).unlink()
    result = unpack(cli, usb)
    assert (result.code, "could not fetch config.json" in result.stderr) == (3, True)


def test_a_good_disk_is_enough_after_a_bad_one_has_seeded_the_partial(hub, cli, usb, tmp_path):
    pack(hub, cli, usb, "cache", model=FILES)
    write_files(tmp_path / "bad", {NAME: WEIGHTS[:MIB] + b"rot" + WEIGHTS[MIB + 3 : -MIB]})
    hub.inject(faults.status(404), route="resolve")
    assert cli("get", "org/model", "--mirror", "bad").code != 0
    assert unpack(cli, usb).code == 0


def test_a_folder_that_has_been_updated_is_not_called_damaged(hub, cli, usb):
    repo = hub.add_repo("org/model", {NAME: WEIGHTS})
    first = fetchsafe.get("org/model", local_dir=usb).commit
    repo.commit({NAME: WEIGHTS[:-3] + b"new"})
    fetchsafe.get("org/model", local_dir=usb)
    result = cli("get", "org/model", "--revision", first, "--mirror", usb)
    assert (result.code, "is damaged:" in result.stderr) == (0, False)


def test_hfd_takes_a_folder(hub, cli, usb, folder):
    pack(hub, cli, usb, "cache", model=FILES)
    assert cli("hfd", "org/model", "--mirror", usb).code == 0
    assert (folder / NAME).read_bytes() == WEIGHTS
    assert hub.log.bytes_served() == 0


def test_namesakes_are_told_apart_by_their_folders(hub, cli, usb):
    files = {f"{name}/train/0.raw": name.encode() * 9 for name in "abc"}
    hub.add_repo("org/model", files)
    write_files(usb / "deep/model", files | {"b/train/0.raw": b"other"})
    warnings = [line for line in cli("get", "org/model", "--mirror", usb).stderr.splitlines() if "warning" in line]
    assert [str(usb / "deep/model/b/train/0.raw") in line for line in warnings] == [True]
