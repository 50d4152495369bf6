"""A file that was downloaded, and then renamed or moved within its folder, is found by its digest."""

import shutil

import pytest

import fetchsafe
from fetchsafe.check import hashes
from tests.support.builders import safetensors_bytes
from tests.support.folders import write_files
from tests.support.ollama import gguf

WEIGHTS = safetensors_bytes(seed=1)
NAME = "model.safetensors"


@pytest.fixture(autouse=True)
def repo(hub):
    return hub.add_repo("org/model", {NAME: WEIGHTS, "config.json": "{}"})


def move(source, target, how="rename"):
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.move if how == "rename" else shutil.copyfile)(source, target)
    source.unlink(missing_ok=True)


@pytest.mark.parametrize("how", ["rename", "copy and delete"])
@pytest.mark.parametrize("command", ["get", "repair", "output"])
def test_it_is_copied_back_and_stays_where_the_user_put_it(folder, command, how):
    def get():
        where = {"files": NAME, "output": folder / NAME} if command == "output" else {"local_dir": folder}
        return fetchsafe.get("org/model", **where)

    get()
    move(folder / NAME, folder / "old/best.dat", how)
    report = fetchsafe.repair(folder) if command == "repair" else get()
    assert (report.ok, report.bytes_fetched) == (True, 0)
    assert (folder / NAME).read_bytes() == (folder / "old/best.dat").read_bytes() == WEIGHTS


def test_a_renamed_file_that_was_then_changed_is_not_used(folder):
    fetchsafe.get("org/model", local_dir=folder)
    move(folder / NAME, folder / "tuned.safetensors")
    (folder / "tuned.safetensors").write_bytes(tuned := safetensors_bytes(seed=2))
    assert fetchsafe.get("org/model", local_dir=folder).bytes_fetched == len(WEIGHTS)
    assert (folder / "tuned.safetensors").read_bytes() == tuned


def test_among_many_files_of_its_size_few_are_read(folder, monkeypatch):
    write_files(folder, {f"tuned-{seed}.safetensors": safetensors_bytes(seed=seed) for seed in range(2, 22)})
    fetchsafe.get("org/model", local_dir=folder)
    move(folder / NAME, folder / "z/mine.safetensors")
    assert fetchsafe.get("org/model", local_dir=folder).bytes_fetched == 0
    for name in (NAME, "z/mine.safetensors"):
        (folder / name).unlink()
    read, of = set(), hashes.Hashes.of
    monkeypatch.setattr(hashes.Hashes, "of", lambda self, wanted: read.add(wanted.path) or of(self, wanted))
    assert fetchsafe.get("org/model", local_dir=folder).bytes_fetched == len(WEIGHTS)
    assert 0 < len(read) <= 9


@pytest.mark.parametrize("new", ["best.safetensors", "sdxl/best.safetensors"])
def test_a_check_still_knows_a_single_file(folder, new):
    fetchsafe.get("org/model", NAME, output=folder / "vae.safetensors")
    move(folder / "vae.safetensors", folder / new)
    for target in (folder, folder / new):
        report = fetchsafe.verify(target, offline=True)
        assert report.ok and "org/model" in [row.repo for row in report.targets]
    (folder / new).write_bytes(safetensors_bytes(seed=2))
    assert fetchsafe.verify(folder, offline=True).status == "unchecked"


@pytest.mark.parametrize("name", [NAME, "config.json"])
def test_a_check_says_where_a_file_is_that_loaders_need_by_name(folder, name):
    fetchsafe.get("org/model", local_dir=folder)
    move(folder / name, folder / f"old-{name}")
    report = fetchsafe.verify(folder, offline=True)
    assert (report.exit_code, report.bytes_to_fetch) == (1, 0)
    assert [(each.path, each.detail.rpartition(" as ")[2]) for each in report.findings] == [(name, f"old-{name}")]


@pytest.mark.parametrize(("name", "data"), [("m.gguf", gguf()), ("m.safetensors", WEIGHTS)], ids=["gguf", "checkpoint"])
def test_a_model_in_one_file_may_have_any_name(hub, folder, name, data):
    repo = hub.add_repo("org/single", {name: data, "README.md": "words"})
    fetchsafe.get("org/single", local_dir=folder)
    move(folder / name, mine := folder / f"my-{name}")
    for command in (fetchsafe.verify, fetchsafe.repair, fetchsafe.verify):
        assert command(folder).ok and not (folder / name).exists()
    assert fetchsafe.verify(folder, quick=True).ok
    repo.commit({name: (newer := data[:-1] + bytes([data[-1] ^ 1]))})
    assert fetchsafe.update(folder).ok and fetchsafe.verify(folder).ok
    assert mine.read_bytes() == newer and not (folder / name).exists()
    mine.write_bytes(data[:-1] + bytes([data[-1] ^ 2]))
    assert fetchsafe.verify(folder).exit_code == 1


def test_a_repair_mends_a_single_file_under_its_new_name(folder):
    fetchsafe.get("org/model", NAME, output=folder / "vae.safetensors")
    move(folder / "vae.safetensors", mine := folder / "best.safetensors")
    assert fetchsafe.repair(folder).ok
    mine.write_bytes(WEIGHTS[:-100])
    assert fetchsafe.repair(folder).ok
    assert mine.read_bytes() == WEIGHTS and not (folder / "vae.safetensors").exists()
