"""Many LFS files in few requests, and resolve for whatever the batch route gets wrong."""

import base64
import json
import time
from types import SimpleNamespace

import pytest

from fetchsafe.runtime.settings import config_path
from fetchsafe.sources import lfs_batch
from fetchsafe.sources.allowance import Allowance, wait_notice
from mock_hub import TOKEN, faults
from mock_hub.messages import data_response, redirect
from mock_hub.rules import Fault, Stage
from tests.download.rig import BIG, model

COUNT, BATCH = 20, 5


def small_files(count, suffix="dat"):
    return {f"data/{number}.{suffix}": b"content %4d" % number for number in range(count)}


@pytest.fixture
def many(rig):
    rig.tune(batch_size=BATCH, least_allowance=COUNT)
    rig.publish(small_files(COUNT), lfs=["*.dat"])
    return rig


def calls(rig):
    return len(rig.hub.log.requests("batch"))


def resolved(rig):
    return len(rig.hub.log.requests("resolve", method="GET"))


def test_by_default_a_hundred_files_cost_one_request(rig):
    rig.publish(small_files(200) | {"README.md": b"plain"}, lfs=["*.dat"])
    counted = rig.hub.inject(faults.allowances())
    rig.succeeds()
    # The commit, the file list, one HEAD, two batches, and the plain file.
    assert (counted.hits, calls(rig), rig.notices) == (6, 2, [])


def test_few_files_are_resolved(many):
    many.publish(small_files(2 * BATCH - 1), lfs=["*.dat"])
    many.succeeds()
    assert (calls(many), many.hub.log.resolves()) == (0, 2 * BATCH - 1)


def test_only_what_is_lacking_is_asked_for_a_little_ahead_of_need(many):
    many.tune(batch_size=2)
    many.run(include="data/?.dat")
    many.hub.log.clear()
    asked = []

    def note(request, response):
        asked.append((len(json.loads(request.body)["objects"]), len(many.hub.log.files_served())))

    many.hub.inject(faults.call(note), route="batch")
    many.succeeds(connections=1)
    assert asked == [(2, 0), (2, 0), (2, 1), (2, 2), (2, 4)]


def test_one_link_serves_all_ranges_of_a_file(many):
    many.keep_connections()
    many.publish(many.files | {BIG: model()[BIG]}, lfs=["*.dat", BIG])
    many.succeeds()
    assert resolved(many) == 0 and len(many.hub.log.requests("content", BIG)) > 1


def test_the_config_turns_it_off(many):
    config_path().parent.mkdir(parents=True)
    config_path().write_text("lfs_batch = false\n", "utf-8")
    many.succeeds()
    assert (calls(many), resolved(many)) == (0, COUNT)


def test_a_cache_that_serves_files_itself_is_not_gone_around(many):
    many.hub.direct = True
    many.succeeds()
    assert (calls(many), many.hub.log.requests(origin="cdn")) == (0, [])


@pytest.mark.parametrize(
    "fault",
    [
        *map(faults.status, (400, 401, 403, 404, 405, 422, 501)),
        faults.call(lambda request, response: data_response(200, b"<html>Sign in</html>")),
        faults.call(lambda request, response: response.set_json(response.document | {"transfer": "xet"})),
        faults.edit_objects(lambda objects: None),
    ],
)
def test_an_endpoint_without_the_route_costs_one_call(many, fault):
    many.hub.inject(fault, route="batch")
    many.succeeds()
    assert (calls(many), resolved(many), many.notices) == (1, COUNT, [])


