"""Telling a spoilt download from what may be someone's work."""

import os
from collections.abc import Callable

from fetchsafe.core.blocks import BLOCK, is_holed_copy
from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.standins import identify
from fetchsafe.names.roles import role_of
from fetchsafe.stores.disk import File
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX

_LARGEST_PAGE = MIB


def is_expendable(old: File, name: str, verified: File, check: Callable[[], None]) -> bool:
    """Whether `old` holds nothing but parts of the verified file, zeros, a pointer or an error page."""
    size = old.size()
    if _is_stand_in(old, name, verified):
        return True
    if size > verified.size():
        return False
    # A download that is still in pieces has holes anywhere.
    in_sectors = not os.path.lexists(old.path + ARIA2_SUFFIX)
    for offset in range(0, size, BLOCK):
        check()
        block = old.read_at(offset, BLOCK)
        if not is_holed_copy(block, verified.read_at(offset, len(block)), in_sectors=in_sectors):
            return False
    return True


def _is_stand_in(old: File, name: str, verified: File) -> bool:
    """A README, a template or a table of scraped pages may well begin like a page or an error."""
    stand_in = identify(old.read_at(0, 4 * KIB), old.size())
    if stand_in is None or stand_in.kind == "lfs-pointer":
        return stand_in is not None
    may_begin_so = role_of(name) == "other" or identify(verified.read_at(0, 4 * KIB), verified.size())
    return not may_begin_so and old.size() <= _LARGEST_PAGE
