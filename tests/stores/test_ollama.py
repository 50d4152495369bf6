"""Checking Ollama's folder takes no network, and speaks of models by their names."""

import json
import os

import pytest

import fetchsafe
from fetchsafe.core.units import human_size
from tests.support.folders import write_files
from tests.support.ollama import add_blob, blob_path, gguf, install, layers_of
from tests.support.origins import flip, link, overwrite, refuse, state_of

WEIGHTS, OTHER = gguf(), gguf(seed=1)
LLAMA = "registry.ollama.ai/library/llama3/8b"


@pytest.fixture
def root(home, hub):
    root = home / ".ollama" / "models"
    install(root, LLAMA, layers_of(WEIGHTS))
    install(root, "hf.co/org/model-GGUF/Q4_K_M", layers_of(OTHER))
    install(root, "registry.ollama.ai/me/copy/latest", layers_of(WEIGHTS))
    yield root
    assert hub.log.requests() == []


def verdicts(path, **options):
    return {target.model: target.status for target in fetchsafe.verify(path, **options).targets}


@pytest.mark.parametrize("below", ["..", ".", "blobs", "manifests"])
def test_each_model_has_a_row_under_the_name_that_ollama_lists(root, below):
    flip(blob_path(root, WEIGHTS))
    before = state_of(root)
    expected = {"llama3:8b": "damaged", "me/copy:latest": "damaged", "hf.co/org/model-GGUF:Q4_K_M": "verified"}
    assert verdicts(root / below) == expected
    assert state_of(root) == before


def test_a_blob_that_models_share_counts_once_in_the_totals(root, cli):
    sizes = [blob.stat().st_size for blob in (root / "blobs").iterdir()]
    assert f"{len(sizes)} files, {human_size(sum(sizes))}" in cli("verify", root).stdout.splitlines()[-1]
    flip(blob_path(root, WEIGHTS))
    assert f"1 of {len(sizes)} files" in cli("verify", root).stdout


def test_the_report_names_the_model(root, cli):
    assert "each matching the digest that it was published with" in cli("verify", root).stdout
    overwrite(blob_path(root, OTHER), 8192, bytes(4096))
    result = cli("verify", root)
    assert result.code == 1 and "\nhf.co/org/model-GGUF:Q4_K_M (Ollama)\ndamaged" in result.stdout
    (finding,) = cli("verify", root, "--json").json["findings"]
    assert (finding["app"], finding["model"], finding["kind"]) == ("Ollama", "hf.co/org/model-GGUF:Q4_K_M", "zeroed")
    assert os.path.join(finding["folder"], finding["path"]) == str(blob_path(root, OTHER))


def test_a_manifest_names_one_model_and_a_blob_only_itself(root, tmp_path):
    blob_path(root, b"{{ .Prompt }}").unlink()
    assert verdicts(root / "manifests" / LLAMA) == {"llama3:8b": "damaged"}
    assert verdicts(root / "manifests" / "hf.co") == {"hf.co/org/model-GGUF:Q4_K_M": "damaged"}
    assert verdicts(blob_path(root, WEIGHTS)) == {"llama3:8b": "verified", "me/copy:latest": "verified"}
    link(tmp_path / "mine.gguf", blob_path(root, OTHER))
    assert verdicts(tmp_path / "mine.gguf") == {"hf.co/org/model-GGUF:Q4_K_M": "verified"}


def test_a_blob_that_no_manifest_names_is_a_note_until_it_is_asked_about(root):
    orphan = add_blob(root, gguf(seed=2))
    assert fetchsafe.verify(orphan).status == "verified"
    flip(orphan)
    assert fetchsafe.verify(orphan).status == "damaged"
    os.utime(orphan, (0, 0))
    report = fetchsafe.verify(root)
    assert (report.status, [finding.kind for finding in report.findings]) == ("verified", ["orphan-blob"])


def test_a_quick_check_sees_a_cut_and_a_wiped_header_but_no_flipped_bit(root):
    flip(blob_path(root, WEIGHTS))
    assert fetchsafe.verify(root, quick=True).status == "structure-ok"
    overwrite(blob_path(root, WEIGHTS), 4, bytes(60))
    os.truncate(blob_path(root, OTHER), 1000)
    assert set(verdicts(root, quick=True).values()) == {"damaged"}


@pytest.mark.parametrize(
    ("text", "status"),
    [(b"", "damaged"), (bytes(500), "damaged"), (b'{"layers": [', "damaged"), (b'{"manifests": []}', "unchecked")],
)
def test_a_manifest_that_cannot_be_used_does_not_hide_the_rest(root, text, status):
    (root / "manifests" / LLAMA).write_bytes(text)
    found = verdicts(root)
    assert (found.pop("llama3:8b"), set(found.values())) == (status, {"verified"})


def test_oddities_that_ollama_accepts_are_no_alarm(root):
    manifest = json.loads((root / "manifests" / LLAMA).read_bytes())
    manifest["config"]["size"] += 1
    cloud = json.dumps(manifest | {"layers": None})
    write_files(
        root / "manifests", {LLAMA: json.dumps(manifest), LLAMA + "-cloud": cloud, LLAMA[:-2] + ".DS_Store": "x"}
    )
    assert (fetchsafe.verify(root).findings, len(verdicts(root))) == ([], 4)


def test_models_that_cannot_be_listed_are_not_passed(root, monkeypatch):
    refuse(monkeypatch, root / "manifests" / "hf.co")
    assert fetchsafe.verify(root).status == "unchecked"


def test_other_folders_called_blobs_and_manifests_are_not_ollamas(tmp_path):
    write_files(tmp_path, {"blobs/a.bin": b"a", "manifests/a/b/c/d": b"{}"})
    assert verdicts(tmp_path, offline=True) == {None: "unchecked"}


def test_a_stated_repo_is_refused_so_that_no_note_is_written_among_the_blobs(root):
    with pytest.raises(fetchsafe.UsageError):
        fetchsafe.repair(blob_path(root, WEIGHTS), repo="org/model")
