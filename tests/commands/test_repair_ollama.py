"""A blob of Ollama's is mended from its own registry, at the cost of the damage."""

import json
import os
import shutil
import socket
from contextlib import suppress

import httpx
import pytest

import fetchsafe
from fetchsafe.sources.ollama import base_url
from mock_hub import TOKEN, faults
from mock_hub.ollama import OllamaRegistry
from tests.support.builders import KIB, MIB
from tests.support.folders import read_files
from tests.support.ollama import blob_path, gguf, install, layers_of, manifest_of
from tests.support.origins import flip, overwrite
from tests.support.process import Command, sizes_now, wait_until

LAYERS = layers_of(WEIGHTS := gguf(3 * MIB)) | {"projector": (PROJECTOR := gguf(MIB, seed=1))}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="a folder's name cannot hold a port")]


@pytest.fixture
def registry(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with OllamaRegistry() as registry:
        registry.add_model("org/model", "q4", manifest_of(LAYERS), list(LAYERS.values()))
        yield registry
    assert registry.log.authorized("hub") == registry.log.authorized("cdn") == []


@pytest.fixture
def root(home, registry):
    install(root := home / ".ollama/models", f"{registry.host}/org/model/q4", LAYERS)
    return root


def assert_whole(root):
    assert read_files(root / "blobs", ignore=()) == {blob_path(root, data).name: data for data in LAYERS.values()}


@pytest.fixture
def ollama(tmp_path, dead_endpoint):
    """The real client of a real server. Whatever it would ask of other hosts goes to a proxy that is not there."""
    if not (program := shutil.which("ollama")):
        pytest.skip("ollama is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": 1, "HTTPS_PROXY": dead_endpoint, "HTTP_PROXY": dead_endpoint}

    def is_up():
        assert server.running, server.stderr
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/api/version").is_success

    with Command([program], tmp_path) as command:
        server = command.spawn("serve", env=env)
        wait_until(is_up)
        yield lambda *words: command(*words, env=env)
        server.terminate()


def test_what_the_real_ollama_pulled_and_does_not_mend_is_mended(ollama, registry, hub, home, cli):
    root, name = home / ".ollama/models", f"{registry.host}/org/model:q4"
    assert (pulled := ollama("pull", "--insecure", name)).code == 0, pulled
    (target,) = fetchsafe.audit(all=True).targets
    assert (target.model, target.status) == (name, "verified")
    assert [name, target.commits[0][:12]] == ollama("list").stdout.splitlines()[1].split()[:2]

    overwrite(blob_path(root, WEIGHTS), MIB, bytes(4 * KIB))
    os.truncate(blob_path(root, PROJECTOR), len(PROJECTOR) - 1000)
    assert ollama("pull", "--insecure", name).code == 0
    blob_path(root, LAYERS["template"]).unlink()
    found = cli("audit", "--all", "--json").json["findings"]
    assert sorted(finding["kind"] for finding in found) == ["missing", "truncated", "zeroed"]

    registry.log.clear()
    assert (repaired := cli("repair", "--all", "--json")).code == 0, repaired
    assert_whole(root)
    assert registry.log.bytes_served() == repaired.json["bytes_fetched"] == 4 * KIB + 1000 + len(LAYERS["template"])
    assert ollama("show", "--template", name).stdout.strip() == LAYERS["template"].decode()
    assert hub.log.requests() == []


def test_a_shared_blob_is_fetched_once_and_the_hub_and_its_mirrors_are_not_asked(root, registry, hub, make_hub, cli):
    install(root, f"{registry.host}/org/a-local-copy/latest", LAYERS)
    overwrite(blob_path(root, WEIGHTS), MIB, bytes(4 * KIB))
    mirror = make_hub()
    assert fetchsafe.repair(all=True, dry_run=True).bytes_to_fetch == 4 * KIB
    result = cli("repair", "--all", "--mirror", mirror.url)
    assert result.code == 0 and "Repaired 1 file: fetched 4.1 kB" in result.stdout, result
    assert_whole(root)
    assert hub.log.requests() == mirror.log.requests() == []


def test_the_hubs_outage_does_not_stop_it(root, hub, cache):
    hub.add_repo("org/other", {"weights.bin": b"w" * 100})
    (fetchsafe.get("org/other").path / "weights.bin").write_bytes(b"w")
    hub.inject(faults.status(429, retry_after=100_000))
    blob_path(root, WEIGHTS).unlink()
    assert [target.status for target in fetchsafe.repair(all=True).targets] == ["damaged", "verified"]


def test_offline_only_a_copy_on_disk_serves(root, registry, hub):
    hub.add_repo("org/model-GGUF", {"model.gguf": WEIGHTS})
    fetchsafe.get("org/model-GGUF")
    for data in (WEIGHTS, PROJECTOR):
        flip(blob_path(root, data))
    report = fetchsafe.repair(root, offline=True)
    assert [finding.path for finding in report.repaired] == [blob_path(root, WEIGHTS).name]
    assert (report.status, registry.log.requests()) == ("damaged", [])


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(faults.status(404), "not-found"), (faults.status(401), "access"), (faults.garble(), "wrong-bytes")],
)
def test_a_registry_that_cannot_help_leaves_the_blobs_as_they_are(root, registry, fault, kind):
    os.truncate(blob_path(root, PROJECTOR), 100 * KIB)
    before = read_files(root / "blobs", ignore=())
    registry.inject(fault)
    report = fetchsafe.repair(root)
    assert report.status == "damaged" and {"truncated", kind} <= {finding.kind for finding in report.findings}
    assert all(finding.model for finding in report.findings if finding.severity != "note")
    assert read_files(root / "blobs", ignore=()) == before


def test_a_killed_repair_leaves_nothing_among_the_blobs_and_is_continued(root, registry, fetchsafe):
    blob_path(root, WEIGHTS).unlink()
    before = sorted(os.listdir(root / "blobs"))
    registry.inject(faults.stall(at=2 * MIB))
    child = fetchsafe.spawn("repair", "--all", "--connections", 1)
    wait_until(lambda: any(size > MIB for size in sizes_now(root, ".fetchsafe/partial/*.part")))
    child.kill()
    assert sorted(os.listdir(root / "blobs")) == before
    registry.heal()
    assert json.loads(fetchsafe("repair", "--all", "--json").stdout)["status"] == "verified"
    assert_whole(root)


def test_a_mended_blob_is_as_readable_as_its_folder(root):
    (root / "blobs").chmod(0o755)
    blob_path(root, PROJECTOR).unlink()
    mask = os.umask(0o077)
    try:
        assert fetchsafe.repair(root).ok
    finally:
        os.umask(mask)
    assert blob_path(root, PROJECTOR).stat().st_mode & 0o777 == 0o644


def test_only_a_private_address_is_asked_without_tls():
    hosts = ["registry.ollama.ai", "hf.co", "nas:5000", "8.8.8.8", "localhost:5000", "192.168.1.2:5000"]
    assert [base_url(f"ollama://{host}").partition(":")[0] for host in hosts] == ["https"] * 4 + ["http"] * 2
