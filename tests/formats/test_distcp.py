import pytest

from tests.formats.specimens import SOUND, damage, look

ITEM = SOUND["pytorch_model.bin"]


def test_several_zips_are_sound_only_in_a_distributed_checkpoint():
    found = look("__0_0.distcp", ITEM * 3, deep=True)
    assert (found.format, found.problems) == ("torch-distcp", [])
    assert damage("model.pt", ITEM * 3) == ["surplus"]


def test_a_cut_inside_any_item_is_found():
    data = ITEM * 2
    sizes = set(range(4, len(data))) - {len(ITEM)}
    assert {size for size in sizes if damage("__0_0.distcp", data[:size]) != ["truncated"]} == set()


def test_a_hole_in_an_earlier_item_is_found():
    assert damage("__0_0.distcp", ITEM + bytes(len(ITEM)) + ITEM) == ["zeroed"]
    assert damage("__0_0.distcp", ITEM + bytes(40) + ITEM[40:] + ITEM) == ["zeroed"]


@pytest.mark.filterwarnings("ignore")
def test_what_torch_writes_is_sound_and_a_flipped_bit_is_not(tmp_path):
    torch = pytest.importorskip("torch")
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    state = {"a": torch.full((30_000,), 1.5), "b": torch.ones(3, 4, dtype=torch.bfloat16), "step": 7, "name": "run"}
    checkpoint.save(state, checkpoint_id=tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert {name: look(name, data, deep=True).problems for name, data in files.items()} == {
        ".metadata": [],
        "__0_0.distcp": [],
    }
    data = bytearray(files["__0_0.distcp"])
    data[len(data) // 2] ^= 1
    assert damage("__0_0.distcp", bytes(data), deep=True) == ["bad-checksum"]