@pytest.mark.parametrize(
    ("fault", "fallbacks"),
    [
        (faults.refuse_objects(every=BATCH), 4),
        (faults.edit_objects(lambda objects: objects[1:]), 4),
        (faults.edit_objects(lambda objects: [7, {"oid": []}, {"actions": 1}, *objects]), 0),
        *((faults.edit_actions(href=href), COUNT) for href in (None, 7, "/x", "file:///x", "http://[", "http://\0")),
        *((faults.edit_actions(header=header), COUNT) for header in ("x", {"A": 1}, {"A": "b\r\nC: d"}, {"A B": ""})),
        (faults.edit_actions(header={"content-length": "9", "range": "bytes=1-2"}), 0),
        (faults.edit_actions(expires_in=-1), COUNT),
        (faults.edit_actions(expires_in=10**400), 0),
        (faults.edit_actions(expires_in=None, expires_at="2016-11-10T15:29:07Z"), COUNT),
        (faults.edit_actions(expires_in=0, expires_at="0001-01-01T00:00:00Z"), 0),
        (faults.edit_actions(expires_in="soon", expires_at="later"), 0),
        (faults.on_batch_urls(faults.cdn_refusal(403)), COUNT),
        (faults.on_batch_urls(faults.status(503)), COUNT),
        (faults.on_batch_urls(faults.hang_up()), COUNT),
        (faults.on_batch_urls(faults.login_page()), COUNT),
    ],
)
def test_what_a_batch_gets_wrong_is_resolved_without_a_word(many, fault, fallbacks):
    many.hub.inject(fault)
    many.succeeds()
    assert (calls(many), resolved(many), many.notices) == (COUNT // BATCH, fallbacks, [])


@pytest.mark.parametrize(
    "fault", [faults.swap_urls(), faults.on_batch_urls(faults.garble()), faults.on_batch_urls(faults.cut(3))]
)
def test_after_wrong_bytes_from_a_link_the_file_is_resolved(many, fault):
    many.hub.inject(fault)
    assert many.succeeds().findings == []
    assert (resolved(many), len(many.hub.log.requests("content"))) == (COUNT, 2 * COUNT)


@pytest.mark.parametrize("short_way_from", [1, 1000])
def test_wrong_bytes_from_a_link_cause_no_notice_and_no_blame(many, make_hub, short_way_from):
    many.tune(many_small_files=short_way_from)
    swapped = many.hub.inject(faults.swap_urls())
    assert many.succeeds(mirrors=[make_hub(mirror_of=many.hub).url]).findings == []
    assert swapped.hits and resolved(many) and many.notices == []


def test_an_endpoint_whose_resolve_is_wrong_too_is_blamed(many, make_hub):
    many.hub.inject(faults.garble())
    many.succeeds(mirrors=[make_hub(mirror_of=many.hub).url])
    assert f"{many.hub.url} sent wrong bytes" in many.said("warning")


def test_a_route_whose_links_mostly_fail_is_dropped(many):
    many.publish(small_files(100), lfs=["*.dat"])
    refused = many.hub.inject(faults.on_batch_urls(faults.cdn_refusal(403)))
    many.succeeds(connections=1)
    assert refused.hits == 50


@pytest.mark.parametrize("fault", [faults.status(502), faults.hang_up(), faults.silence(), faults.cut()])
def test_a_passing_failure_does_not_end_the_batches(many, fault):
    many.tune(api_silence=0.3)
    many.hub.inject(faults.latency(0.01), route="resolve")
    failed = many.hub.inject(fault, route="batch", times=1)
    many.succeeds(connections=1)
    assert (failed.hits, many.notices) == (1, []) and resolved(many) < BATCH


@pytest.mark.parametrize("fault", [faults.rate_limit(1, 100), faults.status(429, retry_after=100)])
def test_no_call_is_made_while_the_routes_allowance_is_spent(many, fault):
    many.hub.inject(fault, route="batch")
    many.succeeds()
    assert calls(many) == 1


@pytest.mark.slow
def test_batches_go_on_in_the_next_window(many):
    many.hub.inject(faults.allowances(speed=300, batch_counts_as="resolvers", spent={"resolvers": 2998}))
    many.succeeds(connections=1)
    assert [request.status for request in many.hub.log.requests("batch")] == [200] * (COUNT // BATCH)


@pytest.mark.parametrize(
    "expiry", [{"expires_in": 100}, {"expires_in": None, "expires_at": "2001-01-01T00:01:40Z"}, {"expires_in": None}]
)
def test_links_that_expire_are_renewed_by_the_batch(many, monkeypatch, expiry):
    """The machine sleeps for an hour after the second file, and the server's clock is years behind."""
    clock = SimpleNamespace(monotonic=time.monotonic)
    clock.time = lambda: time.time() + 3600 * (len(many.hub.log.files_served()) >= 2)
    monkeypatch.setattr(lfs_batch, "time", clock)
    many.hub.inject(faults.edit_actions(**expiry))
    many.hub.inject(faults.set_headers({"Date": "Mon, 01 Jan 2001 00:00:00 GMT"}), route="batch")
    many.succeeds(connections=1)
    assert (calls(many), resolved(many)) == (COUNT // BATCH + 3, 0)


def test_the_token_goes_to_the_endpoint_alone(many):
    many.repo.private = True
    many.succeeds(token=TOKEN)
    assert (resolved(many), many.hub.log.authorized("cdn")) == (0, [])


@pytest.mark.parametrize("secret", ["token", "password"])
def test_a_link_that_would_take_our_credentials_elsewhere_is_not_followed(many, secret):
    basic = "Basic " + base64.b64encode(b"me:open-sesame").decode()
    many.hub.inject(faults.edit_actions(header={"authorization": f"Bearer {TOKEN}" if secret == "token" else basic}))

    def accept_the_password(request, response):
        request.headers["Authorization"] = f"Bearer {TOKEN}"
        return many.hub._routes.answer(request)

    if secret == "password":
        gateway = Fault("gateway", Stage.DELAY, accept_the_password, ("revision", "tree", "batch", "resolve"))
        many.hub.inject(gateway)
    many.succeeds(
        **{"token": TOKEN} if secret == "token" else {"endpoint": many.hub.url.replace("//", "//me:open-sesame@")}
    )
    assert (calls(many), resolved(many), many.hub.log.authorized("cdn")) == (COUNT // BATCH, COUNT, [])


def test_a_links_headers_go_to_its_host_and_no_further(many, make_hub):
    other = make_hub(mirror_of=many.hub, direct=True)
    many.hub.inject(faults.edit_actions(header={"Authorization": "Basic theirs"}))
    onward = faults.call(lambda request, response: redirect(302, other.file_url(many.repo, request.file)))
    many.hub.inject(faults.on_batch_urls(onward))
    many.succeeds(token=TOKEN)
    assert [request.headers["Authorization"] for request in many.hub.log.requests(origin="cdn")] == [
        "Basic theirs"
    ] * COUNT
    assert (len(other.log.files_served()), other.log.authorized()) == (COUNT, [])


@pytest.mark.parametrize("is_private", [False, True])
def test_a_mirror_is_asked_for_no_batch(many, make_hub, is_private):
    many.repo.private, mirror = is_private, make_hub(mirror_of=many.hub)
    many.succeeds(token=TOKEN, mirrors=[mirror.url])
    assert (mirror.log.requests("batch"), mirror.log.authorized()) == ([], [])
    assert calls(many) and bool(mirror.log.requests()) != is_private


class Told(Exception):
    pass


@pytest.mark.parametrize(
    ("lfs", "has_route", "token", "advice"),
    [
        ([], True, None, "a free account's token would spare the wait: hf auth login"),
        (["*.dat"], False, TOKEN, "a paid plan has a higher limit"),
    ],
)
def test_an_allowance_that_will_be_the_bound_is_announced_at_the_start(many, lfs, has_route, token, advice):
    many.publish(many.files, lfs=lfs)
    if not has_route:
        many.hub.inject(faults.status(404), route="batch")
    many.hub.inject(faults.allowances(spent={"resolvers": 4995 if token else 2995}))

    def stop_at_the_notice(event):
        if getattr(event, "kind", None) == "info":
            raise Told

    with pytest.raises(Told):
        many.run(stop_at_the_notice, token=token)
    expected = "requests in 5 min 00 s and has 4 left; these files need 20, so expect at least 5 min 00 s from there"
    assert many.said("info").endswith(f"{expected}; {advice}")
    assert many.hub.log.requests("resolve")[0].method == "HEAD"


def test_a_dry_run_announces_the_wait_too(many):
    many.publish(many.files, lfs=[])
    many.hub.inject(faults.allowances(spent={"resolvers": 2995}))
    many.run(dry_run=True)
    assert "these files need 20, so expect at least 5 min" in many.said("info")
    assert many.hub.log.bytes_served() == 0


def test_nothing_is_announced_where_batches_avoid_the_wait(many):
    many.hub.inject(faults.allowances(spent={"resolvers": 2995}))
    many.succeeds()
    assert many.notices == []


def test_the_time_is_that_of_the_tightest_allowance():
    resolvers, api = Allowance("resolvers", 3000, 300, 3000, 300), Allowance("api", 400, 100, 500, 300)

    def notice(*demands):
        return wait_notice("hub", list(demands), has_token=False)

    assert notice((resolvers, 3000), (api, 400), (None, 10**6)) is None
    assert "2 h 45 min from there; a free account's token would make that 1 h 35 min" in notice((resolvers, 100_000))
    assert "need 1,000, so expect at least 6 min 40 s" in notice((resolvers, 3001), (api, 1000))
    assert "need 3,001" in notice((resolvers, 3000), (resolvers, 1))
