import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.core import blocks
from fetchsafe.core.blocks import BLOCK, block_sum, is_holed_copy, matching_blocks, zero_runs
from fetchsafe.core.ranges import RangeSet

SIZE = 20_000
SOLID = bytes(range(1, 251)) * (SIZE // 250)
holes = st.lists(st.tuples(st.integers(0, SIZE - 512), st.integers(512, 5000)), max_size=4).map(
    lambda found: RangeSet((start, min(start + length, SIZE)) for start, length in found)
)


def holed(spans):
    data = bytearray(SOLID)
    for start, end in spans:
        data[start:end] = bytes(end - start)
    return bytes(data)


def runs_in(data, spans=((0, SIZE),)):
    return zero_runs(lambda offset, length: data[offset : offset + length], spans)


@given(holes)
def test_holes_are_found_exactly_wherever_reads_divide_them(spans):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK", 2048)
        patch.setattr(blocks, "_GAP_WORTH_KEEPING", 1)
        assert runs_in(holed(spans)) == spans


def test_near_holes_are_joined_short_runs_are_data_and_only_the_given_spans_are_read():
    data = holed([(100, 400), (1000, 2000), (3000, 4000), (10_000, 12_000)])
    assert list(runs_in(data, [(0, 5000), (11_000, SIZE)])) == [(1000, 4000), (11_000, 12_000)]


@given(holes, st.integers(0, SIZE - 1))
def test_a_holed_copy_is_told_from_an_edit(spans, offset):
    copy = holed(spans)
    assert is_holed_copy(copy, SOLID)
    assert not is_holed_copy(copy[:offset] + b"\xff" + copy[offset + 1 :], SOLID)


def test_a_few_zeroed_bytes_are_an_edit():
    assert not is_holed_copy(holed([(100, 104)]), SOLID)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, BLOCK), st.integers(0, 8))
def test_only_blocks_with_equal_sums_match(intact, tail, found_count):
    size = (len(intact) - 1) * BLOCK + tail
    recorded = b"".join(block_sum(b"%d" % index) for index in range(len(intact)))
    kept = list(enumerate(intact))[:found_count]
    found = b"".join(block_sum(b"%d" % index if same else b"rot") for index, same in kept)
    expected = RangeSet((index * BLOCK, min((index + 1) * BLOCK, size)) for index, same in kept if same)
    assert matching_blocks(recorded, found, size) == expected
