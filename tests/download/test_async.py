"""The async functions under both libraries, sessions that share a network, and sources that join."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import pickle
import subprocess
import sys
import threading
from functools import partial

import anyio
import pytest

import fetchsafe
from fetchsafe.commands.get import fetch
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.download.engine import Engine
from fetchsafe.download.request import Request
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import run_in_session
from fetchsafe.sources.hub import byte_source
from fetchsafe.sources.site import Network
from mock_hub import TOKEN, faults
from tests.download.rig import BIG, REPO, SMALL, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import assert_holds

pytestmark = pytest.mark.slow


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return partial(anyio.run, backend=request.param)


def test_the_async_functions_await_async_callbacks_on_the_callers_loop(rig, run):
    events, costs = [], []

    async def progress(event):
        await anyio.sleep(0)
        events.append((event, threading.get_ident()))

    async def confirm(cost):
        costs.append(cost)
        return True

    async def main():
        path = (await fetchsafe.aget(REPO, progress=progress)).path
        assert events[-1][0].done == size_of(rig.files)
        (path / BIG).resolve().write_bytes(rig.files[BIG][:MIB])
        checks = await fetchsafe.averify(REPO, progress=progress), await fetchsafe.aaudit(progress=progress)
        assert [check.status for check in checks] == ["damaged", "damaged"]
        assert (await fetchsafe.arepair(REPO, confirm=confirm, progress=progress)).ok
        return path

    assert_holds(run(main), rig.files)
    assert costs == [len(rig.files[BIG]) - MIB]
    assert {thread for _, thread in events} == {threading.get_ident()}
    assert "hashing" in {getattr(event, "phase", None) for event, _ in events}


def test_a_blocking_get_awaits_an_async_progress_callback(rig):
    events = []

    async def progress(event):
        events.append(event)

    fetchsafe.get(REPO, progress=progress)
    assert events[-1].done == size_of(rig.files)


@pytest.mark.parametrize("function", [fetchsafe.aget, fetchsafe.arepair])
@pytest.mark.parametrize("how", ["scope", "trio", "task", "callback"])
def test_a_cancelled_async_call_keeps_its_partial_and_releases_its_claims(rig, function, how):
    rig.publish({BIG: rig.files[BIG]})
    rig.keep_connections()
    if function is fetchsafe.arepair:
        (rig.succeeds().path / BIG).unlink()
    rig.hub.inject(faults.stall(at=600_000), times=1)
    arguments = {"repo": REPO, "local_dir": rig.folder} if function is fetchsafe.aget else {"target": rig.folder}

    def call(stop):
        return function(
            **arguments, connections=1, progress=lambda event: getattr(event, "moved", 0) >= 600_000 and stop()
        )

    async def by_scope():
        with anyio.CancelScope() as scope:
            await call(scope.cancel)
        assert scope.cancelled_caught

    async def by_task():
        task = asyncio.ensure_future(call(functools.cache(lambda: task.cancel())))
        with pytest.raises(asyncio.CancelledError):
            await task

    async def by_callback():
        with pytest.raises(FileNotFoundError):
            await call(partial(open, rig.folder / "the caller's own"))

    anyio.run(
        {"task": by_task, "callback": by_callback}.get(how, by_scope), backend="trio" if how == "trio" else "asyncio"
    )
    assert sorted(path.name.split(".", 2)[-1] for path in rig.partials.iterdir()) == ["idle.part", "journal"]
    assert rig.succeeds().bytes_fetched == size_of(rig.files) - 600_000


def test_a_cancelled_confirm_callback_ends_the_repair(rig):
    (rig.succeeds().path / BIG).unlink()

    async def confirm(_):
        dialog = asyncio.get_running_loop().create_future()
        dialog.cancel()
        return await dialog

    async def main():
        with anyio.fail_after(60), pytest.raises(concurrent.futures.CancelledError):
            await fetchsafe.arepair(rig.folder, confirm=confirm)

    asyncio.run(main())
    with pytest.raises(concurrent.futures.CancelledError):
        fetchsafe.repair(rig.folder, confirm=confirm)
    assert not (rig.folder / BIG).exists()


def test_gets_that_share_a_network_keep_their_own_tokens_and_fail_or_cancel_alone(rig, run, tmp_path):
    rig.keep_connections()
    rig.repo.gated, resume, downloads = True, threading.Event(), []
    rig.hub.inject(faults.stall(at=100_000, until=resume), file=BIG)

    async def main():
        async def get(name, token=TOKEN, progress=None, files=()):
            request = Request(RepoId(REPO), "main", Selection(files), str(tmp_path / name))
            settings = Settings.load(token=token, connections=1)
            downloads.append(await run_in_session(settings, progress, partial(fetch, request=request), network))

        async def stalled(name, task_status):
            started = functools.cache(lambda: task_status.started(scope))
            with anyio.CancelScope() as scope:
                await get(name, progress=lambda event: getattr(event, "moved", 0) >= 100_000 and started())

        with contextlib.closing(Network()) as network:
            async with anyio.create_task_group() as group:
                await group.start(stalled, "kept")
                (await group.start(stalled, "cancelled")).cancel()
                with pytest.raises(fetchsafe.AccessError, match="no token was given"):
                    await get("anonymous", token=False)
                await get("small", files=(SMALL,))
                resume.set()

    run(main)
    assert [download.path for download in downloads] == [tmp_path / "small" / SMALL, tmp_path / "kept"]
    assert_holds(tmp_path / "kept", rig.files)


def test_one_network_serves_many_gets_at_once_and_in_turn(rig, run, cache):
    rig.publish({f"{number}.txt": random_bytes(KIB, number) for number in range(12)})

    async def main():
        async def get(name):
            request = Request(RepoId(REPO), "main", Selection((name,)))
            download = await run_in_session(Settings.load(), None, lambda session: fetch(session, request), network)
            assert download.path.read_bytes() == rig.files[name]

        with contextlib.closing(Network()) as network:
            *most, last = rig.files
            async with anyio.create_task_group() as group:
                for name in most:
                    group.start_soon(get, name)
            connections = {request.connection for request in rig.hub.log.requests()}
            await get(last)
            assert {request.connection for request in rig.hub.log.requests()} == connections

    run(main)
    assert len(rig.hub.log.requests("tree")) == 1
    assert fetchsafe.audit().targets[0].files == 12


def test_a_source_that_joins_during_the_run_takes_over(rig, make_hub, monkeypatch):
    late, engines, run = make_hub(mirror_of=rig.hub), [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda engine: engines.append(engine) or run(engine))
    rig.hub.inject(faults.status(429, retry_after=600), route="resolve")

    async def main():
        def progress(event):
            if getattr(event, "kind", None) == "wait" and engines:
                engines.pop().add_source(byte_source(network, late.url, RepoId(REPO), rig.repo.head, None))

        with contextlib.closing(Network()) as network:
            return await fetchsafe.aget(REPO, progress=progress)

    assert_holds(anyio.run(main).path, rig.files)
    assert late.log.bytes_served() >= size_of(rig.files)


def test_results_errors_and_functions_can_be_pickled(rig):
    rule = rig.hub.inject(faults.status(402), route="resolve", file=BIG)
    error = rig.fails(fetchsafe.AccessError, "allowance")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    rule.remove()
    for value in (
        fetchsafe.repair(rig.folder),
        rig.succeeds(),
        fetchsafe.verify(rig.folder),
        fetchsafe.get,
        fetchsafe.aaudit,
    ):
        assert pickle.loads(pickle.dumps(value)) == value
    fault = Fault("server", "busy", hint="wait", wait=2)
    assert vars(pickle.loads(pickle.dumps(fault))) == vars(fault)


@pytest.mark.parametrize("name", ["get", "verify", "audit", "repair"])
def test_each_async_function_is_written_out_with_the_signature_of_its_blocking_twin(name):
    blocking, awaitable = getattr(fetchsafe, name), getattr(fetchsafe, f"a{name}")
    assert inspect.signature(blocking) == inspect.signature(awaitable)
    assert issubclass(inspect.signature(blocking).return_annotation, fetchsafe.Report)
    assert inspect.getsource(blocking).startswith(f"def {name}(")
    assert inspect.getsource(awaitable).startswith(f"async def a{name}(")


def test_an_offline_check_imports_no_event_loop_and_no_network_library(rig):
    code = "import sys, fetchsafe; assert fetchsafe.verify(sys.argv[1], offline=True).ok; print(*sys.modules)"
    command = [sys.executable, "-c", code, rig.succeeds().path]
    modules = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.split()
    assert not {"anyio", "asyncio", "httpx", "ssl"} & set(modules)
