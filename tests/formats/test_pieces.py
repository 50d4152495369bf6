import itertools
import string

import pytest

from fetchsafe.names.shards import pieces_of_split_files
from tests.formats.specimens import PAGE, POINTER, SOUND, look

LETTERS = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]
DIGITS = [f"{number:02}" for number in range(100)]


def damaged(files):
    pieces = pieces_of_split_files({name: len(data) for name, data in files.items()})
    found = {name: look(name, data, deep=True, is_piece=name in pieces) for name, data in files.items()}
    return {name: kinds for name, each in found.items() if (kinds := [p.kind for p in each.problems if p.damage])}


def split(data, prefix, counters, count):
    step = len(data) // count + 2
    return {f"{prefix}{counters[at // step]}": data[at : at + step] for at in range(0, len(data), step)}


@pytest.mark.parametrize("count", [2, 3, 30])
@pytest.mark.parametrize(
    ("specimen", "prefix", "counters"),
    [
        ("shard.tar.gz", "data.tar.gz", LETTERS),
        ("shard.tar.gz", "data.tar.gz.part_a", LETTERS),
        ("shard.tar.gz", "data_part_", DIGITS),
        ("shard.tar.gz", "x", LETTERS),
        ("arrays.npz", "data.zip", DIGITS),
        ("arrays.npz", "data.zip.0", DIGITS[1:]),
        ("arrays.npz", "data.zip.part", range(1, 99)),
        ("model.gguf", "big.gguf-split-", LETTERS),
    ],
)
def test_a_split_file_with_all_its_pieces_is_sound(specimen, prefix, counters, count):
    files = split(SOUND[specimen], prefix, counters, count)
    assert pieces_of_split_files({"README.md": 5} | {name: len(data) for name, data in files.items()}) == files.keys()
    assert damaged(files) == {}


def test_a_first_piece_without_the_next_is_a_cut_file():
    files = split(SOUND["arrays.npz"], "data.zip.", LETTERS, 3)
    del files["data.zip.ab"]
    assert damaged(files) == {"data.zip.aa": ["truncated"]}


def test_a_piece_can_still_be_a_stand_in():
    assert [p.kind for p in look("data.zip00", POINTER, is_piece=True).problems] == ["lfs-pointer"]
    for data, kind in ((PAGE, "web-page"), (b"", "empty")):
        assert [p.kind for p in look("data.zip00", data, is_piece=True).problems] == [kind]


@pytest.mark.parametrize("pattern", ["shard_{}", "rank{}.pt", "data.0{}.zip", "m-0000{}-of-00003.bin"])
@pytest.mark.parametrize("cut", range(3))
def test_a_cut_among_numbered_whole_files_is_found(pattern, cut):
    files = {pattern.format(number): SOUND["arrays.npz"] for number in range(3)}
    files[pattern.format(cut)] = SOUND["arrays.npz"][:100]
    assert damaged(files) == {pattern.format(cut): ["truncated"]}


def test_numbered_pages_and_empty_markers_are_left_alone():
    assert damaged({"index.html.1": PAGE, "index.html.2": PAGE, "done_0": b"", "done_1": b""}) == {}
