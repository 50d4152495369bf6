"""What travels, and from whom. These tests need no Ray."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.cluster.parcels import Packer, Senders, Survey
from fetchsafe.core.model import Digest, Entry
from fetchsafe.core.ranges import RangeSet
from tests.support.builders import MIB

ONE, TWO = (Entry(name, 20 * MIB, Digest("sha256", name * 64)) for name in "12")
spans = st.lists(st.tuples(st.integers(0, 20 * MIB), st.integers(0, 20 * MIB)), max_size=4).map(RangeSet)


@given(st.lists(st.tuples(spans, spans), min_size=1, max_size=5))
def test_each_lacking_byte_travels_once_to_all_who_lack_it(nodes):
    surveys = {str(number): Survey(gaps={ONE.digest: a, TWO.digest: b}) for number, (a, b) in enumerate(nodes)}
    parcels = Packer([ONE, TWO, ONE._replace(path="copy")], MIB // 2).pack(surveys)
    assert all(0 < parcel.size <= MIB // 2 for parcel in parcels)
    for entry in (ONE, TWO):
        sent = [(part[1:], parcel) for parcel in parcels for part in parcel.parts if part.entry.digest == entry.digest]
        lacking = RangeSet(span for survey in surveys.values() for span in survey.gaps[entry.digest])
        assert sum(end - start for (start, end), _ in sent) == lacking.total
        for node, survey in surveys.items():
            assert not survey.gaps[entry.digest].without(span for span, parcel in sent if node in parcel.receivers)


def test_senders_of_wrong_bytes_are_left_out_one_by_one():
    packer, digest = Packer([ONE], MIB), ONE.digest

    def senders(**mismatch):
        holders = {name: Survey(held={digest: "path"}) for name in "ab"}
        receiver = Survey(gaps={digest: RangeSet([(0, ONE.size)])}, **mismatch)
        [only] = {parcel.senders for parcel in packer.pack(holders | {"c": receiver})}
        return only

    assert senders() == Senders(("a", "b"), from_disk=True)
    assert senders(wrong={digest}, sent_wrong={digest}) == Senders(("a",), from_disk=True)
    assert senders(wrong={digest}) == Senders(("a",), from_disk=True)
    assert senders(wrong={digest}, sent_wrong={digest}) == Senders(("b",), from_disk=True)
    assert senders(wrong={digest}, sent_wrong={digest}) == Senders(("c",), from_disk=False)


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("fleet", "org/model", "--ray-address", "auto")
    assert result.code == 2 and "in your clone" in result.stderr and '".[ray]"' in result.stderr
