"""Reading from a source as the engine does."""

from fetchsafe.sources.protocols import Silences


async def read_span(handle, span):
    reply = await handle.open(span, Silences(60, 60))
    try:
        body, filled = memoryview(bytearray(span[1] - reply.start)), 0
        while filled < len(body):
            count = reply.body.take(body[filled:]) or await reply.body.read_into(body[filled:])
            assert count, "the body ended early"
            filled += count
        return bytes(body[span[0] - reply.start :])
    finally:
        reply.body.close()
