"""Standalone scripts that are run by path and import only the standard library, to stay small."""
