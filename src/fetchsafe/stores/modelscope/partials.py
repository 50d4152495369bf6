"""The unfinished files that ModelScope's client leaves beside a file, with one stream or with parallel workers."""

import re
from typing import NamedTuple

# A part's name could be a real file's, such as `rows_0_999`, so it counts only after an extension.
_NAME = re.compile(r"(?P<whole>.+)\.(?:incomplete|parallel_tmp)|(?P<split>.+\.[^\W_]+)_(\d{1,15})_(\d{1,15})")


class ClientPartial(NamedTuple):
    """What a partial's name tells."""

    name: str
    """Of the file that it is for."""
    start: int = 0
    end: int | None = None
    """For one worker's part: the offset after its last byte."""


def read_partial_name(name: str) -> ClientPartial | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    if match["whole"]:
        return ClientPartial(match["whole"])
    start, last = int(match[3]), int(match[4])
    return ClientPartial(match["split"], start, last + 1) if start <= last else None
