import pytest

pytest.register_assert_rewrite("tests.download.rig")

from tests.download.rig import rig  # noqa: E402, F401
