"""The variables that hf reads too, and a host with several addresses."""

import socket
import subprocess

import anyio
import pytest

import fetchsafe
from fetchsafe.http import connection
from fetchsafe.http.proxies import proxy_for
from fetchsafe.http.urls import Server
from fetchsafe.runtime.settings import Settings
from tests.support.folders import assert_holds


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("localhost, *", "hub.example", True),
        ("https://hub.example", "hub.example", True),
        ("http://hub.example", "hub.example", False),
        (".example", "hub.example", True),
        ("b.example", "hub.example", False),
        ("hub.example:8443", "hub.example", True),
        ("hub.example:9", "hub.example", False),
        ("::1", "::1", True),
        ("", "hub.example", False),
    ],
)
def test_no_proxy_decides_whether_a_host_is_reached_directly(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(Server("https", host, 8443)) is None) == is_direct


NO_PROXY_ENTRIES = [
    *("*", "example", "hub.example", "HUB.Example", ".example"),
    *(".hub.example", "*.example", "b.example", "hub.example:8443", "hub.example:9"),
    *(":8443", "https://hub.example", "http://hub.example", "https://hub.example/", "https://example"),
    *("https://*.example", "all://*example", "https://", "hub.example/path", "localhost"),
    *("LOCALHOST", "10.1.2.3", "10.1.2.3:8443", "10.1.2.3:9", "10.0.0.0/8"),
    *("10.1.2.9/24", "10.0.0.0/99", "https://10.1.2.3", "::1", "[::1]"),
    *("[::1]:8443", "[::1]:9", "fd00::/8", "hub.example:port", ","),
    *(",other,,hub.example",),
]


@pytest.mark.parametrize("entry", NO_PROXY_ENTRIES)
def test_no_proxy_is_read_as_hfs_http_library_reads_it(monkeypatch, entry):
    witness = pytest.importorskip("httpx2")
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", entry)
    hosts = ["hub.example", "cdn.hub.example", "example", "localhost", "a.localhost", "10.1.2.3", "::1", "fd00::1"]
    with witness.Client(verify=False) as client:  # it sends nothing
        urls = {host: witness.URL(scheme="https", host=host, port=8443) for host in hosts}
        direct = [host for host in hosts if client._transport_for_url(urls[host]) is client._transport]
    assert [host for host in hosts if proxy_for(Server("https", host, 8443)) is None] == direct


@pytest.mark.parametrize(("hub_says", "is_offline"), [("0", False), ("", True), ("1", True)])
def test_hf_hub_offline_overrides_transformers_offline(monkeypatch, hub_says, is_offline):
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", hub_says)
    assert Settings.load().offline == is_offline


def test_a_timeout_of_zero_is_the_default(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "0")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0")
    assert (Settings.load().api_timeout, Settings.load().read_timeout) == (10, 10)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"])
def test_a_ca_variable_may_name_a_folder(tls_hub, tmp_path, monkeypatch, variable):
    (tmp_path / "ca.pem").write_bytes(tls_hub.ca_file.read_bytes())
    try:
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs openssl rehash")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    tls_hub.add_repo("org/model", {"a.txt": b"a"})
    assert_holds(fetchsafe.get("org/model", endpoint=tls_hub.url).path, {"a.txt": b"a"})


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_address_that_hangs_or_refuses_does_not_hold_up_the_next(monkeypatch, dead_endpoint, backend):
    connect, hanging = connection._connect, (socket.AF_INET, None)
    monkeypatch.setattr(connection, "_connect", lambda to: anyio.sleep_forever() if to is hanging else connect(to))
    refusing = socket.AF_INET, ("127.0.0.1", int(dead_endpoint.rpartition(":")[2]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        addresses = [hanging, refusing, (socket.AF_INET, server.getsockname())]
        with anyio.run(connection.connect_to_any, addresses, backend=backend) as connected:
            assert connected.getpeername() == server.getsockname()


def test_an_endpoint_is_found_by_name(hub):
    hub.add_repo("org/model", {"a.txt": b"a"})
    assert fetchsafe.get("org/model", endpoint=hub.url.replace("127.0.0.1", "localhost")).ok
