"""Reads the storages that a PyTorch pickle names, by following its opcodes. Nothing is imported, built or called.

Only what a persistent id is made of has a value here: short strings, integers, class names, and tuples and lists of
those. Everything else is None on the stack.
"""

import pickletools
from typing import NamedTuple

from fetchsafe.core.units import KIB
from fetchsafe.formats.reading import CHUNK_SIZE, Cursor, Stop, malformed, too_large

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

# pickletools describes the opcodes. Its reader is of no use here: it loads every argument whole, however large.
_OPCODES = {opcode.name: opcode for opcode in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def _widths(names: str) -> dict[int, int]:
    """For each named opcode, the width of its argument, or of its argument's length."""
    arguments = {ord(_OPCODES[name].code): _OPCODES[name].arg for name in names.split()}
    return {code: _LENGTH_WIDTHS.get(argument.n, argument.n) if argument else 0 for code, argument in arguments.items()}


def _effects(names: str) -> dict[int, tuple[int, int, bool]]:
    """For each named opcode, the bytes of its argument, the values that it pops, and whether it pushes one."""
    opcodes, widths = (_OPCODES[name] for name in names.split()), _widths(names)
    return {ord(op.code): (widths[ord(op.code)], len(op.stack_before), bool(op.stack_after)) for op in opcodes}


_GETS = _widths("BINGET LONG_BINGET")
_PUTS = _widths("BINPUT LONG_BINPUT")
_INTEGERS = _widths("BININT1 BININT2 BININT")
_LONGS = _widths("LONG1 LONG4")
_TEXTS = _widths("SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINSTRING BINSTRING")
_BLOBS = _widths("SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8")
_OPAQUE = _effects(
    "NONE NEWTRUE NEWFALSE BINFLOAT EMPTY_TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT EMPTY_SET SETITEM REDUCE BUILD NEWOBJ "
    "NEWOBJ_EX EXT1 EXT2 EXT4 NEXT_BUFFER READONLY_BUFFER PROTO FRAME"
)
# Opcodes that pop back to the mark: whether they push a value.
_OPAQUE_TO_MARK = dict.fromkeys(_widths("DICT OBJ FROZENSET"), True)
_OPAQUE_TO_MARK |= dict.fromkeys(_widths("SETITEMS POP_MARK ADDITEMS"), False)
_MARK, _STOP, _TUPLE, _BINPERSID, _POP, _DUP = _widths("MARK STOP TUPLE BINPERSID POP DUP")
_EMPTY_LIST, _LIST, _APPEND, _APPENDS = _widths("EMPTY_LIST LIST APPEND APPENDS")
_GLOBAL, _INST, _GET, _PUT, _STACK_GLOBAL, _MEMOIZE = _widths("GLOBAL INST GET PUT STACK_GLOBAL MEMOIZE")
_INT, _LONG, _STRING, _UNICODE, _FLOAT, _PERSID = _widths("INT LONG STRING UNICODE FLOAT PERSID")


class Storage(NamedTuple):
    """A block of tensor data that a pickle refers to."""

    class_name: str
    elements: int

    @property
    def size(self) -> int | None:
        width = _STORAGE_WIDTHS.get(self.class_name)
        return None if width is None else width * self.elements


class Pickle(NamedTuple):
    """A pickle's value, as far as it is followed, and its storages by key."""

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
    """Keeps the stack and the memo while a pickle's opcodes are followed."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.stack: list[object] = []
        self.marks: list[int] = []
        self.memo: dict[int, object] = {}
        self.memoized = 0
        self.storages: dict[str, Storage] = {}

    def run(self) -> object:
        """Follow the opcodes up to STOP. For speed, the commonest are handled here, and the rest in `step`."""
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
            elif opcode == _BINPERSID:
                self.record(stack.pop())
                stack.append(None)
            elif opcode == _STOP:
                return stack.pop()
            else:
                self.step(opcode)
        raise Stop(too_large(f"a pickle of over {MAX_OPCODES:,} opcodes"))

    def step(self, opcode: int) -> None:
        """Follow one of the rarer binary opcodes."""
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
        """Follow an opcode whose argument is a line of text."""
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
            raise Stop(self.cursor.file.unreadable(self.cursor.position - 1, self.cursor.part))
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
        """Note the storage that a persistent id names, if it names one."""
        match persistent_id:
            case ("storage", str(class_name), str(key), _, int(elements)):
                self.storages.setdefault(key, Storage(class_name, elements))
