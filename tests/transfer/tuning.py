"""Shrinks fetchsafe's time constants, so that a test of half a minute's patience takes a moment."""

import importlib
import sys

SHORT_PAUSES = {"TICK": 0.02, "_FIRST_PAUSE": 0.004, "_LONGEST_PAUSE": 0.03, "_ASK_AGAIN_AFTER": 0.02}

_MODULES = ("fetchsafe.api", "fetchsafe.sources.hub", "fetchsafe.transfer.engine")


def tune(set_attribute, constants):
    """A bare name is set in every module that has it, and `module.NAME` in that module alone."""
    for name in _MODULES:
        importlib.import_module(name)
    for place, value in constants.items():
        suffix, _, name = place.rpartition(".")
        ours = [module for key, module in sys.modules.items() if key.startswith("fetchsafe.") and key.endswith(suffix)]
        holders = [module for module in ours if name in vars(module)]
        assert holders, f"fetchsafe has no constant {place}"
        for module in holders:
            set_attribute(module, name, value)
