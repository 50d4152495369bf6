"""A cache that fetchsafe has filled, and a server over it in this process."""

import contextlib
from dataclasses import dataclass

import pytest

pytest.importorskip("aiohttp")

import httpx
from anyio.from_thread import start_blocking_portal

import fetchsafe
from fetchsafe.server.access import Admission
from fetchsafe.server.listening import listening
from tests.support.builders import MIB, sharded_model


@dataclass
class Served:
    url: str
    log: list
    http: httpx.Client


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
def served(store):
    log, access = [], Admission(None, False)
    serving = listening(str(store), "127.0.0.1", 0, access, None, lambda *line: log.append(line))
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(stack.enter_context(start_blocking_portal()).wrap_async_context_manager(serving))
        yield Served(url, log, stack.enter_context(httpx.Client(base_url=url, timeout=60)))
