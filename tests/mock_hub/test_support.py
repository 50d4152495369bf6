"""The fixtures and helpers that the other tests rely on."""

import json
import os
from pathlib import Path

import httpx
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load

from tests.support.builders import INDEX, sharded_model
from tests.support.folders import assert_holds, snapshot_folder, write_files


def test_without_a_hub_the_endpoint_is_dead(dead_endpoint):
    assert os.environ["HF_ENDPOINT"] == dead_endpoint
    with pytest.raises(httpx.ConnectError):
        httpx.get(dead_endpoint)


def test_the_official_library_in_this_process_uses_the_hub_and_the_isolated_cache(hub, cache):
    repo = hub.add_repo("org/model", {"a.txt": b"a"})
    assert Path(snapshot_download("org/model")) == snapshot_folder(cache, repo)


def test_the_sharded_model_loads_and_agrees_with_its_index():
    files = sharded_model()
    index = json.loads(files[INDEX])
    shards = {name: load(data) for name, data in files.items() if name.endswith(".safetensors")}

    assert index["weight_map"] == {tensor: name for name, shard in shards.items() for tensor in shard}
    assert index["metadata"]["total_size"] == sum(array.nbytes for shard in shards.values() for array in shard.values())
    assert sharded_model() == files != sharded_model(seed=1)


@pytest.mark.parametrize(
    ("expected", "complaint"),
    [
        ({}, "not expected"),
        ({"a": b"xy", "b": b""}, "b: missing"),
        ({"a": b"xz"}, "at byte 1"),
        ({"a": b"x"}, "2 bytes"),
    ],
)
def test_assert_holds_names_the_difference(tmp_path, expected, complaint):
    write_files(tmp_path, {"a": b"xy", ".fetchsafe/record": b"ours"})
    assert_holds(tmp_path, {"a": b"xy"})
    with pytest.raises(AssertionError, match=complaint):
        assert_holds(tmp_path, expected)


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("kind", ["http_proxy", "socks_proxy"])
def test_proxies_carry_a_download(request, monkeypatch, make_hub, kind, tls):
    if kind == "socks_proxy":
        pytest.importorskip("socksio")
    proxy = request.getfixturevalue(kind)
    hub = make_hub(tls=tls)
    repo = hub.add_repo("org/model", {"a.bin": b"weights"})
    for name, value in (proxy.env | hub.env).items():
        monkeypatch.setenv(name, value)

    assert httpx.get(hub.file_url(repo, "a.bin"), follow_redirects=True).content == b"weights"
    assert proxy.carried(hub.url)
    assert proxy.carried(hub.cdn_url)


def test_opting_in_to_the_real_hub_beats_the_mock_and_keeps_the_isolation(real_hub, hub, cache):
    assert os.environ["HF_ENDPOINT"] == "https://huggingface.co"
    assert os.environ["HF_HUB_CACHE"] == str(cache)
