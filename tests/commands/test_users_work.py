"""`repair` mends damage and leaves someone's work, in every kind of folder."""

import os
import shutil

import pytest

import fetchsafe
from fetchsafe.cli import commands
from tests.support.builders import KIB, random_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, write_files
from tests.support.hints import words_of
from tests.support.origins import by_git, by_hf, by_hfd, faults_in, flip, overwrite

pytestmark = pytest.mark.slow

SIZE = 512 * KIB
BASE, TUNED = sharded_model(shard_size=SIZE) | {"README.md": b"# Model\n\nText.\n"}, sharded_model(3, SIZE, seed=9)
ONE, TWO, THREE = map(shard_name, (1, 2, 3))
NOTES = (".fetchsafe/", ".cache/", ".hfd/", ".git/")
MAKERS = {
    "a copy of ours": lambda to, hub, repo: shutil.copytree(fetchsafe.get(repo.id, local_dir=f"{to}.0").path, to),
    "hf": by_hf,
    "hfd": lambda to, hub, repo: by_hfd(to, repo, BASE, hint=repo.head),
    "git": lambda to, hub, repo: by_git(to, f"{hub.url}/{repo.id}", BASE, repo.head),
}
WORK = {
    "every shard": {name: TUNED[name] for name in (ONE, TWO, THREE)},
    "two shards": {name: TUNED[name] for name in (TWO, THREE)},
    "the last layer": {THREE: BASE[THREE][: -20 * KIB] + TUNED[THREE][-20 * KIB :]},
    "the config": {"config.json": BASE["config.json"].replace(b"{", b'{"rope_scaling": 2,')},
    "one letter": {"README.md": BASE["README.md"].replace(b"T", b"N")},
}
DAMAGE = {
    "a flipped bit": flip,
    "a bad sector": lambda path: overwrite(path, 64 * KIB, random_bytes(4 * KIB)),
    "a hole": lambda path: overwrite(path, 64 * KIB, bytes(64 * KIB)),
    "a cut": lambda path: os.truncate(path, 100 * KIB),
}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", BASE)


def left_in(report):
    return {finding.path for finding in report.findings if finding.left_in_place}


@pytest.mark.parametrize("tool", MAKERS)
def test_damage_is_mended_and_work_stays_until_it_is_replaced_on_request(hub, repo, folder, tool):
    MAKERS[tool](folder, hub, repo)
    for work in WORK.values():
        report = fetchsafe.repair(write_files(folder, work))
        assert (report.ok, left_in(report), report.repaired) == (False, work.keys(), [])
        assert_holds(folder, BASE | work, NOTES)
        assert fetchsafe.repair(folder, replace_changed=True).ok
        assert_holds(folder, BASE, NOTES)
        assert fetchsafe.repair(folder, undo=True).status == "restored"
        assert_holds(folder, BASE | work, NOTES)
        write_files(folder, BASE)
    for spoil in DAMAGE.values():
        spoil(folder / TWO)
        assert fetchsafe.repair(folder).ok
        assert_holds(folder, BASE, NOTES)


@pytest.mark.parametrize("tool", MAKERS)
def test_no_shard_is_replaced_or_added_beside_a_fine_tuned_one(hub, repo, folder, tool):
    MAKERS[tool](folder, hub, repo)
    (write_files(folder, {THREE: TUNED[THREE], "config.json": b""}) / ONE).unlink()
    os.truncate(folder / TWO, 100 * KIB)
    assert left_in(fetchsafe.repair(folder)) == {ONE, TWO, THREE}
    kept = BASE | {TWO: BASE[TWO][: 100 * KIB], THREE: TUNED[THREE]}
    del kept[ONE]
    assert_holds(folder, kept, NOTES)


def test_a_fine_tune_that_shares_shards_with_a_cached_model_gets_none_of_its_shards(repo, folder):
    fetchsafe.get(repo.id)
    files = {name: data for name, data in BASE.items() if name != ONE} | WORK["the last layer"]
    assert faults_in(fetchsafe.repair(write_files(folder, files), replace_changed=True)) == {
        ONE: "missing",
        THREE: "unproven",
    }
    assert_holds(folder, files)


def test_the_cache_gets_its_weights_back_and_keeps_an_edited_config(repo):
    snapshot = write_files(fetchsafe.get(repo.id).path, WORK["two shards"] | WORK["the config"])
    assert left_in(fetchsafe.repair()) == {"config.json"}
    assert_holds(snapshot, BASE | WORK["the config"])


def test_yes_replaces_no_work_and_the_hint_does(repo, folder, cli):
    write_files(fetchsafe.get(repo.id, local_dir=folder).path, WORK["the config"])
    result = cli("repair", folder, "--yes")
    assert (result.code, "left  config.json" in result.stdout) == (1, True)
    replaced = cli(*words_of(result.stdout.rpartition(": fetchsafe ")[2]))
    assert replaced.code == 0
    assert (
        cli(
            *words_of(next(line for line in replaced.stdout.splitlines() if "--undo" in line).split("fetchsafe ")[1])
        ).code
        == 0
    )
    assert_holds(folder, BASE | WORK["the config"])


@pytest.mark.parametrize("answer", [True, False])
def test_a_terminal_is_asked_before_work_is_replaced(repo, folder, cli, monkeypatch, answer):
    write_files(fetchsafe.get(repo.id, local_dir=folder).path, WORK["two shards"])
    questions = []
    monkeypatch.setattr(commands, "_can_ask", lambda: True)
    monkeypatch.setattr(commands.Run, "ask", lambda _, question: questions.append(question) or answer)
    assert cli("repair", folder).code == (0 if answer else 1)
    assert [question[:15] for question in questions] == ["Replace 2 files"]
    assert_holds(folder, BASE if answer else BASE | WORK["two shards"])


def test_a_file_that_is_open_for_writing_is_not_checked_and_is_left(repo, folder):
    pytest.importorskip("fcntl")
    (fetchsafe.get(repo.id, local_dir=folder).path / THREE).unlink()
    with open(folder / TWO, "wb", buffering=0) as writer:
        writer.write(BASE[TWO][: 100 * KIB])
        for report in fetchsafe.verify(folder), fetchsafe.verify(folder, quick=True), fetchsafe.repair(folder):
            assert faults_in(report) == {".": "in-progress", TWO: "in-progress"}
        assert (folder / TWO).stat().st_size == 100 * KIB


def test_a_git_clone_with_a_commit_of_its_own_is_compared_with_the_branch(hub, repo, folder):
    by_git(folder, f"{hub.url}/{repo.id}", {n: data for n, data in BASE.items() if n != "README.md"}, "c" * 40)
    assert fetchsafe.verify(folder).findings == []
    os.truncate(folder / TWO, 100 * KIB)
    assert [finding.path for finding in fetchsafe.repair(folder).repaired] == [TWO]
