"""Marks for the tests that need what Windows, or Wine, does not have."""

import os
import sys

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and "WINEPREFIX" in os.environ

needs_symlinks = pytest.mark.skipif(WINDOWS, reason="needs symlinks")


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def not_under_wine(reason):
    return pytest.mark.skipif(WINE, reason=reason)
