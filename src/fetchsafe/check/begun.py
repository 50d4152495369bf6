"""A download by hf that was killed records no selection. Its partial files are the only sign of what was asked for."""

import posixpath

from fetchsafe.check.subject import Subject
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.names.weight_sets import sets_with
from fetchsafe.stores.leftovers import Leftover

_UNFINISHED = Problem("missing", "the download of these weights was begun, and never finished")


def expect_begun_weights(subject: Subject, leftovers: list[Leftover]) -> None:
    """Only where nothing else could load: a partial beside other weights was given up on purpose."""
    if not (leftovers and subject.manifest) or subject.selected is not None or subject.is_downloading:
        return
    digests = {leftover.key for leftover in leftovers}
    supplied = {posixpath.dirname(name) for name in subject.files if role_of(name) == "weights"}

    def is_needed(folder: str) -> bool:
        is_component = "model_index.json" in subject.files and f"{folder}/config.json" in subject.files
        return folder not in supplied if is_component else not supplied

    begun = {
        name
        for name, entry in subject.manifest.entries.items()
        if entry.digest.hex in digests and role_of(name) == "weights" and is_needed(posixpath.dirname(name))
    }
    if begun:
        begun |= sets_with(begun, subject.manifest.sizes()) - subject.files.keys()
    for name in begun:
        subject.flawed.setdefault(name, _UNFINISHED)
