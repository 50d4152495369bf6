from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.core.ranges import RangeSet

offsets = st.integers(0, 40)
spans = st.tuples(offsets, offsets)


def members(ranges):
    return {offset for start, end in ranges for offset in range(start, end)}


@given(st.lists(st.tuples(st.booleans(), spans)))
def test_a_range_set_behaves_as_a_set_of_offsets_in_the_fewest_spans(steps):
    ranges, model = RangeSet(), set()
    for adding, span in steps:
        (ranges.add if adding else ranges.remove)(*span)
        (model.update if adding else model.difference_update)(range(*span))
        assert (members(ranges), ranges.total, bool(ranges)) == (model, len(model), bool(model))
        edges = [edge for span in ranges for edge in span]
        assert edges == sorted(set(edges))
        assert ranges.front() == min(set(range(42)) - model)


@given(st.lists(spans), st.lists(spans), spans, offsets)
def test_derived_sets_leave_the_original_alone(mine, theirs, window, size):
    ranges = RangeSet(mine)
    assert members(ranges.without(theirs)) == members(mine) - members(theirs)
    assert members(ranges.gaps(size)) == set(range(size)) - members(mine)
    assert members(ranges.within(*window)) == members(mine) & members([window])
    assert all(start < end for start, end in ranges.within(*window))
    assert ranges == RangeSet(reversed(mine))
