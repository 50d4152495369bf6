"""`fetchsafe serve` as a command: its flags, its key, TLS, and how it ends."""

import contextlib
import json
import socket
import ssl
import sys
from collections import Counter

import httpx
import pytest

import fetchsafe as api
from fetchsafe.server.access import NOBODY, Admission
from mock_hub import TOKEN, faults, tls
from tests.support.folders import assert_holds, snapshot_folder
from tests.support.process import wait_until

pytestmark = pytest.mark.slow

KEY = "hf_" + "0123456789" * 4


def started(fetchsafe, *flags, env=None):
    server = fetchsafe.spawn("serve", "--port", "0", *flags, env=env)
    wait_until(lambda: server.stdout.endswith("\n") or not server.running)
    assert server.running, server.wait()
    return server


def test_serve_works_with_a_key_and_tls(fetchsafe, hf, hub, repo, files, filled, store, cache, folder, tmp_path):
    (tmp_path / "key").write_text(f" {KEY}\r\n", encoding="utf-16")
    tls.certificate().private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    server = started(fetchsafe, "--cache-dir", store, "--key-file", "key", "--tls-cert", "pem", "--json")
    url, trust = json.loads(server.stdout)["url"], {"SSL_CERT_FILE": tls.ca_file()}
    assert url.startswith("https://127.0.0.1:")

    with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=tls.ca_file()), timeout=60) as client:
        for sent in ("", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Basic !", "Bearer", f"Other {KEY}"):
            for path in ("/org/model/resolve/main/config.json", "/api/models/org/model", "/api/models/no/such"):
                assert client.get(path, headers={"Authorization": sent}).status_code == 401
        assert client.get("/", headers={"Authorization": f"Bearer {KEY} {'x' * 20_000}"}).status_code == 400

    hub.inject(faults.status(404), route="resolve")
    result = fetchsafe("get", repo.id, "--local-dir", folder, "--mirror", url.replace("//", f"//:{KEY}@"), env=trust)
    assert result.code == 0, result
    assert_holds(folder, files)
    result = hf("download", repo.id, env=trust | {"HF_ENDPOINT": url, "HF_TOKEN": KEY})
    assert result.code == 0, result
    assert_holds(snapshot_folder(cache, repo), files)

    for flags, hint in (["--endpoint", url], "set HF_TOKEN"), (["--mirror", url.replace("//", "//:x@")], ":KEY@"):
        result = fetchsafe("get", repo.id, "--local-dir", "refused", "--force-download", *flags, env=trust)
        assert result.code == 3 and "needs its key" in result.stderr and hint in result.stderr, result

    ended = server.terminate()
    assert KEY[3:] not in ended.stdout + ended.stderr
    assert ended.code == 0 or sys.platform == "win32"


def test_it_logs_damage_writes_nothing_and_ends_at_ctrl_c(fetchsafe, filled, store):
    def stats():
        return {path: path.lstat().st_mtime_ns for path in store.rglob("*")}

    (filled / "config.json").write_bytes(b"{}")
    before, server = stats(), started(fetchsafe, "--cache-dir", store, "--quiet")
    for name, status in (("config.json", 409), ("sub0", 200)):
        assert httpx.get(f"{server.stdout.strip()}/org/model/resolve/main/{name}", timeout=60).status_code == status
    ended = server.interrupt()
    warning, hint = ended.stderr.splitlines()
    assert ended.code == 0 and "config.json" in warning and hint.startswith("hint: fetchsafe repair ")
    assert stats() == before


def test_a_pulling_server_logs_by_name_and_ends_during_a_pull(fetchsafe, hub, repo, files, store, folder, tmp_path):
    repo.private = True
    (tmp_path / "keys").write_text(f"ana {KEY} org/*\n", encoding="ascii")
    flags = ["--pull", "--max-size=1GB", "--key-file=keys", "--use-token-for", "org/*", "--cache-dir", store]
    server = started(fetchsafe, *flags, env={"HF_TOKEN": TOKEN})
    url = server.stdout.strip()
    api.get(repo.id, local_dir=folder, endpoint=url, token=KEY)
    assert_holds(folder, files)
    assert httpx.get(f"{url}/api/models", headers={"Authorization": f"Bearer {KEY}x"}).status_code == 401

    hub.add_repo("org/slow", {"a.bin": bytes(9000)})
    stall = hub.inject(faults.stall(after=1000))
    with contextlib.suppress(httpx.ReadTimeout):
        httpx.get(f"{url}/org/slow/resolve/main/a.bin", auth=("", KEY), timeout=0.2)
    wait_until(lambda: stall.hits)
    ended = server.terminate()
    assert ended.code == 0 or sys.platform == "win32"
    events = Counter(tuple(line.split()[1:3]) for line in ended.stderr.splitlines()[1:])
    assert events.pop(("download", "key=ana")) >= len(files) - 1  # the empty one needs no request
    assert events == {("pull", "key=ana"): len(files) - 1, ("refusal", "key=-"): 1}, ended
    assert KEY[3:] not in ended.stderr and TOKEN not in ended.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host 0.0.0.0", "--key-file"),
        ("--host=", "--key-file"),
        ("--host box", "--key-file"),
        ("--key-file absent", "cannot read the key file"),
        ("--key-file short", "16 characters"),
        ("--key-file short --open", "drop one"),
        ("--tls-cert short", "cannot load the certificate"),
        ("--tls-key short", "--tls-cert"),
        ("--port 70000", "65535"),
        ("--max-size 1TB", "--max-size is for a server that pulls"),
        ("--mirror http://127.0.0.1:1", "--mirror is for a server that pulls"),
        ("--pull --max-size 5", "not a size"),
        ("--pull --open --use-token-for org/*", "lend your token"),
        ("--pull --use-token-for org/*", "needs a token"),
        ("--pull --endpoint http://localhost:8090", "this server itself"),
        ("--allow org/a,org/b", "a pattern is like"),
        ("--lock short", "not a valid lock file"),
    ],
)
def test_serve_refuses_bad_flags(cli, tmp_path, flags, cause):
    (tmp_path / "short").write_bytes(b"hunter2")
    result = cli("serve", *flags.split())
    assert result.code == 2 and cause in result.stderr and "hunter2" not in result.stderr, result


def test_the_hint_for_a_key_file_overwrites_nothing(cli):
    hint = cli("serve", "--key-file", "serve.kye").stderr.partition("hint:")[2]
    assert "secrets" in hint and ">" not in hint


def test_a_cache_with_no_repo_gets_a_warning(fetchsafe, tmp_path):
    assert "there is no repo in" in started(fetchsafe, "--cache-dir", tmp_path).terminate().stderr


def test_open_lets_anyone_in_at_any_address():
    assert Admission("0.0.0.0", None, print, is_open=True).admit("", "box:8090") == NOBODY


def test_a_port_in_use_and_a_cache_that_is_not_there(fetchsafe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = fetchsafe("serve", "--cache-dir", tmp_path, "--port", taken.getsockname()[1])
    assert result.code == 2 and "cannot listen" in result.stderr, result
    result = fetchsafe("serve")
    assert result.code == 3 and "there is no cache" in result.stderr, result


def test_serve_without_its_extra_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    result = cli("serve")
    assert result.code == 2 and "in your clone" in result.stderr and '".[serve]"' in result.stderr
