"""Wraps huggingface_hub's download functions, so that each file passes the guard before the caller has its path.

The library still resolves revisions and raises its own errors. Once it knows a file's commit, the guard puts the file
in place. In the cache, the library then finds it there; elsewhere its call ends at that point.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # every Python that the program starts pays for these imports
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType
    from typing import Any

    Message = dict[str, Any]
    Ask = Callable[[Message, Callable[[Message], None]], Message]
    Function = Callable[..., Any]

_FILES, _SNAPSHOTS = "huggingface_hub.file_download", "huggingface_hub._snapshot_download"
_COMMON = "repo_id repo_type filename revision endpoint headers local_files_only"
# What is relied on: for each module its functions, and their parameters.
_SEAMS = {
    _FILES: {
        "_hf_hub_download_to_cache_dir": f"{_COMMON} cache_dir force_download",
        "_hf_hub_download_to_local_dir": f"{_COMMON} cache_dir force_download local_dir",
        "_get_metadata_or_catch_error": _COMMON,
        "try_to_load_from_cache": "repo_id filename cache_dir repo_type",
    },
    _SNAPSHOTS: {"snapshot_download": "repo_id repo_type cache_dir local_dir allow_patterns ignore_patterns"},
}
_WORTH_A_BAR = 10_000_000
_HASHING_WORTH_A_BAR = 500_000_000
_NOTES_SUFFIX = ".metadata"
_WANTED = "_fetchsafe_wanted"
_MOST_CAUSES = 20
_OUR_NOTES = (".fetchsafe/*", "*/.fetchsafe/*")


class UnsafeFileError(OSError):
    """A file is damaged and cannot be healed, or could not be fetched."""


class _InPlace(BaseException):
    """Ends a download early, where the library might put its own unproven copy over the proven one."""


def when_imported(ask: Ask) -> None:
    """Hook the library now if it is loaded, and otherwise when it is."""
    for finder in sys.meta_path:
        if getattr(finder, "is_fetchsafe", False):
            vars(finder)["ask"] = ask
            return
    hooks = _Hooks(ask)
    sys.meta_path.insert(0, hooks)
    for name in _SEAMS:
        if name in sys.modules:
            _rebind(hooks.hook(sys.modules[name]))


def wanted_by(error: BaseException | None) -> str | None:
    """The file whose download raised this error or one that led to it."""
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        if wanted := vars(error).get(_WANTED):
            return str(wanted)
        error = error.__cause__ or error.__context__
    return None


def _rebind(wrappers: dict[str, Function]) -> None:
    """For the modules that have imported the functions by name."""
    by_original = {id(vars(wrapper)["__wrapped__"]): wrapper for wrapper in wrappers.values()}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {}) if issubclass(type(module), type(sys)) else {}
        names.update({name: by_original[id(value)] for name, value in list(names.items()) if id(value) in by_original})


class _Hooks:
    """The wrappers, and the import finder that sets them."""

    is_fetchsafe = True

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self._is_on = True
        self._calls: Any = None
        self._downloads: dict[str, int] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _SEAMS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            import copy

            execute, spec.loader = spec.loader.exec_module, copy.copy(spec.loader)

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self.hook(module)

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec

    def hook(self, module: ModuleType) -> dict[str, Function]:
        import inspect
        import threading

        self._calls = self._calls or threading.local()
        seams, wrappers = _SEAMS[module.__name__], {}
        for name, parameters in seams.items():
            function = getattr(module, name, None)
            if not (callable(function) and set(parameters.split()) <= inspect.signature(function).parameters.keys()):
                self._give_up()
                return {}
        steps = {
            "_get_metadata_or_catch_error": self._look_up,
            "try_to_load_from_cache": self._peek,
            "snapshot_download": self._snapshot,
        }
        for name in seams:
            wrappers[name] = self._wrapped(getattr(module, name), steps.get(name, self._download))
            setattr(module, name, wrappers[name])
        _keep_our_notes_from_uploads()
        return wrappers

    def _wrapped(self, function: Function, step: Callable[[Callable[[], Any], Message], Any]) -> Function:
        import functools
        import inspect

        positions = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_on or kwargs.get("dry_run"):
                return function(*args, **kwargs)
            return step(lambda: function(*args, **kwargs), {**dict(zip(positions, args)), **kwargs})  # noqa: B905

        return wrapper

    def _download(self, proceed: Callable[[], Any], given: Message) -> Any:
        self._downloads[given["repo_id"]] = self._downloads.get(given["repo_id"], 0) + 1
        # The library drops the token from its headers on the way.
        call = self._calls.current = {"question": _question(given), "given": given}
        try:
            path = proceed()
        except _InPlace as ending:
            return ending.args[0]
        except Exception as error:  # most are caught, as for optional files; `wanted_by` is asked about the rest
            vars(error)[_WANTED] = f"{given['filename']} of {given['repo_id']}"
            raise
        finally:
            self._calls.current = None
        if not call.get("is_proven"):
            self._require({**call["question"], "path": os.fspath(path)}, given)
        return path

    def _look_up(self, proceed: Callable[[], Any], _: Message) -> Any:
        found, call = proceed(), getattr(self._calls, "current", None)
        if not (isinstance(found, tuple) and len(found) >= 5):
            self._give_up()
        elif call and found[-1] is None:
            given, (etag, commit, size) = call["given"], found[1:4]
            if not (isinstance(etag, str) and isinstance(commit, str) and isinstance(size, (int, type(None)))):
                self._give_up()
                return found
            call["question"].update(etag=etag, commit=commit)
            if not given.get("proxies"):  # the guard cannot go by a proxy that is given for one call
                answer = self._require({**call["question"], "force": bool(given["force_download"])}, given)
                call["is_proven"] = answer["state"] == "proven"
                if call["is_proven"] and given.get("local_dir") is not None:
                    from pathlib import Path

                    raise _InPlace(str(Path(given["local_dir"], *given["filename"].split("/"))))
                if call["is_proven"] and given["force_download"]:
                    raise _InPlace(answer["path"])
        return found

    def _peek(self, proceed: Callable[[], Any], given: Message) -> Any:
        """A damaged file counts as not cached. The download that follows has the token, and heals it."""
        path = proceed()
        if not isinstance(path, str):
            return path
        state = self._answer({**_question(given), "path": path, "is_peek": True}, given)["state"]
        return None if state == "failed" or (state == "unproven" and _would_download_next()) else path

    def _snapshot(self, proceed: Callable[[], Any], given: Message) -> Any:
        """Without the Hub, the library returns the folder and looks at none of its files."""
        before = self._downloads.get(given.get("repo_id", ""))
        folder = proceed()
        if self._downloads.get(given["repo_id"]) == before and not _is_only_listing():
            patterns = {key: given.get(key) for key in ("allow_patterns", "ignore_patterns")}
            names = _files_in(os.fspath(folder), is_plain=given.get("local_dir") is not None)
            for name in sys.modules["huggingface_hub.utils"].filter_repo_objects(names, **patterns):
                question = _question({**given, "filename": name})
                answer = self._answer({**question, "path": os.path.join(folder, *name.split("/")), "offline": True}, {})
                if answer["state"] == "failed":  # callers that try the cache first catch this, and then download
                    raise sys.modules["huggingface_hub.utils"].LocalEntryNotFoundError(answer["message"])
        return folder

    def _require(self, question: Message, given: Message) -> Message:
        answer = self._answer(question, given)
        if answer["state"] == "failed":
            raise UnsafeFileError(answer["message"])
        return answer

    def _answer(self, question: Message, given: Message) -> Message:
        bar = _Bar(question["name"], given.get("tqdm_class"))
        try:
            return self.ask(question, bar.show) if self._is_on else {"state": "unproven"}
        except (OSError, EOFError):
            self._is_on = False
            if sys.stderr:
                print(
                    "fetchsafe: lost contact with `fetchsafe run`, so downloads are no longer protected",
                    file=sys.stderr,
                )
            return {"state": "unproven"}
        finally:
            bar.close()

    def _give_up(self) -> None:
        if self._is_on:
            self._is_on = False
            try:  # noqa: SIM105
                self.ask({"unknown_version": str(sys.modules["huggingface_hub"].__version__)}, lambda _: None)
            except (OSError, EOFError):
                pass


def _is_only_listing() -> bool:
    """transformers asks for a snapshot to see its chat templates' names. A tokenizer must not wait for the weights."""
    return "list_repo_templates" in _callers()


