"""Real proxies, a private CA, and where the token may go."""

import pytest

from fetchsafe import AccessError, ListingError, NetworkError
from mock_hub import TOKEN, faults
from tests.download.rig import BIG, size_of
from tests.support import proxies
from tests.support.builders import KIB

EITHER_PROXY = pytest.mark.parametrize("start", [proxies.tinyproxy, proxies.microsocks])


@pytest.fixture
def endpoint(request, rig, make_hub):
    hub = make_hub(mirror_of=rig.hub, tls=getattr(request, "param", "https") == "https")
    rig.set_env(hub.env)
    return hub


@EITHER_PROXY
@pytest.mark.parametrize("endpoint", ["http", "https"], indirect=True)
@pytest.mark.parametrize("credentials", [None, ("user", "secret")])
def test_everything_goes_through_the_proxy(rig, endpoint, start, credentials, tmp_path):
    cuts = endpoint.inject(faults.cut(after=100 * KIB), times=3)
    with start(tmp_path, credentials) as proxy:
        rig.set_env(proxy.env)
        rig.succeeds(token=TOKEN)
        assert proxy.carried(endpoint.url) and proxy.carried(endpoint.cdn_url)
    assert cuts.hits == 3
    assert endpoint.log.authorized("cdn") == []
    assert not any("Proxy-Authorization" in request.headers for request in endpoint.log.requests())


@EITHER_PROXY
@pytest.mark.parametrize("endpoint", ["http", "https"], indirect=True)
def test_a_wrong_proxy_password_blames_the_proxy_and_is_not_shown(rig, endpoint, start, tmp_path):
    rig.tune(api_patience=2.0)
    with start(tmp_path, ("user", "secret")) as proxy:
        rig.set_env({name: url.replace("secret", "mistaken") for name, url in proxy.env.items()})
        error = rig.fails(NetworkError, "proxy")
    assert "mistaken" not in error.message + error.hint + rig.said("retry")
    assert endpoint.log.requests() == []


def test_a_proxy_that_is_down_is_named_and_no_proxy_goes_round_it(rig, dead_endpoint):
    rig.tune(api_patience=1.0)
    rig.set_env({"HTTP_PROXY": dead_endpoint})
    assert "NO_PROXY" in rig.fails(NetworkError, "through the proxy").hint
    rig.tune(api_patience=30.0)
    rig.set_env({"NO_PROXY": "127.0.0.1,localhost"})
    rig.succeeds()


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_ca_is_refused_until_it_is_named(rig, endpoint, monkeypatch, variable):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "SSL_CERT_FILE" in rig.fails(NetworkError, "certificate .* not trusted", token=TOKEN).hint
    assert endpoint.log.requests() == []
    monkeypatch.setenv(variable, str(endpoint.ca_file))
    rig.succeeds()


@pytest.mark.parametrize(
    "fault", [faults.cut(200 * KIB), faults.reset(200 * KIB), faults.end_early(200 * KIB), faults.endless()]
)
def test_broken_bodies_over_tls(rig, endpoint, fault):
    rig.keep_connections()
    rule = endpoint.inject(fault)
    assert rig.succeeds().bytes_fetched == size_of(rig.files)
    assert rule.hits


@pytest.mark.parametrize(("route", "error"), [("revision", NetworkError), ("tree", ListingError)])
def test_a_file_list_that_is_redirected_to_plain_http_is_not_trusted(rig, endpoint, route, error):
    endpoint.page_size = 2  # so that the revision's own list is cut, and cannot stand in for the tree
    endpoint.inject(faults.redirect_to(rig.hub.url), route=route)
    rig.fails(error, "plain HTTP", token=TOKEN)
    assert rig.hub.log.authorized() == []


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_the_token_reaches_no_other_origin_and_no_file(rig, make_hub, code):
    other = make_hub(mirror_of=rig.hub)
    rig.hub.inject(faults.redirect_to(other.url, code), route=["revision", "tree", "resolve"])
    rig.succeeds(token=TOKEN)
    assert rig.hub.log.authorized() == rig.hub.log.requests()
    assert not any(TOKEN in f"{request.target} {dict(request.headers)}" for request in other.log.requests())
    assert not any(TOKEN.encode() in path.read_bytes() for path in rig.folder.rglob("*") if path.is_file())


def test_a_token_that_the_server_quotes_is_not_repeated(rig):
    rig.hub.inject(faults.status(403, message=f"no entry for Bearer {TOKEN}"), route="resolve", file=BIG)
    assert TOKEN not in rig.fails(AccessError, "no entry for Bearer", token=TOKEN).message
