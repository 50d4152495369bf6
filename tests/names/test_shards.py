import pytest

from fetchsafe.names.shards import parse_shard, series_of


@pytest.mark.parametrize(
    ("path", "number", "total", "unnumbered"),
    [
        ("unet/model-00002-of-00003.fp16.safetensors", 2, 3, "unet/model.fp16.safetensors"),
        ("model_00002_of_00003.safetensors", 2, 3, "model.safetensors"),
        ("model-00000-of-00002.safetensors", 0, 2, "model.safetensors"),
        ("m.gguf.part1of2", 1, 2, "m.gguf.part"),
        ("sparse-2-of-4-00001-of-00007.bin", 1, 7, "sparse-2-of-4.bin"),
    ],
)
def test_a_numbering_is_read_and_gives_the_name_back(path, number, total, unnumbered):
    shard = parse_shard(path)
    assert (shard.number, shard.total, shard.unnumbered) == (number, total, unnumbered)
    assert shard.series.member(shard.number, shard.width) == path


@pytest.mark.parametrize("path", ["model.bin", "sparse2of4.bin", "m-5-of-3.bin", "run-1-of-3/m.bin", "best-of-3.pt"])
def test_other_names_are_no_shards(path):
    assert parse_shard(path) is series_of(path) is None


def test_a_series_is_one_folder_one_name_and_one_total():
    assert series_of("a/m-1-of-3.bin") == series_of("a/m-3-of-3.bin")
    assert len(set(map(series_of, ["a/m-1-of-3.bin", "b/m-1-of-3.bin", "a/m-1-of-4.bin", "a/m-1-of-3.pt"]))) == 4