def _would_download_next() -> bool:
    """transformers peeks before a download, which can get a file's digest from the Hub, and once more after it."""
    callers = _callers()
    return bool({"cached_file", "cached_files"} & callers) and "_get_cache_file_to_return" not in callers


def _callers() -> set[str]:
    import traceback

    return {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}


def _keep_our_notes_from_uploads() -> None:
    """A `local_dir` gains our notes and what we set aside, and the program may go on to upload that folder."""
    ignored = getattr(sys.modules.get("huggingface_hub.utils"), "DEFAULT_IGNORE_PATTERNS", None)
    if isinstance(ignored, list):
        ignored += [pattern for pattern in _OUR_NOTES if pattern not in ignored]


def _question(given: Message) -> Message:
    constants = sys.modules["huggingface_hub.constants"]
    headers = {name.lower(): value for name, value in (given.get("headers") or {}).items()}
    scheme, _, token = headers.get("authorization", "").partition(" ")
    folders = {"cache_dir": given.get("cache_dir") or constants.HF_HUB_CACHE, "folder": given.get("local_dir")}
    return {
        **{key: None if path is None else os.path.abspath(os.path.expanduser(path)) for key, path in folders.items()},
        "repo": given["repo_id"],
        "type": given.get("repo_type") or "model",
        "name": given["filename"].replace(os.sep, "/"),
        "revision": str(given.get("revision") or "main"),
        "endpoint": given.get("endpoint") or constants.ENDPOINT,
        "token": token if scheme == "Bearer" else None,
        "offline": bool(given.get("local_files_only") or constants.HF_HUB_OFFLINE),
    }


