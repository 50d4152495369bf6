"""`--all`: the stores of every known app, and the folders in the config file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fetchsafe.check.examine import Resolved
from fetchsafe.check.findings import Location
from fetchsafe.check.results import NOTHING_THERE
from fetchsafe.check.targets import Reading, Targets
from fetchsafe.core.report import Finding
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, kinds
from fetchsafe.stores.scan import unreadable


def everywhere(targets: Targets) -> tuple[list[Reading], list[Finding]]:
    """The readings, and a finding for each place that should have been read and cannot be."""
    settings, readings, unread = targets.context.settings, list[Reading](), []
    for place in kinds.places(settings):
        try:
            readings += _readings_at(place, targets)
        except (FileNotFoundError, NotADirectoryError):
            absent = Problem(NOTHING_THERE, f"the config file lists {place}, and it is not there")
            unread += [Location(place).finding(".", absent, "unchecked")] if _is_listed(place, targets) else []
        except OSError as error:
            unread.append(Location(place).finding(".", unreadable(error), "unchecked"))
    readers: dict[str, Reading] = {}
    return [partial(_read_once, reading, readers) for reading in readings], unread


def _readings_at(place: str, targets: Targets) -> list[Reading]:
    settings = targets.context.settings
    os.listdir(place)
    if place == settings.cache_dir and not _is_listed(place, targets):
        return targets.whole_cache()
    # An app that has no models yet is no fault. An empty folder of the user's may be a disk that is not mounted.
    if kinds.stores_at(place, targets.statement) or any(_model_files(place)):
        return targets.named(place)
    return replace(targets, are_named=True).named(place) if _is_listed(place, targets) else []


def _is_listed(place: str, targets: Targets) -> bool:
    return disk.real_path(place) in map(disk.real_path, targets.context.settings.folders)


def _model_files(place: str) -> Iterator[str]:
    for name, item in disk.walk(disk.long_path(place)):
        if role_of(name) in ("weights", "data") or (disk.is_link(item) and item.is_dir()):
            yield name


def _read_once(reading: Reading, readers: dict[str, Reading]) -> list[Resolved]:
    """One place may lie inside another. A store belongs to the first reading that meets it."""
    return [each for each in reading() if readers.setdefault(disk.real_path(each.store.path), reading) is reading]
