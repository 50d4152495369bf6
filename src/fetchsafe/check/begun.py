"""A download by hf that was killed records no selection. Its partial files are the only sign of what was asked for."""

import posixpath

from fetchsafe.check.subject import Subject
from fetchsafe.core.weight_sets import find_weight_sets
from fetchsafe.formats.base import Problem
from fetchsafe.formats.roles import role_of
from fetchsafe.stores.leftovers import Leftover

_UNFINISHED = Problem("missing", "the download of these weights was begun, and never finished")


def expect_begun_weights(subject: Subject, leftovers: list[Leftover]) -> None:
    """Only where there are no weights at all: a partial beside another format's was given up on purpose."""
    if not (leftovers and subject.manifest) or subject.selected is not None or subject.is_downloading:
        return
    digests = {leftover.key for leftover in leftovers}
    supplied = {posixpath.dirname(name) for name in subject.files if role_of(name) == "weights"}
    begun = {
        name
        for name, entry in subject.manifest.entries.items()
        if entry.digest.hex in digests and role_of(name) == "weights" and posixpath.dirname(name) not in supplied
    }
    for found in find_weight_sets(subject.manifest.sizes()) if begun else ():
        if not begun.isdisjoint(found.files):
            begun |= found.files.keys() - subject.files.keys()
    for name in begun:
        subject.flawed.setdefault(name, _UNFINISHED)
