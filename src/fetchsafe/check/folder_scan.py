"""Listing a plain folder's files. What cannot be listed or followed is noted as a flaw, and stops nothing."""

import os
from collections.abc import Callable

from fetchsafe.check.structure import DANGLING_LINK, INTERRUPTED_REPAIR, unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX, HF_HOME
from fetchsafe.stores.folder.origins import HFD_FOLDER
from fetchsafe.stores.leftovers import adopted_files, is_downloading
from fetchsafe.stores.state.stamps import Stamps

_NOT_CONTENT = (".git", "lost+found", STATE_FOLDER, HFD_FOLDER)


def scan_folder(folder: str, only: str | None, stands_alone: Callable[[str], bool]) -> Subject:
    """A subject with no origin yet. `stands_alone` is asked about each subfolder, which is left out if it does."""
    subject = Subject(disk.long_path(folder), {}, only=only)
    subject.stamps = Stamps(subject.path(STATE_FOLDER))
    subject.is_downloading = is_downloading(subject.folder)
    if only and not os.path.isdir(subject.path(only)):
        note_file(subject, only)
        note_file(subject, only + ARIA2_SUFFIX)
    else:
        _walk(subject, stands_alone)
    for name in () if subject.is_downloading else adopted_files(subject.folder):
        if subject.covers(name) and not os.path.lexists(subject.path(name)):
            subject.flawed[name] = INTERRUPTED_REPAIR
    return subject


def note_file(subject: Subject, name: str) -> None:
    path = subject.path(name)
    try:
        if stat := disk.stat_of(path):
            subject.files[name] = stat
        elif os.path.islink(path) and not os.path.exists(path):
            subject.flawed[name] = DANGLING_LINK
    except OSError as error:
        subject.flawed[name] = unreadable(error)


def _walk(subject: Subject, stands_alone: Callable[[str], bool]) -> None:
    # Each folder goes with the real places that links have led to on the way there, which rules out a loop.
    waiting = [(subject.only or "", [subject.folder])]
    while waiting:
        folder, entered = waiting.pop()
        try:
            with os.scandir(subject.path(folder)) as listing:
                items = list(listing)
        except OSError as error:
            subject.flawed[folder or "."] = unreadable(error)
            continue
        for item in items:
            name = f"{folder}/{item.name}" if folder else item.name
            if not (item.is_dir(follow_symlinks=False) or (item.is_symlink() and os.path.isdir(item.path))):
                note_file(subject, name)
                continue
            is_bookkeeping = item.name in _NOT_CONTENT or f"/{name}".endswith(f"/{HF_HOME}")
            loops = item.is_symlink() and any(disk.is_inside(p, item.path) for p in (*entered, subject.path(folder)))
            if not (is_bookkeeping or loops or stands_alone(item.path)):
                waiting.append((name, [*entered, item.path] if item.is_symlink() else entered))