def _files_in(folder: str, *, is_plain: bool) -> Iterator[str]:
    """A plain folder may hold anything, so only the files that the library has notes of count."""
    root = os.path.join(folder, ".cache", "huggingface", "download") if is_plain else folder
    for parent, _, names in os.walk(root):
        for name in (os.path.relpath(os.path.join(parent, name), root).replace(os.sep, "/") for name in names):
            if not is_plain:
                yield name
            elif name.endswith(_NOTES_SUFFIX) and os.path.isfile(os.path.join(folder, name[: -len(_NOTES_SUFFIX)])):
                yield name[: -len(_NOTES_SUFFIX)]


class _Bar:
    """Shows the guard's progress as the library shows its own, so that the program's settings for bars hold."""

    def __init__(self, name: str, given_class: Any) -> None:
        self._name, self._given_class = name, given_class
        self._bar: Any = None
        self._phase, self._done = "", 0

    def show(self, progress: Message) -> None:
        phase, done, total = progress["phase"], progress["done"], progress["total"]
        is_hashing = phase == "hashing"
        if phase != self._phase:
            self.close()
            self._phase = phase
            given = None if is_hashing else self._given_class
            options = {"total": total, "initial": done, "unit": "B", "unit_scale": True}
            if given:
                self._bar = given(desc=self._name, **options)
            elif total >= (_HASHING_WORTH_A_BAR if is_hashing else _WORTH_A_BAR):
                label = f"Checking {self._name}" if is_hashing else self._name
                self._bar = sys.modules["huggingface_hub.utils"].tqdm(desc=label, disable=None, **options)
        elif self._bar is not None:
            self._bar.update(done - self._done)
            if hasattr(self._bar, "update_transfer"):  # a snapshot's second bar, of the bytes received
                self._bar.update_transfer(done - self._done)
        self._done = done

    def close(self) -> None:
        if self._bar is not None:
            self._bar.__exit__(None, None, None)
            self._bar = None
