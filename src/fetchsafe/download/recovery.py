"""After a digest mismatch: which bytes to fetch again, and from whom.

The cheap explanations come first: bytes that changed on disk, then holes. A file that was continued is then doubted in
two parts, the new and the old. Last, a source is blamed, by fetching the whole file from one source at a time.
"""

from collections.abc import Callable

from fetchsafe.core.blocks import zero_runs
from fetchsafe.core.errors import DiskError, IntegrityError
from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB
from fetchsafe.download.open_task import OpenTask
from fetchsafe.download.scheduling.leases import Standing
from fetchsafe.formats.standins import identify
from fetchsafe.stores.state.journal import spans_of
from fetchsafe.stores.state.partial import written_parts

TRIES = 3
_MOST_LOCAL_REMEDIES = 8
_DEAR = 4


def partly_wrong(file: OpenTask, trusted: dict[int, Standing], check: Callable[[], None]) -> RangeSet | None:
    """Bytes to fetch again before the whole file is doubted. `trusted` are the live sources not known to lie."""
    partial, pieces = file.partial, file.partial.journal.pieces
    if changed := partial.differing(pieces, check):
        if file.mismatches > _MOST_LOCAL_REMEDIES:
            detail = "the disk keeps returning other bytes than were written"
            raise Fault("disk", detail, hint="test the disk and the memory", error=DiskError)
        return spans_of(changed)

    def first_time(remedy: str) -> bool:
        is_new = remedy not in file.remedies_tried
        file.remedies_tried.add(remedy)
        return is_new

    def read_at(offset: int, length: int) -> bytes:
        check()
        return partial.file.read_at(offset, length)

    seeded = partial.journal.seeded()
    inherited = spans_of([piece for piece in pieces if piece.origin < 0])
    fetched = [piece for piece in pieces if piece.origin >= 0]
    if seeded and file.task.predecessor:
        return seeded  # samples prove nothing, so they are doubted before any source
    if seeded and first_time("holes") and (holes := zero_runs(read_at, seeded)):
        # The runs take in short stretches of data between them, which may be the user's work.
        return holes.without(written_parts(partial.file, holes, check)) if partial.journal.adoption else holes
    # Seeds are unproven, so they are doubted first unless that is dear. An earlier run's bytes are as good as new ones.
    new_bytes = spans_of(fetched).total
    if new_bytes * _DEAR <= inherited.total if seeded else new_bytes < inherited.total * _DEAR:
        best = min(trusted.values(), default=None)
        order = sorted(trusted, key=lambda index: all(piece.origin == index for piece in fetched))
        for source in (index for index in order if trusted[index] == best):
            if fetched and first_time(f"the new part, from source {source}"):
                dropped = [piece for piece in fetched if piece.origin != source] or fetched
                file.dropped += dropped
                file.only, file.fallbacks = source, order
                return spans_of(dropped)
    return seeded or inherited or None


def next_source(file: OpenTask, viable: dict[int, Standing], distrusted: set[int], names: list[str]) -> RangeSet:
    """Choose the one source to try next, and return the bytes to drop. Raises when all have had their tries."""
    pieces = file.partial.journal.pieces
    origins = {piece.origin for piece in pieces}
    if len(origins) == 1:
        file.wrong_digests[min(origins)].append(file.hash.result())
    tries = file.wrong_digests
    order = [source for source in viable if len(tries[source]) < TRIES]
    order.sort(key=lambda source: (len(tries[source]), source in distrusted, source not in origins))
    best = min(order, key=viable.__getitem__, default=None)
    # A try that mixes sources counts against none of them: one before each is pinned, and one if its pin moves.
    most_mismatches = _MOST_LOCAL_REMEDIES + (TRIES + 2) * len(file.routes)
    if best is None or not origins or file.mismatches > most_mismatches:
        raise _verdict(file, names)

    if origins & distrusted and origins - distrusted:
        dropped = [piece for piece in pieces if piece.origin in distrusted]
    else:
        dropped = [piece for piece in pieces if piece.origin != best or len(origins) == 1]
    file.dropped += dropped
    file.only, file.fallbacks = best, order
    # The last try sends no Range at all, which defeats a proxy that lies about ranges in any way.
    file.in_one_piece = len(tries[best]) == TRIES - 1
    return spans_of(dropped)


def _verdict(file: OpenTask, names: list[str]) -> Fault:
    digests = max(file.wrong_digests.values(), key=len, default=[])
    stand_in = identify(file.partial.file.read_at(0, 4 * KIB), file.size)
    what = f"wrong bytes ({stand_in.detail})" if stand_in else "wrong bytes"
    if senders := [names[source] for source, seen in sorted(file.wrong_digests.items()) if seen]:
        what += f" from {' and '.join(senders)}"
    if len(set(digests)) < len(digests) or not digests:
        detail = f"{what}: they are the same on every try, so the source's copy is bad"
        hint = "fetch it from another source, with --mirror or --endpoint"
    elif len(digests) == 1:
        detail, hint = f"{what}, and no source is left to ask again", "run the same command again"
    else:
        detail = f"{what}: they vary from try to try, so the network or this machine's hardware corrupts data"
        hint = "try another network or proxy, and test this machine's memory"
    return Fault("wrong-bytes", detail, hint=hint, error=IntegrityError)
