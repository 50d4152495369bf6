"""`--all` finds every app's models, and what is in one store spares the network for another."""

import json
import os
import socket
import sys
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest

import fetchsafe
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import kinds
from tests.support import ollama
from tests.support.builders import MIB, safetensors_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.origins import flip, link, refuse, state_of

WEIGHTS = ollama.gguf(MIB)
LLAMA = "registry.ollama.ai/library/llama3/8b"


@pytest.fixture
def models(home):
    ollama.install(root := home / ".ollama/models", LLAMA, ollama.layers_of(WEIGHTS))
    return root


@pytest.fixture
def configure(home, monkeypatch):
    def write(*folders):
        write_files(home, {"config.toml": f"folders = {json.dumps(list(map(str, folders)))}"})
        monkeypatch.setenv("FETCHSAFE_CONFIG", str(home / "config.toml"))

    return write


def test_every_store_is_checked_once_offline_and_plain_audit_is_as_it_was(hub, cli, home, models, configure):
    hub.add_repo("org/model", {"model.safetensors": safetensors_bytes()})
    fetchsafe.get("org/model")
    fetchsafe.get("org/model", local_dir=home / "mine/a")
    fetchsafe.get("org/model", local_dir=home / ".lmstudio/models/org/model")
    link(home / "again", models)
    configure("~/mine", home / "mine/a", home / "again")
    flip(ollama.blob_path(models, WEIGHTS))
    hub.log.clear()
    before = state_of(home)

    report = cli("audit", "--all", "--offline", "--json").json
    rows = [(target["model"] or target["repo"], target["status"]) for target in report["targets"]]
    assert sorted(rows) == [("llama3:8b", "damaged"), *[("org/model", "verified")] * 3]
    assert report["hint"] == "fetchsafe repair --all"
    assert [target.repo for target in fetchsafe.audit().targets] == ["org/model"]
    assert (hub.log.requests(), state_of(home)) == ([], before)


def test_apps_without_models_are_no_fault_but_a_listed_folder_that_is_gone_or_empty_is(cli, home, models, configure):
    write_files(home, {".lmstudio/models/.DS_Store": b"x", ".cache/llama.cpp/a.etag": b"x", "hf/hub/version.txt": b"1"})
    assert cli("audit", "--all").code == 0
    configure(home / "unmounted")
    assert cli("audit", "--all").code == cli("repair", "--all").code == 3
    (home / "unmounted").mkdir()
    assert cli("audit", "--all").code == 3


def test_a_store_that_cannot_be_read_is_not_passed(cli, home, models, monkeypatch):
    refuse(monkeypatch, write_files(home / ".lmstudio/models", {"a/b/c.gguf": WEIGHTS}))
    assert [finding["kind"] for finding in cli("audit", "--all", "--json").json["findings"]] == ["unreadable"]


def test_a_machine_without_models_is_not_called_verified(cli):
    assert cli("audit", "--all").code == 3


@pytest.mark.parametrize("words", [["folder"], ["--repo", "org/model"], ["--lock", "fetchsafe.lock"]])
def test_all_goes_with_no_target(cli, words):
    assert cli("audit", "--all", ".").code == 2
    assert cli("repair", "--all", *words).code == 2


@pytest.mark.parametrize("value", ['"relative"', "[1]", '["/a\\u0000"]'])
def test_a_bad_folder_in_the_config_is_refused(cli, home, configure, value):
    configure()
    write_files(home, {"config.toml": f"folders = {value}"})
    assert cli("audit", "--all").code == 2


