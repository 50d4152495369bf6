"""Reads the storages that a PyTorch pickle names, by following its opcodes. Nothing is imported, built or called.

Only what a persistent id is made of has a value here: short strings, integers, class names, and tuples and lists of
those. Everything else is None on the stack.
"""

from typing import NamedTuple

from fetchsafe.core.units import KIB
from fetchsafe.formats.problems import Stop, malformed, too_large
from fetchsafe.formats.reading import CHUNK_SIZE, Cursor

MAX_OPCODES = 2_000_000
MAX_TEXT = 256

_STORAGE_WIDTHS = {
    f"{name}Storage": width
    for width, names in {
        1: "Byte Char Bool QInt8 QUInt8 Untyped",
        2: "Half BFloat16 Short",
        4: "Float Int QInt32",
        8: "Double Long ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for name in names.split()
}

# Opcode: the width of its argument, or of its argument's length.
_GETS = {ord("h"): 1, ord("j"): 4}
_PUTS = {ord("q"): 1, ord("r"): 4}
_INTEGERS = {ord("K"): 1, ord("M"): 2, ord("J"): 4}
_LONGS = {0x8A: 1, 0x8B: 4}
_TEXTS = {ord("X"): 4, 0x8C: 1, 0x8D: 8, ord("U"): 1, ord("T"): 4}
_BLOBS = {ord("B"): 4, ord("C"): 1, 0x8E: 8, 0x96: 8}
_SHORT_TUPLES = {0x85: 1, 0x86: 2, 0x87: 3}
# Opcode: the bytes of its argument, the values that it pops, and whether it pushes one.
_OPAQUE = (
    dict.fromkeys(b"N)}\x88\x89\x8f\x97", (0, 0, True))
    | dict.fromkeys(b"R\x81", (0, 2, True))
    | {ord("G"): (8, 0, True), ord("b"): (0, 1, False), ord("s"): (0, 2, False), 0x92: (0, 3, True)}
    | {0x80: (1, 0, False), 0x95: (8, 0, False), 0x98: (0, 0, False)}
    | {0x82: (1, 0, True), 0x83: (2, 0, True), 0x84: (4, 0, True)}
)
# Opcodes that pop back to the mark: whether they push a value.
_OPAQUE_TO_MARK = dict.fromkeys(b"do\x91", True) | dict.fromkeys(b"u1\x90", False)
_MARK, _STOP, _TUPLE, _BINPERSID, _EMPTY_LIST, _LIST, _APPEND, _APPENDS, _POP, _DUP = b"(.tQ]lae02"
_GLOBAL, _INST, _GET, _PUT, _INT, _LONG, _STRING, _UNICODE, _FLOAT, _PERSID = b"cigpILSVFP"
_STACK_GLOBAL, _MEMOIZE = 0x93, 0x94


class Storage(NamedTuple):
    class_name: str
    elements: int

    @property
    def size(self) -> int | None:
        width = _STORAGE_WIDTHS.get(self.class_name)
        return None if width is None else width * self.elements


class Pickle(NamedTuple):
    value: object
    storages: dict[str, Storage]


def walk(cursor: Cursor) -> Pickle:
    """Follows one pickle, and leaves the cursor after its STOP."""
    machine = _Machine(cursor)
    try:
        return Pickle(machine.run(), machine.storages)
    except (IndexError, ValueError):
        raise Stop(malformed(f"{cursor.part} is not a valid pickle")) from None


def _flat(items: list[object]) -> tuple[object, ...]:
    return tuple(item if isinstance(item, (str, int)) else None for item in items)


class _Machine:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.stack: list[object] = []
        self.marks: list[int] = []
        self.memo: dict[int, object] = {}
        self.memoized = 0
        self.storages: dict[str, Storage] = {}

    def run(self) -> object:
        """The opcodes that fill a checkpoint are handled here, and the rest in `step`."""
        cursor, stack = self.cursor, self.stack
        for _ in range(MAX_OPCODES):
            opcode = cursor.byte()
            if opcode in _PUTS:
                self.put(self.number(_PUTS[opcode]))
            elif opcode in _INTEGERS:
                stack.append(self.number(_INTEGERS[opcode]))
            elif opcode in _GETS:
                stack.append(self.memo.get(self.number(_GETS[opcode])))
            elif opcode in _OPAQUE:
                argument, pops, pushes = _OPAQUE[opcode]
                if argument:
                    cursor.skip(argument)
                if pops:
                    self.pop(pops)
                if pushes:
                    stack.append(None)
            elif opcode == _MARK:
                self.marks.append(len(stack))
            elif opcode in _TEXTS:
                stack.append(self.text(self.number(_TEXTS[opcode])))
            elif opcode == _TUPLE:
                items = self.pop_to_mark()
                stack.append(_flat(items[:5]) if items[:1] == ["storage"] else None)
            elif opcode in _SHORT_TUPLES:
                self.pop(_SHORT_TUPLES[opcode])
                stack.append(None)
            elif opcode == _BINPERSID:
                self.record(stack.pop())
                stack.append(None)
            elif opcode == _STOP:
                return stack.pop()
            else:
                self.step(opcode)
        raise Stop(too_large(f"a pickle of over {MAX_OPCODES:,} opcodes"))

    def step(self, opcode: int) -> None:
        cursor, stack = self.cursor, self.stack
        if opcode == _MEMOIZE:
            self.put(self.memoized)
        elif opcode in _OPAQUE_TO_MARK:
            self.pop_to_mark()
            stack += [None] * _OPAQUE_TO_MARK[opcode]
        elif opcode in (_EMPTY_LIST, _LIST):
            items = self.pop_to_mark() if opcode == _LIST else []
            stack.append([item for item in items if isinstance(item, str)])
        elif opcode in (_APPEND, _APPENDS):
            items = self.pop(1) if opcode == _APPEND else self.pop_to_mark()
            if isinstance(stack[-1], list):
                stack[-1] += (item for item in items if isinstance(item, str))
        elif opcode in _LONGS:
            length = self.number(_LONGS[opcode])
            stack.append(self.number(min(length, 16)))
            cursor.skip(max(0, length - 16))
        elif opcode in _BLOBS:
            cursor.skip(self.number(_BLOBS[opcode]))
            stack.append(None)
        elif opcode == _STACK_GLOBAL:
            stack.append(self.pop(2)[1])
        elif opcode == _DUP:
            stack.append(stack[-1])
        elif opcode == _POP:
            (self.marks if self.marks[-1:] == [len(stack)] else stack).pop()
        else:
            self.step_with_line(opcode)

    def step_with_line(self, opcode: int) -> None:
        stack = self.stack
        if opcode in (_GLOBAL, _INST):
            _module, name = self.line(), self.line()
            if opcode == _INST:
                self.pop_to_mark()
            stack.append(name)
        elif opcode == _GET:
            stack.append(self.memo.get(int(self.line())))
        elif opcode == _PUT:
            self.put(int(self.line()))
        elif opcode in (_INT, _LONG):
            stack.append(int(self.line().removesuffix("L")))
        elif opcode in (_STRING, _UNICODE, _FLOAT, _PERSID):
            stack.append(self.line().strip("'"))
        elif opcode == 0:
            raise Stop(self.cursor.subject.unreadable(self.cursor.position - 1, self.cursor.part))
        else:
            raise ValueError("unknown opcode")

    def number(self, width: int) -> int:
        return self.cursor.byte() if width == 1 else int.from_bytes(self.cursor.take(width), "little")

    def text(self, length: int) -> str | None:
        if length <= MAX_TEXT:
            return self.cursor.take(length).decode(errors="replace")
        self.cursor.skip(length)
        return None

    def line(self) -> str:
        buffer, start = self.cursor.window(KIB)
        text = buffer[start : start + MAX_TEXT].partition(b"\n")[0]
        while (end := buffer.find(b"\n", start)) < 0:
            self.cursor.skip(max(1, len(buffer) - start))
            buffer, start = self.cursor.window(CHUNK_SIZE)
        self.cursor.skip(end + 1 - start)
        return text.decode(errors="replace")

    def put(self, index: int) -> None:
        self.memoized += 1
        if self.stack[-1] is not None:
            self.memo[index] = self.stack[-1]
        else:
            self.memo.pop(index, None)

    def pop(self, count: int) -> list[object]:
        start = len(self.stack) - count
        if start < 0 or count < 0:
            raise IndexError("the stack is too short")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def pop_to_mark(self) -> list[object]:
        return self.pop(len(self.stack) - self.marks.pop())

    def record(self, persistent_id: object) -> None:
        match persistent_id:
            case ("storage", str(class_name), str(key), _, int(elements)):
                self.storages.setdefault(key, Storage(class_name, elements))
