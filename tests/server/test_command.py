"""`fetchsafe serve` as a command: its flags, its key, TLS, and how it ends."""

import json
import socket
import ssl
import sys

import httpx
import pytest

from fetchsafe.server.access import Admission
from mock_hub import faults, tls
from tests.support.folders import assert_holds, snapshot_folder
from tests.support.process import wait_until

pytestmark = pytest.mark.slow

KEY = "hf_" + "0123456789" * 4


def started(fetchsafe, *flags):
    server = fetchsafe.spawn("serve", "--port", "0", *flags)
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
    assert Admission.choose("0.0.0.0", None, is_open=True).require("", "box:8090") is None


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
