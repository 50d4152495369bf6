"""What every registry and every byte source must do. A new kind adds one entry to SERVERS or ONLY_BYTES."""

import contextlib
import hashlib
from dataclasses import dataclass

import anyio
import pytest

from fetchsafe import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import MODULES, Patience, Subset, kind_of
from fetchsafe.sources.site import Network
from mock_hub.modelscope import MockModelScope
from mock_hub.ollama import OllamaRegistry
from tests.sources.reading import read_span
from tests.support.builders import KIB, random_bytes

REPO = RepoId("org/model")
FILES = {"a.bin": random_bytes(1500 * KIB), "b c/d#.txt": b"plain", "b c/e.txt": b"more", "f.txt": b"f", "g.txt": b"g"}
PATIENCE = Patience(30)


def hub_with(**options):
    def start(make_hub, monkeypatch, request):
        hub = make_hub(page_size=2, **options)
        monkeypatch.setenv("SSL_CERT_FILE", str(hub.ca_file))
        (repo := hub.add_repo(REPO.id, FILES)).tag("v1")
        return hub.url, repo.head

    return start


def ollama_registry(make_hub, monkeypatch, request):
    request.addfinalizer((registry := OllamaRegistry().start()).stop)
    registry.add_model(REPO.id, "latest", b"{}", list(FILES.values()))
    return f"ollama://{registry.host}", "latest"


def modelscope_at(scheme):
    def start(make_hub, monkeypatch, request):
        request.addfinalizer((scope := MockModelScope().start()).stop)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", scope.url)
        (repo := scope.add_repo(REPO.id, FILES)).tag("v1")
        return f"{scheme}://", repo.head

    return start


ONLY_BYTES = {"ollama": ollama_registry}
SERVERS = {"http": hub_with(), "https": hub_with(tls=True), "http-direct": hub_with(direct=True, prefix="/cache")}
SERVERS |= {scheme: modelscope_at(scheme) for scheme in ("modelscope", "modelscope-ai")}


@dataclass
class Served:
    address: str
    commit: str
    backend: str

    def run(self, use):
        async def main():
            with contextlib.closing(Network()) as network:
                return await use(kind_of(self.address), network)

        return anyio.run(main, backend=self.backend)

    def with_registry(self, use):
        return self.run(lambda kind, net: use(kind.registry(net, self.address, Settings.load(), Monitor(None))))

    def with_bytes(self, use):
        return self.run(lambda kind, net: use(kind.byte_source(net, self.address, REPO, self.commit, None)))


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture(params=SERVERS)
def served(request, make_hub, monkeypatch, backend):
    return Served(*SERVERS[request.param](make_hub, monkeypatch, request), backend)


@pytest.fixture(params=SERVERS | ONLY_BYTES)
def with_bytes(request, make_hub, monkeypatch, backend):
    return Served(*(SERVERS | ONLY_BYTES)[request.param](make_hub, monkeypatch, request), backend).with_bytes


def entry_for(path, data):
    return Entry(path, len(data), Digest("sha256", hashlib.sha256(data).hexdigest()))


def test_every_registered_kind_is_tested():
    assert MODULES.keys() <= SERVERS.keys() | ONLY_BYTES.keys()


@pytest.mark.parametrize("subset", [None, Subset(frozenset({"g.txt", "absent"}), frozenset({"b c"}))])
def test_a_listing_has_what_was_asked_for_with_true_digests(served, subset):
    async def use(registry):
        return await registry.file_list(REPO, await registry.pin(REPO, "v1", PATIENCE), PATIENCE, subset)

    manifest = served.with_registry(use).file_list
    assert manifest.commit == served.commit
    assert manifest.entries.keys() >= ({"g.txt", "b c/d#.txt", "b c/e.txt"} if subset else FILES.keys())
    assert manifest.whole == (manifest.entries.keys() == FILES.keys())
    for path, entry in manifest.entries.items():
        (hasher := entry.digest.hasher(entry.size)).update(FILES[path])
        assert hasher.hexdigest() == entry.digest.hex


@pytest.mark.parametrize(("repo", "revision"), [(RepoId("org/absent"), "v1"), (REPO, "absent")])
def test_what_a_registry_lacks_is_a_final_fault(served, repo, revision):
    with pytest.raises(Fault) as caught:
        served.with_registry(lambda registry: registry.pin(repo, revision, PATIENCE))
    assert (caught.value.final, caught.value.error) == (True, NotFoundError)


@pytest.mark.parametrize("path", ["a.bin", "b c/d#.txt"])
def test_one_handle_serves_several_spans_at_once(with_bytes, path):
    data = FILES[path]
    spans, got = [(0, len(data)), (0, 1), (1, len(data) // 2), (len(data) - 1, len(data))], {}

    async def use(source):
        async def read(span):
            got[span] = await read_span(handle, span)

        handle = source.file(entry_for(path, data))
        async with anyio.create_task_group() as group:
            for span in spans:
                group.start_soon(read, span)
        assert source.has_answered

    with_bytes(use)
    assert got == {span: data[slice(*span)] for span in spans}


def test_a_file_that_a_source_lacks_has_no_handle_or_a_final_fault(with_bytes):
    async def use(source):
        if handle := source.file(entry_for("absent.bin", b"absent")):
            with pytest.raises(Fault) as caught:
                await read_span(handle, (0, 6))
            assert caught.value.final

    with_bytes(use)
