from tests.download.rig import rig  # noqa: F401
