"""Keeps the CPU's SHA instructions from stringzilla, in any Python that has this folder on its PYTHONPATH."""

try:
    import stringzilla
except ImportError:
    pass
else:
    # Its kernels for SHA instructions are named for the first CPU that had them.
    stringzilla.reset_capabilities([name for name in stringzilla.__capabilities__ if name != "goldmont"])
