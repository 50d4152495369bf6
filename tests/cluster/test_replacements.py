"""What a fleet says of the old files on a node. These tests need Ray's package, and no cluster."""

import pytest

import fetchsafe
from mock_hub import faults
from tests.support.builders import MIB, random_bytes
from tests.support.folders import write_files

pytestmark = pytest.mark.slow
DATA = random_bytes(3 * MIB)


@pytest.fixture
def lines_for(hub, folder):
    pytest.importorskip("ray")
    from fetchsafe.cluster.command import _replacements

    hub.add_repo("org/model", {"data.bin": DATA})
    write_files(folder, {"data.bin": DATA[:-4] + b"edit"})
    return lambda download: list(_replacements(download))


def test_a_differing_file_is_said_to_be_replaced(folder, lines_for):
    (line,) = lines_for(fetchsafe.get("org/model", local_dir=folder))
    assert line.startswith("data.bin differed, and was replaced")


def test_a_differing_file_is_not_said_to_be_replaced_if_its_bytes_never_came(hub, folder, lines_for):
    hub.inject(faults.status(404), route="resolve")
    with pytest.raises(fetchsafe.FetchsafeError) as failure:
        fetchsafe.get("org/model", local_dir=folder)
    assert "mismatch" in [finding.kind for finding in failure.value.report.findings]
    assert lines_for(failure.value.report) == []
