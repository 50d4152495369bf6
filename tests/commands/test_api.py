"""The Python API: blocking and async, progress, cancellation and typed errors."""

import asyncio
import threading
from pathlib import Path

import anyio
import pytest

import fetchsafe
from mock_hub import TOKEN, TOKEN_WITHOUT_ACCESS, faults
from tests.support.builders import MIB, random_bytes, sharded_model
from tests.support.folders import assert_holds

MODEL = sharded_model()


def test_every_public_name_exists_and_no_other_does():
    assert all(getattr(fetchsafe, name) for name in fetchsafe.__all__)
    assert not hasattr(fetchsafe, "Settings")


def test_get_works_inside_a_running_event_loop(hub):
    hub.add_repo("org/model", MODEL)

    async def notebook_cell():
        return fetchsafe.get("org/model")

    path = asyncio.run(notebook_cell()).path
    assert isinstance(path, Path)
    assert_holds(path, MODEL)


@pytest.mark.parametrize("is_async", [False, True])
def test_progress_arrives_on_the_callers_thread_and_reaches_the_total(hub, is_async):
    hub.add_repo("org/model", MODEL)
    hub.inject(faults.cut(after=1000), times=1)
    seen = []

    def progress(event):
        seen.append((event, threading.get_ident()))

    if is_async:
        download = asyncio.run(fetchsafe.aget("org/model", progress=progress))
    else:
        download = fetchsafe.get("org/model", progress=progress)
    assert_holds(download.path, MODEL)
    assert {thread for _, thread in seen} == {threading.get_ident()}
    last = [event for event, _ in seen if isinstance(event, fetchsafe.Progress)][-1]
    assert last.done == last.total == sum(map(len, MODEL.values()))
    assert [event.kind for event, _ in seen if isinstance(event, fetchsafe.Notice)] == ["retry"]


def test_cancelling_aget_keeps_what_has_arrived(hub, tmp_path):
    files = {"big.bin": random_bytes(MIB)}
    hub.add_repo("org/model", files)
    hub.inject(faults.stall(at=600_000), times=1)

    async def cancel_midway():
        with anyio.CancelScope() as scope:

            def progress(event):
                if getattr(event, "done", 0) >= 600_000:
                    scope.cancel()

            await fetchsafe.aget("org/model", local_dir=tmp_path, connections=1, progress=progress)
        return scope.cancelled_caught

    assert anyio.run(cancel_midway)
    assert not (tmp_path / "big.bin").exists()
    assert fetchsafe.get("org/model", local_dir=tmp_path).bytes_fetched == MIB - 600_000
    assert_holds(tmp_path, files)


def test_a_callbacks_exception_comes_out_unchanged(hub):
    hub.add_repo("org/model", MODEL)

    def progress(event):
        raise FileNotFoundError("the caller's own")

    with pytest.raises(FileNotFoundError, match="caller's own"):
        fetchsafe.get("org/model", progress=progress)
    assert_holds(fetchsafe.get("org/model").path, MODEL)


def test_aget_raises_the_same_typed_errors(hub):
    with pytest.raises(fetchsafe.NotFoundError):
        asyncio.run(fetchsafe.aget("org/absent"))


@pytest.mark.parametrize(
    ("repo", "options", "error", "message", "hint"),
    [
        ("org/absent", {}, fetchsafe.NotFoundError, "not found, or it is private", "hf auth login"),
        ("org/private", {"token": TOKEN_WITHOUT_ACCESS}, fetchsafe.NotFoundError, "token has no access", "name"),
        ("org/gated", {}, fetchsafe.AccessError, "gated, and no token", "accept its terms"),
        ("org/gated", {"token": TOKEN_WITHOUT_ACCESS}, fetchsafe.AccessError, "not been granted", "accept its terms"),
        ("org/private", {"token": "hf_wrong"}, fetchsafe.AccessError, "rejected the token", "hf auth login"),
        ("org/open", {"token": "hf_a\r\nX: y"}, fetchsafe.AccessError, "characters that no token has", "copy it"),
        ("org/open", {"revision": "v9"}, fetchsafe.NotFoundError, "no revision 'v9'", "--revision"),
        ("org/open", {"endpoint": "hub"}, fetchsafe.UsageError, "not a URL", "--endpoint"),
    ],
)
def test_each_refusal_has_its_own_message_and_hint(hub, cache, repo, options, error, message, hint):
    hub.add_repo("org/open", MODEL)
    hub.add_repo("org/private", MODEL, private=True)
    hub.add_repo("org/gated", MODEL, gated=True)
    with pytest.raises(error, match=message) as caught:
        fetchsafe.get(repo, **options)
    assert hint in caught.value.hint
    assert not cache.exists()


@pytest.mark.parametrize("way", ["argument", "variable", "login", "login from Windows"])
def test_the_token_is_found_as_hf_finds_it_and_is_never_stored(hub, home, tmp_path, monkeypatch, way):
    hub.add_repo("org/model", MODEL, private=True)
    if way == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    if way.startswith("login"):
        (home / "hf").mkdir()
        (home / "hf/token").write_bytes(TOKEN.encode() + (b"\r\n" if "Windows" in way else b""))
    fetchsafe.get("org/model", token=TOKEN if way == "argument" else None, local_dir=tmp_path)
    assert not hub.log.authorized("cdn")
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_implicit_token_can_be_turned_off(hub, monkeypatch):
    hub.add_repo("org/model", MODEL)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    fetchsafe.get("org/model", token=False)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    fetchsafe.get("org/model")
    assert not hub.log.authorized("hub")
