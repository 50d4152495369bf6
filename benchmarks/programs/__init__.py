"""Standalone scripts that are run by path and import only the standard library and h11, to stay small."""
