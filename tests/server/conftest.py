"""A cache that fetchsafe has filled, and a server over it in this process."""

import contextlib
from dataclasses import dataclass, replace

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("prometheus_client")

import httpx
from anyio.from_thread import start_blocking_portal

import fetchsafe
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.server.access import Admission, RepoPatterns
from fetchsafe.server.activity import Activity
from fetchsafe.server.listening import Address, Pulling, listening
from fetchsafe.server.locks import Locks
from tests.server.programs import PYTHONS
from tests.support.builders import MIB, sharded_model

QUICK = Tuning(first_pause=0.005, longest_pause=0.02, api_patience=0.5, patience=0.1, outage_patience=0)


@dataclass
class Served:
    url: str
    log: list
    """The warnings, each with its hint."""
    events: list
    http: httpx.Client

    def lines(self, event):
        return [line for line in self.events if line.split()[1] == event]


@pytest.fixture(params=PYTHONS)
def python(request):
    """A Python with each major release of huggingface_hub."""
    return PYTHONS[request.param] or pytest.skip(f"no huggingface_hub {request.param}: run tools/dev.py test")


@pytest.fixture
def files():
    return sharded_model(2, MIB) | {"sub/a b+%20é#.txt": b"odd", "sub/deep/x.txt": b"x", "sub.txt": b"", "sub0": b"0"}


@pytest.fixture
def repo(hub, files):
    return hub.add_repo("org/model", files)


@pytest.fixture
def store(tmp_path):
    """The cache that is served. Clients have another."""
    return tmp_path / "store"


@pytest.fixture
def filled(repo, store):
    return fetchsafe.get(repo.id, cache_dir=store).path


@pytest.fixture
def serve(store):
    """Starts a server in this process, after stopping the last one. `settings` are those of `Settings.load`."""

    def start(*, pull=False, keys=None, allow=("*",), lock=None, max_size=None, token_for=(), **settings):
        stack.close()
        warnings, events = [], []

        def warn(*line):
            warnings.append(line)

        access = Admission("127.0.0.1", keys and str(keys), warn, is_open=False, allowed=RepoPatterns(allow))
        loaded = replace(Settings.load(cache_dir=store, **settings), tuning=QUICK)
        pulling = Pulling(loaded, RepoPatterns(token_for), max_size) if pull else None
        locks, activity = Locks(str(store), lock and str(lock), warn), Activity(events.append, warn)
        serving = listening(str(store), Address("127.0.0.1", 0), access, locks, pulling, activity)
        url = stack.enter_context(stack.enter_context(start_blocking_portal()).wrap_async_context_manager(serving))
        return Served(url, warnings, events, stack.enter_context(httpx.Client(base_url=url, timeout=60, verify=False)))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def served(serve):
    return serve()


@pytest.fixture
def cold(hub, serve):
    """A server that pulls from `hub`, with an empty cache."""
    return serve(pull=True)
