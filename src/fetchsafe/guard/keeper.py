"""Answers the hooks: proves a file that is here, and has the engine fetch or heal any other."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.events import Event, Notice
from fetchsafe.core.model import is_hash
from fetchsafe.guard.place import Place
from fetchsafe.guard.questions import Fate, Ledger, Message, Question
from fetchsafe.names.paths import is_litter, is_safe
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.folder.destination import HF_HOME
from fetchsafe.stores.hf_files import read_metadata

if TYPE_CHECKING:
    from fetchsafe.guard.supplier import Supplier


class Keeper:
    """Serves any number of threads at once. The engine is loaded only when a file has to be read or fetched."""

    def __init__(self, settings: Settings, say: Callable[[Notice], object]) -> None:
        self.ledger = Ledger()
        self._settings, self._say = settings, say
        self._lock = threading.Lock()
        self._places: dict[Hashable, Place] = {}
        self._file_locks: dict[str, threading.Lock] = {}
        self._said: set[str] = set()
        self._supplier: Supplier | None = None

    def answer(self, message: Message, on_progress: Callable[[Message], None]) -> Message:
        if version := message.get("unknown_version"):
            self._say_once(
                Notice("warning", f"downloads are not protected: huggingface_hub {version} works differently")
            )
            return {"state": "unproven"}
        question = Question(**message)
        if not is_safe(question.name) or (is_litter(question.name) and not question.etag):
            return {"state": "unproven"}
        place = self._place_of(question)
        path = place.path_of(question.name)
        fate: Fate
        answer: Message = {"state": "proven", "path": disk.plain_path(path)}

        def on_event(event: Event) -> None:
            if isinstance(event, Notice):
                self._say_once(event)
            else:
                on_progress({"phase": event.phase, "done": event.done, "total": event.total})

        with self._file_locks.setdefault(path, threading.Lock()):
            try:
                is_known = not question.force and place.is_unchanged(question)
                fate = "proven" if is_known else self._supply(question, place, on_event)
                answer["state"] = "unproven" if fate == "unproven" else "proven"
                if question.etag and fate != "unproven":
                    place.note_for_hf(question.name)
            except FetchsafeError as error:
                fate, answer = "failed", {"state": "failed", "message": f"{error.message}\nhint: {error.hint}"}
                if not question.is_peek:  # the program may well swallow the error
                    self._say_once(Notice("warning", error.message))
        with self._lock:
            self.ledger.add(question, path, disk.plain_path(place.folder), fate)
        return answer

    def proven_files(self) -> list[Wanted]:
        return [file for place in list(self._places.values()) for file in place.proven_files()]

    def close(self) -> None:
        if self._supplier:
            self._supplier.close()

    def _supply(self, question: Question, place: Place, on_event: Callable[[Event], None]) -> Fate:
        from fetchsafe.guard.supplier import Supplier

        with self._lock:
            self._supplier = supplier = self._supplier or Supplier(self._settings)
        settings = replace(
            self._settings,
            endpoint=question.endpoint.rstrip("/"),
            given_token=question.token or False,
            given_cache_dir=question.cache_dir,
            offline=question.offline or question.is_peek,
        )
        return supplier.supply(question, place, settings, on_event)

    def _place_of(self, question: Question) -> Place:
        key = question.cache_dir, question.folder, question.repo_id, _commit_of(question)
        with self._lock:
            if key not in self._places:
                self._places[key] = Place(*key)
            return self._places[key]

    def _say_once(self, notice: Notice) -> None:
        with self._lock:
            if notice.message not in self._said:
                self._said.add(notice.message)
                self._say(notice)


def _commit_of(question: Question) -> str:
    """Empty for a file in a plain folder that has no note of one."""
    if question.commit and is_hash(question.commit):
        return question.commit
    if question.folder:
        note = read_metadata(disk.under(question.folder, f"{HF_HOME}/download/{question.name}.metadata"))
        return note.commit if note else ""
    with contextlib.suppress(IndexError):
        return os.path.normpath(question.path or "").split(os.sep)[-2 - question.name.count("/")]
    return ""
