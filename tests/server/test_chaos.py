"""A few runs of tests/chaos/serving.py."""

import pytest

from tests.chaos import serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(2))
def test_lies_kills_and_eviction_give_no_client_wrong_bytes(seed):
    counts = serving.run(seed, kills=2)
    assert [kind for kind in serving.MUST_BE_ZERO if counts[kind]] == [], counts
    assert counts["evictions"], counts
