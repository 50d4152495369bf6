"""Checks PyTorch's format before 1.6: five pickles, then each storage behind its element count."""

from fetchsafe.core.units import counted
from fetchsafe.formats import pickles
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.problems import Stop, malformed, oddity, short_of, shown, surplus
from fetchsafe.formats.reading import Cursor, FileBytes

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

_COUNT_WIDTH = 8


def check(file: FileBytes, found: Inspection) -> None:
    cursor = Cursor(file, "the checkpoint's pickle")
    if pickles.walk(cursor).value != MAGIC_NUMBER:
        found.format = None
        return
    _protocol, _system, checkpoint, keys = (pickles.walk(cursor) for _ in range(4))
    if not isinstance(keys.value, list):
        raise Stop(malformed("the list of storages is missing"))
    if unlisted := checkpoint.storages.keys() - set(keys.value):
        raise Stop(malformed(f"storage {shown(min(unlisted))} is missing"))
    end, lost = cursor.position, 0
    for key in keys.value:
        storage = checkpoint.storages.get(key)
        if storage is None or storage.size is None:
            raise Stop(oddity(f"storage {shown(key)} is of an unknown class, so sizes are not checked"))
        count = file.read(end, _COUNT_WIDTH)
        if len(count) == _COUNT_WIDTH and int.from_bytes(count, "little") != storage.elements:
            raise Stop(file.unreadable(end, f"the length of storage {shown(key)}"))
        end += _COUNT_WIDTH + storage.size
        lost += end > file.size
    if lost:
        raise Stop(short_of(file.size, end, f"cuts {counted(lost, 'storage')}"))
    if file.size > end:
        found.problems.append(surplus(file.size, end, damage=False))
