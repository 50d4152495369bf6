"""`--repo`, and a note that only names a repo, are statements that the files can contradict."""

import os

import pytest

import fetchsafe
from mock_hub import faults
from tests.support.builders import KIB, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, write_files
from tests.support.hints import words_of
from tests.support.ollama import gguf
from tests.support.origins import by_hf, by_hfd, faults_in, flip, state_of

pytestmark = pytest.mark.slow

NAME = "model.safetensors"


def model(seed, size=64 * KIB):
    return {"config.json": b'{"seed": %d}' % seed, NAME: safetensors_bytes(size, seed=seed)}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", model(1))


MAKERS = {
    "hf": lambda folder, hub, other: by_hf(folder, hub, other),
    "hfd": lambda folder, hub, other: by_hfd(folder, other, model(2), hint=other.head),
    "fetchsafe": lambda folder, hub, other: fetchsafe.get(other.id, local_dir=folder),
    "a bare copy": lambda folder, hub, other: write_files(folder, model(2)),
    "a bare copy of another size": lambda folder, hub, other: write_files(folder, model(2, 80 * KIB)),
    "a fine-tune": lambda folder, hub, other: write_files(folder, model(1) | {NAME: model(2)[NAME]}),
    "a cut copy": lambda folder, hub, other: write_files(folder, model(2) | {NAME: model(2)[NAME][: 40 * KIB]}),
    "a pointer": lambda folder, hub, other: write_files(folder, model(2) | {NAME: other.blob(NAME).pointer}),
    "a conversion": lambda folder, hub, other: write_files(
        folder, {"config.json": b"{}", "a.safetensors": model(2)[NAME]}
    ),
}


TOLD_BY_A_REPAIR = ("a bare copy", "a fine-tune", "a cut copy", "a conversion")


@pytest.mark.parametrize("maker", [maker for maker in MAKERS if maker not in TOLD_BY_A_REPAIR])
def test_a_model_whose_notes_or_sizes_show_it_to_be_another_is_not_damage_and_is_not_touched(hub, repo, folder, maker):
    MAKERS[maker](folder, hub, hub.add_repo("org/other", model(2)))
    before = state_of(folder)
    for check in (fetchsafe.verify, fetchsafe.repair):
        report = check(folder, repo="org/model")
        assert (report.exit_code, faults_in(report), report.targets[0].repo) == (3, {".": "other-model"}, None)
        assert "--revision" in report.hint and "--local-dir" in report.hint
        assert ("org/other" in report.findings[0].detail) == (maker in ("hf", "hfd", "fetchsafe"))
    assert state_of(folder) == before


@pytest.mark.parametrize("maker", TOLD_BY_A_REPAIR)
def test_another_model_of_the_same_size_stays_and_gets_no_record(hub, repo, folder, maker):
    MAKERS[maker](folder, hub, hub.add_repo("org/other", model(2)))
    before = read_files(folder)
    for check in (fetchsafe.verify, fetchsafe.repair):
        assert check(folder, repo="org/model").exit_code == (1 if maker == "a cut copy" else 3)
    assert read_files(folder) == before
    assert fetchsafe.verify(folder).targets[0].repo is None


@pytest.mark.parametrize("kept", [0, 5, 50, 40 * KIB])
@pytest.mark.parametrize("junk", [0, 300])
def test_the_repos_own_file_is_repaired_however_little_of_it_is_left(repo, folder, kept, junk):
    write_files(folder, model(1) | {NAME: model(1)[NAME][:kept] + random_bytes(junk)})
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert_holds(folder, model(1))


def test_a_fine_tune_saved_over_an_hfd_download_is_left_alone(repo, folder):
    by_hfd(folder, repo, model(1) | {NAME: model(2)[NAME]}, hint=repo.head)
    assert [(f.path, f.left_in_place) for f in fetchsafe.repair(folder).findings] == [(NAME, True)]
    assert (folder / NAME).read_bytes() == model(2)[NAME]


def test_a_file_that_differs_stays_unchecked_while_its_bytes_cannot_be_compared(hub, repo, folder):
    flip(write_files(folder, model(1)) / NAME)
    rule = hub.inject(faults.status(503), route="content")
    assert fetchsafe.repair(folder, repo="org/model").exit_code == 3
    rule.remove()
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert_holds(folder, model(1))


def test_a_fork_may_mend_what_it_has_in_common(hub, repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    hub.add_repo("org/fork", model(1) | {"README.md": b"A fork"})
    hub.delete_repo(repo)
    os.truncate(folder / NAME, 9000)
    assert fetchsafe.repair(folder, repo="org/fork").ok
    assert_holds(folder, model(1))


@pytest.mark.parametrize("states_repo", [False, True])
def test_no_hint_applies_one_repo_to_two_folders(hub, cli, tmp_path, states_repo):
    files, good = sharded_model(), sharded_model(seed=5)
    hub.add_repo("org/model", files)
    os.truncate(write_files(tmp_path / "cut", files) / shard_name(2), 9000)
    by_hf(tmp_path / "good", hub, hub.add_repo("org/other", good))
    hint = cli("verify", "cut", "good", *["--repo", "org/model"] * states_repo, "--json").json["hint"]
    if states_repo:
        assert words_of(hint) == ["fetchsafe", "repair", "cut", "--repo", "org/model"]
    else:
        assert str(tmp_path / "cut") in hint and "fetchsafe " not in hint
    assert cli("repair", "cut", "good", "--repo", "org/model").code == 3
    assert (read_files(tmp_path / "cut"), read_files(tmp_path / "good")) == (files, good)


def test_a_gguf_with_bytes_appended_is_not_taken_for_another_model(hub, folder):
    hub.add_repo("org/quants", {"a.gguf": gguf()})
    assert fetchsafe.repair(write_files(folder, {"a.gguf": gguf() + b"more bytes" * 9}), repo="org/quants").ok
    assert_holds(folder, {"a.gguf": gguf()})
