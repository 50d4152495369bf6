"""llama.cpp's flat cache is proven by its manifests, and by the Hub where they are silent."""

import os

import pytest

import fetchsafe
from tests.support.folders import write_files
from tests.support.llama_cpp import install
from tests.support.ollama import gguf
from tests.support.origins import flip

FILES = {"m-Q4.gguf": gguf(), "mmproj-F16.gguf": gguf(seed=1)}
SHARDS = {f"Q8/m-Q8-0000{number}-of-00003.gguf": gguf(seed=number + 1) for number in (1, 2, 3)}


@pytest.fixture
def root(home, hub, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(root := home / "llama"))
    install(root, "org/my_model", "Q4", FILES)
    return root


def verdicts(**options):
    return {target.model or target.repo: target.status for target in fetchsafe.audit(all=True, **options).targets}


def test_a_model_is_proven_with_no_request_under_its_name(root, hub):
    assert verdicts() == {"org/my_model:Q4": "verified"}
    assert fetchsafe.verify(root / "org_my_model_m-Q4.gguf").targets[0].files == 1
    assert hub.log.requests() == []
    flip(root / "org_my_model_mmproj-F16.gguf")
    assert verdicts(offline=True) == {"org/my_model:Q4": "damaged"}


def test_stale_manifests_are_no_alarm(root):
    os.utime(install(root, "org/my_model", "latest", {"m-Q4.gguf": gguf(seed=9)}), (0, 0))
    write_files(root, {"org_my_model_m-Q4.gguf": FILES["m-Q4.gguf"]})
    install(root, "org/deleted", "latest", FILES)
    for path in root.glob("org_deleted_*.gguf"):
        path.unlink()
    assert verdicts() == {"org/my_model:Q4": "verified"}


def test_what_no_manifest_names_is_checked_too(root, hub):
    hub.add_repo("org/newer", {"model.gguf": gguf(seed=8)})
    fetchsafe.get("org/newer", cache_dir=root)
    write_files(root, {"from_a_url.gguf": gguf(seed=7)[:-100], "manifest=a=b=c.json": "{"})
    assert verdicts(offline=True) == {"org/my_model:Q4": "verified", "org/newer": "verified", None: "damaged"}


def test_later_shards_are_proven_and_mended_by_the_hub(root, hub):
    hub.add_repo("org/big", SHARDS)
    install(root, "org/big", "Q8", SHARDS)
    assert (verdicts(offline=True)["org/big:Q8"], verdicts()["org/big:Q8"]) == ("unchecked", "verified")
    _, second, third = sorted(root.glob("org_big_*.gguf"))
    os.truncate(second, second.stat().st_size - 500)
    third.unlink()
    report = fetchsafe.repair(all=True)
    assert (report.status, report.bytes_fetched) == ("verified", 500 + third.stat().st_size)
    assert [second.read_bytes(), third.read_bytes()] == list(SHARDS.values())[1:]


def test_a_repair_does_not_update_a_model(root, hub):
    hub.add_repo("org/my_model", FILES | {"m-Q4.gguf": gguf(seed=9)})
    assert verdicts() == {"org/my_model:Q4": "verified"}
    flip(path := root / "org_my_model_m-Q4.gguf")
    before = path.read_bytes()
    report = fetchsafe.repair(root)
    assert (report.status, path.read_bytes()) == ("damaged", before)
    assert "not-found" in {finding.kind for finding in report.findings}


def test_get_reuses_files_in_llama_cpps_cache(root, hub):
    hub.add_repo("other/upload", {"renamed.gguf": FILES["m-Q4.gguf"]})
    assert [file.state for file in fetchsafe.get("other/upload").files] == ["copied"]
