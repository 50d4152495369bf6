import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.core import blocks
from fetchsafe.core.blocks import BLOCK, block_sum, differing_sectors, matching_blocks, rewritten_bytes, zero_runs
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


def rewritten(old):
    return sum(rewritten_bytes(old[start:end], SOLID[start:end]) for start, end in differing_sectors(old, SOLID))


@given(holes, st.integers(0, SIZE - 1))
def test_holes_do_not_count_as_rewritten_and_a_flipped_byte_does(spans, offset):
    copy = holed(spans)
    assert rewritten(copy) == 0
    if copy[offset]:
        assert rewritten(copy[:offset] + b"\xff" + copy[offset + 1 :]) == 1


def test_a_few_zeroed_bytes_count_as_rewritten():
    assert rewritten(holed([(100, 104)])) == 4


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, BLOCK), st.integers(0, 8))
def test_only_blocks_with_equal_sums_match(intact, tail, found_count):
    size = (len(intact) - 1) * BLOCK + tail
    recorded = b"".join(block_sum(b"%d" % index) for index in range(len(intact)))
    kept = list(enumerate(intact))[:found_count]
    found = b"".join(block_sum(b"%d" % index if same else b"rot") for index, same in kept)
    expected = RangeSet((index * BLOCK, min((index + 1) * BLOCK, size)) for index, same in kept if same)
    assert matching_blocks(recorded, found, size) == expected