@pytest.mark.parametrize(
    ("system", "llama"), [("linux", ".cache"), ("darwin", "Library/Caches"), ("win32", "AppData/Local")]
)
def test_the_usual_places_include_each_apps_model_folders(home, monkeypatch, system, llama):
    settings = Settings.load()
    write_files(home, {".lmstudio-home-pointer": f"\ufeff{home / 'lm'}\r\n"})
    write_files(home, {"lm/settings.json": json.dumps({"downloadsFolder": str(home / "disk")})})
    monkeypatch.delenv("OLLAMA_MODELS")
    with monkeypatch.context() as patch:
        patch.setattr("fetchsafe.runtime.portable.sys", SimpleNamespace(platform=sys.platform))  # the real calls
        patch.setattr(sys, "platform", system)
        places = set(kinds.places(settings))  # only listed: the service's folder is never opened
    expected = [
        ".ollama/models",
        ".lmstudio/models",
        ".cache/lm-studio/models",
        "lm/models",
        "disk",
        f"{llama}/llama.cpp",
    ]
    assert {str(home / name) for name in expected} <= places
    assert any(place.startswith("/usr/share/ollama") for place in places) == (system == "linux")
    for variable in ("OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(variable, f' "~/{variable}" ')
        assert str(home / variable) in kinds.places(settings)


def test_a_blob_of_ollamas_serves_get_unless_it_is_damaged(hub, models, tmp_path):
    hub.add_repo("org/model-GGUF", files := {"model.gguf": WEIGHTS})
    flip(blob := ollama.blob_path(models, WEIGHTS))
    assert fetchsafe.get("org/model-GGUF", local_dir=tmp_path / "a").bytes_fetched == len(WEIGHTS)
    blob.write_bytes(WEIGHTS)
    fetchsafe.lock("org/model-GGUF", lock=tmp_path / "lock")
    hub.log.clear()
    before = state_of(models)
    fetchsafe.get("org/model-GGUF", local_dir=tmp_path / "b", lock=tmp_path / "lock", offline=True)
    assert_holds(tmp_path / "b", files)
    assert (hub.log.requests(), state_of(models)) == ([], before)


def test_files_in_trees_serve_get(hub, home, configure):
    shard = safetensors_bytes(MIB)
    hub.add_repo("org/My-Model", {"q4.gguf": WEIGHTS, "model.safetensors": shard})
    write_files(home, {".lmstudio/models/a/b/q4.gguf": WEIGHTS, "mine/my_model/model.safetensors": shard})
    configure("~/mine")
    assert {file.state for file in fetchsafe.get("org/My-Model").files} == {"copied"}
    assert hub.log.bytes_served() == 0


def test_copies_are_counted_and_links_are_not(hub, cli, models):
    ollama.install(models, LLAMA + "-alias", ollama.layers_of(WEIGHTS))
    assert "more than once" not in cli("audit", "--all").stdout
    hub.add_repo("org/model-GGUF", {"model.gguf": WEIGHTS})
    cached = (fetchsafe.get("org/model-GGUF").path / "model.gguf").resolve()
    assert "Stored more than once: 1.0 MB, in 1 further file." in cli("audit", "--all").stdout
    assert [(f.kind, f.size) for f in fetchsafe.audit(all=True).findings] == [("stored-twice", len(WEIGHTS))]
    assert fetchsafe.audit(all=True).hint.endswith(": fetchsafe clean --duplicates")
    cached.unlink()
    os.link(ollama.blob_path(models, WEIGHTS), cached)
    assert fetchsafe.audit(all=True).findings == []


def test_a_scrub_is_paced_by_the_flag_alone_and_says_when_and_where_it_ran(cli, home, models, configure, monkeypatch):
    pauses = []
    monkeypatch.setattr(Monitor, "sleep", lambda _, seconds: pauses.append(seconds))
    configure()
    write_files(home, {"config.toml": 'limit_rate = "1K"'})
    began = datetime.now(timezone.utc).replace(microsecond=0)
    report = cli("audit", "--all", "--json").json
    assert pauses == []
    assert report["host"] == socket.gethostname()
    assert began <= datetime.fromisoformat(report["time"]) <= datetime.now(timezone.utc)
    for words in (["audit", "--all"], ["verify", models]):
        pauses.clear()
        assert cli(*words, "--limit-rate", "1K").code == 0
        assert 900 < max(pauses) < 1100  # no time passes here, so the last pause is for all that was read
    assert cli("audit", "--limit-rate", "fast").code == 2


def test_an_apps_folder_inside_a_tree_is_checked_as_its_own_kind(home, models, configure):
    flip(ollama.blob_path(models, WEIGHTS))
    configure(home)
    for report in (fetchsafe.verify(home, offline=True), fetchsafe.audit(all=True, offline=True)):
        assert [(target.model, target.status) for target in report.targets] == [("llama3:8b", "damaged")]


def test_lm_studios_models_are_mended_from_the_repos_that_their_paths_name(hub, home):
    hub.add_repo("org/model-GGUF", {"q4.gguf": WEIGHTS})
    folder = write_files(home / ".lmstudio/models/org/model-GGUF", {"q4.gguf": WEIGHTS[:-500]})
    report = fetchsafe.repair(all=True)
    assert ([target.repo for target in report.targets], report.status) == (["org/model-GGUF"], "verified")
    assert (folder / "q4.gguf").read_bytes() == WEIGHTS
