"""Whose bytes are these? Faults cut, zero, append and flip; people rewrite."""

import json
import re
from functools import lru_cache

from tests.stateful.repos import (
    ERROR,
    PAGE,
    all_files,
    has_its_stated_length,
    is_weights,
    owners,
    pointer_to,
    tensor_span,
)

SECTOR = 512
_RUN_OF_ZEROS = re.compile(rb"\0{32,}")
_NOTHING = {b"", PAGE, ERROR, *map(pointer_to, all_files())}


def holds_nothing(data):
    """An empty file, an error page, a pointer or a dangling link."""
    return data is None or data in _NOTHING


@lru_cache(maxsize=200)
def is_no_ones_work(data):
    """It holds nothing, or is a cut or holed copy of a repo's file."""
    return not owners(data) and (holds_nothing(data) or any(_is_part(data, whole) for whole in all_files()))


def _is_part(data, whole):
    sectors = ((at, data[at : at + SECTOR]) for at in range(0, len(data), SECTOR))
    return len(data) <= len(whole) and all(whole.startswith(part, at) or not any(part) for at, part in sectors)


def passes_the_test(data, right):
    """No more than 4 KiB, or 1% of the file, differ, apart from runs of zeros and what was cut or appended."""
    data, allowed = bytearray(data[: len(right)]), min(4096, len(right) // 100)
    for run in list(_RUN_OF_ZEROS.finditer(bytes(data))):
        data[run.start() : run.end()] = right[run.start() : run.end()]
    for at in range(0, len(data), SECTOR):
        if not right.startswith(part := data[at : at + SECTOR], at):
            allowed -= sum(a != b for a, b in zip(part, right[at : at + SECTOR], strict=False))
            if allowed < 0:
                return False
    return True


def is_plain_damage(name, data, right):
    """Whether only a fault can have made `data` of `right`, or what made it cannot be told from one."""
    if name.endswith(".md") and data in (PAGE, ERROR):
        return False  # any text is well-formed Markdown, so this may be mended or left as an edit
    if data in (None, PAGE, ERROR, pointer_to(right)) or _is_part(data, right):
        return True
    return bool(tensor_span(data)) and passes_the_test(data, right)


@lru_cache(maxsize=200)
def _repos_behind(weights):
    """Those of which these are a copy, whole or damaged."""
    near = (whole for whole in all_files() if tensor_span(whole) and passes_the_test(weights, whole))
    return {repo for whole in near for repo in owners(whole)}


def is_well_formed(name, data):
    """Of a text file."""
    try:
        text = data.decode()
        if name.endswith(".json"):
            json.loads(text)
        if name.endswith(".index.json") and '"weight_map"' not in text:
            return False
    except ValueError:
        return False
    return "\0" not in text


def is_sound(name, data):
    return bool(data) and (has_its_stated_length(data) if is_weights(name) else is_well_formed(name, data))


def is_work(name, data, repos):
    """Whether a repair from these repos must leave the file. A fine-tune is still one when it is cut or holed."""
    if holds_nothing(data) or owners(data) & repos:
        return False
    if is_weights(name):
        return bool(tensor_span(data)) and not _repos_behind(data) & repos
    return is_well_formed(name, data) and not is_no_ones_work(data)
