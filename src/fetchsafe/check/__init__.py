"""Checking, in three steps: scan, identify, compare. It writes nothing."""
