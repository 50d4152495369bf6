"""Helpers for the tests. The fixtures that use them are in tests/conftest.py."""
