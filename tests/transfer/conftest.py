import pytest

pytest.register_assert_rewrite("tests.transfer.rig")

from tests.transfer.rig import rig  # noqa: E402, F401
