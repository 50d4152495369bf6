"""No name that is guessed from a folder or a header leaves the machine without the user's word."""

import pytest

import fetchsafe
from fetchsafe.cli import commands
from tests.support.builders import safetensors_bytes
from tests.support.folders import write_files

FILES = {"config.json": b'{"_name_or_path": "customer/base"}', "model.safetensors": safetensors_bytes()}


@pytest.fixture
def tree(hub, folder):
    hub.add_repo("customer/secret-model", FILES)
    write_files(folder / "customer/secret-model", FILES)
    return folder


@pytest.mark.parametrize("words", [["verify"], ["audit"], ["repair", "--yes"]])
def test_a_folders_name_is_sent_only_with_guess(hub, tree, cli, words):
    result = cli(*words, tree)
    assert (result.code, "add --guess" in result.stdout, hub.log.requests()) == (3, True, [])
    assert cli(*words, tree, "--guess").code == 0


def test_explain_sends_no_folders_name_either(hub, tree):
    log = "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"
    assert (fetchsafe.explain(log, path=tree / "customer/secret-model").exit_code, hub.log.requests()) == (3, [])
    assert fetchsafe.explain(log, path=tree / "customer/secret-model", guess=True).targets[0].repo


@pytest.mark.parametrize("answer", [True, False])
def test_a_terminal_is_asked_once_before_names_are_sent(hub, tree, cli, monkeypatch, answer):
    write_files(tree / "customer/second", FILES | {"model.safetensors": safetensors_bytes(seed=1)})
    questions = []
    monkeypatch.setattr(commands, "_can_ask", lambda: True)
    monkeypatch.setattr(commands.Run, "ask", lambda _, question: questions.append(question) or answer)
    cli("verify", tree)
    assert (len(questions), "customer/" in questions[0], bool(hub.log.requests())) == (1, True, answer)


def test_an_apps_layout_names_the_repo_without_guess(hub, home):
    hub.add_repo("org/model", FILES)
    write_files(home / ".lmstudio/models/org/model", FILES)
    report = fetchsafe.audit(all=True)
    assert (report.status, report.targets[0].repo) == ("verified", "org/model")
