"""Reading a few short stretches of a file from a source, with no retries."""

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB, MIB
from fetchsafe.sources.protocols import FileHandle, Silences

_MOST_SKIPPED = 4 * MIB
_SLOWEST = KIB
"""Bytes a second. A source that drips is never silent, and would hold a sample for as long as it likes."""


async def read_samples(handle: FileHandle, spans: list[Span], silence: float) -> list[bytes]:
    """Raises Fault. The first goes ahead of the others, so that all share one resolved URL."""
    samples = {spans[0]: await _read(handle, spans[0], silence)}
    faults: list[Fault] = []

    async def read(span: Span) -> None:
        try:
            samples[span] = await _read(handle, span, silence)
        except Fault as fault:
            faults.append(fault)

    async with anyio.create_task_group() as group:
        for span in spans[1:]:
            group.start_soon(read, span)
    if faults:
        raise faults[0]
    return [samples[span] for span in spans]


async def _read(handle: FileHandle, span: Span, silence: float) -> bytes:
    reply = await handle.open(span, Silences(silence, silence))
    try:
        if not 0 <= span[0] - reply.start <= _MOST_SKIPPED:
            raise Fault("bad-range", "the source cannot send parts of a file")
        body, filled = memoryview(bytearray(span[1] - reply.start)), 0
        overdue = anyio.current_time() + silence
        while filled < len(body):
            if anyio.current_time() > overdue + filled / _SLOWEST:
                raise Fault("stalled", "the source sends too slowly")
            if not (count := await reply.body.read_into(body[filled:])):
                raise Fault("cut", "the body ended early")
            filled += count
        return bytes(body[span[0] - reply.start :])
    finally:
        reply.body.close()
