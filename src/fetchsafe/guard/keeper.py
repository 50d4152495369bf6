"""Answers the hooks' requests: verifies a file that is on disk, and has the supplier fetch or repair any other."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.model import RepoId, is_hash
from fetchsafe.guard.ledger import FileRequest, Handover, Ledger, Message
from fetchsafe.guard.place import Place
from fetchsafe.names.paths import STATE_FOLDER, is_litter, is_safe
from fetchsafe.names.roles import is_payload, role_of
from fetchsafe.runtime.monitor import Event, Notice
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache.layout import commit_in_ref, markers_in, repo_folder, snapshot_folder, write_ref

if TYPE_CHECKING:
    from fetchsafe.guard.supplier import Supplier

OnProgress = Callable[[Message], None]


class Keeper:
    """Answers the hooks, from any number of threads. The engine is imported only to read or fetch a file."""

    def __init__(
        self, settings: Settings, say: Callable[[Notice], object], fit_hint: Callable[[str], str] = str
    ) -> None:
        """`fit_hint` rewrites a hint for the flags that the user's command has."""
        self.ledger = Ledger()
        self._settings, self._say, self._fit_hint = settings, say, fit_hint
        self._lock = threading.Lock()
        self._places: dict[Hashable, Place] = {}
        self._file_locks: dict[str, threading.Lock] = {}
        self._first_commits: dict[tuple[str, str], str] = {}
        """By a cached repo's folder and a ref's name, the commit that the ref had before the program ran."""
        self._said: set[str] = set()
        self._supplier: Supplier | None = None

    def answer(self, message: Message, on_progress: OnProgress) -> Message:
        """The reply to one message from the hooks. Its `state` is `noted`, unless the message asks for a file."""
        if "file" in message:
            return self._hand_over(FileRequest(**message["file"]), on_progress)
        if "failed_request" in message:
            self._note_failed_request(FileRequest(**message["failed_request"]))
        elif "ref" in message:
            with self._lock:
                self._first_commits.setdefault((message["repo_folder"], message["ref"]), message["commit"])
        else:
            self._say_once(Notice("warning", message["warning"]))
        return {"state": "noted"}

    def proven_files(self) -> list[Wanted]:
        return [file for place in list(self._places.values()) for file in place.proven_files()]

    def close(self) -> None:
        if self._supplier:
            self._supplier.close()

    def undo_failed_updates(self, *, has_program_failed: bool) -> None:
        """Move each ref back whose new commit never arrived. huggingface_hub moves a ref before it has the files.

        This waits for the program's end: a loader that is still running would mix the files of two commits.
        """
        for (root, ref), old in list(self._first_commits.items()):
            repo, new = RepoId.from_cache_folder(os.path.basename(root)), commit_in_ref(root, ref)
            if not (repo and new and is_hash(old)) or new == old or not os.path.isdir(snapshot_folder(root, old)):
                continue
            with contextlib.suppress(OSError):
                old_names, new_names = _names_in_snapshot(root, old), _names_in_snapshot(root, new)
                has_lost_weights = "weights" in set(map(role_of, old_names)) - set(map(role_of, new_names))
                is_unfinished = self.ledger.undelivered(repo) or (has_program_failed and has_lost_weights)
                if is_unfinished and old_names - new_names:
                    os.makedirs(scratch := disk.under(root, STATE_FOLDER), exist_ok=True)
                    write_ref(root, ref, old, scratch)
                    detail = f"the update of {repo} did not finish, so {ref} stays at commit {old[:8]} for offline use"
                    self._say_once(Notice("warning", detail))

    def _hand_over(self, request: FileRequest, on_progress: OnProgress) -> Message:
        """Answer a request for a file. The state `ready` tells huggingface_hub to use the file as it is."""
        if not is_safe(request.name) or (is_litter(request.name) and not request.etag):
            return {"state": "unproven"}
        place = self._place_for(request, _commit_of(request))
        path = place.path_of(request.name)

        def on_event(event: Event) -> None:
            if isinstance(event, Notice):
                self._say_once(event)
            elif event.total:
                on_progress({"phase": event.phase, "done": event.done, "total": event.total})

        handover: Handover
        with self._file_locks.setdefault(path, threading.Lock()):
            try:
                handover = (not request.force and place.known_state(request)) or self._supply(request, place, on_event)
                if request.etag and handover not in ("unproven", "edited"):
                    place.write_hf_metadata(request.name)
                answer: Message = {"state": "unproven" if handover == "unproven" else "ready"}
            except FetchsafeError as error:
                handover = "failed"
                answer = {"state": "failed", "message": f"{error.message}\nhint: {self._fit_hint(error.hint)}"}
                answer["may_be_optional"] = not is_payload(request.name)
                if not request.is_peek:  # the program may catch the error and say nothing
                    self._say_once(Notice("warning", error.message))
        if handover == "edited":
            detail = f"{disk.plain_path(path)} differs from the file in {request.repo_id}, and is loaded as it is"
            self._say_once(Notice("warning", detail))
        self.ledger.add(request, path, disk.plain_path(place.folder), handover)
        return answer | {"path": disk.plain_path(path)}

    def _supply(self, request: FileRequest, place: Place, on_event: Callable[[Event], None]) -> Handover:
        from fetchsafe.guard.supplier import Supplier

        if not request.path:
            self.ledger.note_undelivered(request)
        with self._lock:
            self._supplier = supplier = self._supplier or Supplier(self._settings)
        settings = replace(
            self._settings,
            endpoint=request.endpoint.rstrip("/"),
            given_token=request.token or False,
            given_cache_dir=request.cache_dir,
            offline=request.offline or request.is_peek,
        )
        return supplier.supply(request, place, settings, on_event)

    def _note_failed_request(self, request: FileRequest) -> None:
        """Note a file that huggingface_hub failed to get, unless the repo lacks it: loaders probe for optional ones."""
        root = repo_folder(request.cache_dir, request.repo_id)
        commit = request.revision if is_hash(request.revision) else commit_in_ref(root, request.revision)
        with contextlib.suppress(OSError):
            if commit and request.name in markers_in(root, commit):
                return
        if not (commit and self._place_for(request, commit).is_known_to_lack(request.name)):
            self.ledger.note_undelivered(request)

    def _place_for(self, request: FileRequest, commit: str) -> Place:
        key = request.cache_dir, request.folder, request.repo_id, commit
        with self._lock:
            if key not in self._places:
                self._places[key] = Place(*key)
            return self._places[key]

    def _say_once(self, notice: Notice) -> None:
        with self._lock:
            if notice.message not in self._said:
                self._said.add(notice.message)
                self._say(notice)


def _commit_of(request: FileRequest) -> str:
    """The commit that a requested file belongs to. Empty for a file in a `local_dir` that has no metadata."""
    if request.commit and is_hash(request.commit):
        return request.commit
    if request.folder:
        metadata = hf_files.read_metadata(
            disk.under(request.folder, f"{hf_files.DOWNLOAD_NOTES}/{request.name}.metadata")
        )
        return metadata.commit if metadata else ""
    with contextlib.suppress(IndexError):
        return os.path.normpath(request.path or "").split(os.sep)[-2 - request.name.count("/")]
    return ""


def _names_in_snapshot(root: str, commit: str) -> set[str]:
    return {name for name, item in disk.walk(snapshot_folder(root, commit)) if item.is_file()}
