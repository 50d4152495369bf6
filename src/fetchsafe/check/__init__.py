"""Checking: scan the disk, resolve what should be there, observe each file, and judge it. A check writes nothing."""
