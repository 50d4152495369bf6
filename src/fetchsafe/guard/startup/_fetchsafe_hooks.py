"""Wraps huggingface_hub's download functions, so that each file passes the guard before the caller has its path.

huggingface_hub still resolves revisions and raises its own errors. Once it knows a file's commit, the guard puts the
file in place. In the cache, huggingface_hub then finds it there; in a `local_dir`, its call ends at that point.

diffusers and SGLang look for cached weights by themselves, so the functions in which they do that are wrapped too.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # every Python that the program starts pays for these imports
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import ModuleType
    from typing import Any

    Message = dict[str, Any]
    Ask = Callable[[Message, Callable[[Message], None]], Message]
    Function = Callable[..., Any]
    Proceed = Callable[[], Any]
    """Calls the wrapped function with the caller's arguments."""

_HUB = "huggingface_hub"
_COMMON = "repo_id repo_type filename revision endpoint headers local_files_only"
# For each module its wrapped functions: the method of `_Hooks` that takes the call, and the parameters that it reads.
_SEAMS = {
    f"{_HUB}.file_download": {
        "_hf_hub_download_to_cache_dir": ("download", f"{_COMMON} cache_dir force_download"),
        "_hf_hub_download_to_local_dir": ("download", f"{_COMMON} cache_dir force_download local_dir"),
        "_get_metadata_or_catch_error": ("head_request", _COMMON),
        "_cache_commit_hash_for_specific_revision": ("write_ref", "storage_folder revision commit_hash"),
        "try_to_load_from_cache": ("peek", "repo_id filename cache_dir repo_type"),
    },
    f"{_HUB}._snapshot_download": {
        "snapshot_download": ("snapshot", "repo_id repo_type cache_dir local_dir allow_patterns ignore_patterns"),
    },
    "diffusers.pipelines.pipeline_utils": {"DiffusionPipeline.download": ("find_pipeline", "")},
    "sglang.srt.model_loader.weight_utils": {"download_weights_from_hf": ("find_weights", "allow_patterns")},
}
_WORTH_A_BAR = 10_000_000
_HASHING_WORTH_A_BAR = 500_000_000
_NOTES_FOLDER, _NOTES_SUFFIX = (".cache", "huggingface", "download"), ".metadata"
_OUR_NOTES = (".fetchsafe/*", "*/.fetchsafe/*")
_PIPELINE_WEIGHTS = (".safetensors", ".bin", ".ckpt", ".msgpack", ".onnx", ".onnx_data", ".pb", ".gguf")


class UnsafeFileError(OSError):
    """Weights or data are damaged and cannot be repaired, or could not be fetched."""


class WithheldFileError(BaseException):
    """A config or tokenizer file is damaged and cannot be repaired.

    It is no `Exception`: loaders catch those, take the file for an optional one, and load a model that acts wrongly.
    """


class _InPlace(BaseException):
    """Ends a download early, where huggingface_hub might put its own unproven copy over the file that is ready."""


def when_imported(ask: Ask) -> None:
    """Hook each library now if it is loaded, and otherwise when it is."""
    for finder in sys.meta_path:
        if getattr(finder, "is_fetchsafe", False):
            vars(finder)["ask"] = ask
            return
    hooks = _Hooks(ask)
    sys.meta_path.insert(0, hooks)
    for name in _SEAMS:
        if name in sys.modules:
            _rebind(hooks.hook(sys.modules[name]))


def _rebind(wrappers: list[Function]) -> None:
    """Put the wrappers into the modules that have imported the functions by name."""
    by_original = {id(vars(wrapper)["__wrapped__"]): wrapper for wrapper in wrappers}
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
        self._reported_refs: set[str] = set()

    # Setting the hooks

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

    def hook(self, module: ModuleType) -> list[Function]:
        """Wrap all of a module's seams, or none if one has changed. Returns the wrappers."""
        import inspect
        import threading

        self._calls = self._calls or threading.local()
        found = []
        for path, (step, parameters) in _SEAMS[module.__name__].items():
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            function = getattr(owner, name, None)
            function = getattr(function, "__func__", function)  # of a class method
            if not (callable(function) and set(parameters.split()) <= inspect.signature(function).parameters.keys()):
                self._give_up(module.__name__.partition(".")[0])
                return []
            found.append((owner, name, self._wrapped(function, getattr(self, step))))
        for owner, name, wrapper in found:
            setattr(owner, name, wrapper if owner is module else classmethod(wrapper))
        _keep_our_notes_from_uploads()
        return [wrapper for _, _, wrapper in found]

    def _wrapped(self, function: Function, step: Callable[[Proceed, Message], Any]) -> Function:
        import functools
        import inspect

        positions = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_on or kwargs.get("dry_run"):
                return function(*args, **kwargs)
            return step(lambda: function(*args, **kwargs), {**dict(zip(positions, args)), **kwargs})  # noqa: B905

        return wrapper

    def _give_up(self, library: str) -> None:
        """A release that we do not know is left alone."""
        if self._is_on:
            what = "downloads are" if library == _HUB else "cached weights are"
            version = getattr(sys.modules.get(library), "__version__", "")
            self._send({"warning": f"{what} not protected: {library} {version} works differently"})
            self._is_on = self._is_on and library != _HUB

    # The wrapped calls. `given` has the caller's arguments by name.

    def download(self, proceed: Proceed, given: Message) -> Any:
        self._downloads[given["repo_id"]] = self._downloads.get(given["repo_id"], 0) + 1
        # The request is made now, because huggingface_hub drops the token from its headers on the way.
        call = self._calls.current = {"request": _request(given), "given": given}
        try:
            path = proceed()
        except _InPlace as ending:
            return ending.args[0]
        except Exception as error:
            if not _is_absent_from_repo(error):
                self._send({"failed_request": call["request"]})
            raise
        finally:
            self._calls.current = None
        if not call.get("is_ready"):
            self._require({**call["request"], "path": os.fspath(path)}, given)
        return path

    def head_request(self, proceed: Proceed, _: Message) -> Any:
        """The Hub has named the file's commit and digest, so the guard can put the file in place."""
        found, call = proceed(), getattr(self._calls, "current", None)
        if not (isinstance(found, tuple) and len(found) >= 5):
            self._give_up(_HUB)
            return found
        if not call or found[-1] is not None:
            return found
        given, (url, etag, commit, size) = call["given"], found[:4]
        if not (isinstance(etag, str) and isinstance(commit, str) and isinstance(size, (int, type(None)))):
            self._give_up(_HUB)
            return found
        has_xet_data = len(found) > 5 and found[4] is not None
        is_redirected = has_xet_data or not str(url).startswith(call["request"]["endpoint"].rstrip("/") + "/")
        call["request"].update(etag=etag, commit=commit, size=size, is_redirected=is_redirected)
        if given.get("proxies"):  # the guard cannot use a proxy that is given for one call
            return found
        if size is None and not is_redirected and not _is_downloaded(call["request"]):
            call["request"]["size"] = _size_at(url, call["request"]["token"])
        answer = self._require({**call["request"], "force": bool(given["force_download"])}, given)
        call["is_ready"] = answer["state"] == "ready"
        if call["is_ready"] and given.get("local_dir") is not None:
            from pathlib import Path

            raise _InPlace(str(Path(given["local_dir"], *given["filename"].split("/"))))
        if call["is_ready"] and given["force_download"]:
            raise _InPlace(answer["path"])
        return found

    def write_ref(self, proceed: Proceed, given: Message) -> Any:
        self._report_ref(given["storage_folder"], given["revision"], unless_at=given["commit_hash"])
        return proceed()

    def peek(self, proceed: Proceed, given: Message) -> Any:
        """A damaged file counts as not cached. The download that follows has the token, and repairs it."""
        path = proceed()
        if not isinstance(path, str):
            return path
        request = {**_request(given), "path": path, "is_peek": True, "will_download": _would_download_next()}
        answer = self._ask_for(request, given)
        if answer["state"] == "ready":
            return path
        if request["will_download"]:
            return None
        if answer["state"] == "unproven":
            return path
        if request["offline"] and answer["may_be_optional"]:  # no download can follow
            raise _refusal(answer)
        self._send({"warning": answer["message"].partition("\n")[0]})
        return None

    def snapshot(self, proceed: Proceed, given: Message) -> Any:
        """Without the Hub, huggingface_hub returns the folder and looks at none of its files."""
        if "repo_id" not in given:
            return proceed()  # to raise its TypeError
        request = _request({**given, "filename": ""})
        if not request["offline"]:  # 0.x writes the ref without the function that is wrapped for that
            self._report_ref(_repo_folder(request), request["revision"])
        before = self._downloads.get(request["repo"])
        folder = proceed()
        if self._downloads.get(request["repo"]) != before or _is_only_listing():
            return folder
        names = _files_in(os.fspath(folder), is_plain=given.get("local_dir") is not None)
        for name in _matching(names, given):
            path = os.path.join(folder, *name.split("/"))
            answer = self._ask_for({**request, "name": name, "path": path, "offline": True}, {})
            if answer["state"] != "failed":
                continue
            if answer["may_be_optional"] and "cached_files" in _callers():  # transformers would go on without the file
                raise _refusal(answer)
            # Callers that try the cache first catch this, and then download.
            raise sys.modules[f"{_HUB}.utils"].LocalEntryNotFoundError(answer["message"])
        return folder

    def find_pipeline(self, proceed: Proceed, given: Message) -> Any:
        """diffusers returns a cached snapshot as soon as it has files of the right names."""
        folder = proceed()
        self._require_in_snapshot(folder, given, lambda names: _pipeline_files(names, given.get("variant")))
        return folder

    def find_weights(self, proceed: Proceed, given: Message) -> Any:
        """SGLang looks into the cache by itself for files that match its patterns."""
        folder = proceed()
        self._require_in_snapshot(folder, given, lambda names: _matching(names, given))
        return folder

    # Talking to the guard

    def _require_in_snapshot(self, folder: Any, given: Message, choose: Callable[[list[str]], Iterable[str]]) -> None:
        """Pass the chosen files of a folder through the guard, if the folder is a snapshot in a cache."""
        if not isinstance(folder, (str, os.PathLike)):
            return
        folder = os.path.abspath(folder)
        snapshots, commit = os.path.split(folder)
        cache_dir, repo_folder = os.path.split(os.path.dirname(snapshots))
        if os.path.basename(snapshots) != "snapshots" or not repo_folder.startswith("models--"):
            return
        place = {"repo_id": "/".join(repo_folder.split("--")[1:]), "revision": commit, "cache_dir": cache_dir}
        headers = sys.modules[f"{_HUB}.utils"].build_hf_headers(token=given.get("token"))
        request = _request({**place, "filename": "", "headers": headers})
        request["offline"] = request["offline"] or bool(given.get("local_files_only"))
        for name in choose(list(_files_in(folder, is_plain=False))):
            self._require({**request, "name": name, "path": os.path.join(folder, *name.split("/"))}, {})

    def _report_ref(self, repo_folder: str, name: str, unless_at: str = "") -> None:
        """Tell the guard where a ref stood before huggingface_hub moves it."""
        path = os.path.join(repo_folder, "refs", name)
        try:
            with open(path, encoding="ascii") as ref:
                commit = ref.read(100).strip()
        except (OSError, ValueError):
            return
        if commit != unless_at and path not in self._reported_refs:
            self._reported_refs.add(path)
            self._send({"repo_folder": os.path.realpath(repo_folder), "ref": name, "commit": commit})

    def _require(self, request: Message, given: Message) -> Message:
        answer = self._ask_for(request, given)
        if answer["state"] == "failed":
            raise _refusal(answer)
        return answer

    def _ask_for(self, request: Message, given: Message) -> Message:
        bar = _Bar(request["name"], given.get("tqdm_class"))
        try:
            return self._send({"file": request}, bar.show)
        finally:
            bar.close()

    def _send(self, message: Message, on_progress: Callable[[Message], None] = lambda _: None) -> Message:
        try:
            return self.ask(message, on_progress) if self._is_on else {"state": "unproven"}
        except (OSError, EOFError):
            self._is_on = False
            if sys.stderr:
                notice = "lost contact with `fetchsafe run`, so downloads are no longer protected"
                print(f"fetchsafe: {notice}", file=sys.stderr)
            return {"state": "unproven"}


def _refusal(answer: Message) -> BaseException:
    if not answer["may_be_optional"]:
        return UnsafeFileError(answer["message"])
    import multiprocessing

    # A pool waits for ever for a worker that has died of anything but an `Exception`.
    is_in_pool = multiprocessing.current_process().daemon
    return RuntimeError(answer["message"]) if is_in_pool else WithheldFileError(answer["message"])


def _repo_folder(request: Message) -> str:
    return os.path.join(request["cache_dir"], "--".join([request["type"] + "s", *request["repo"].split("/")]))


def _is_downloaded(request: Message) -> bool:
    """Whether the file is here in the version that the Hub has just named, by its name or by hf's metadata."""
    if not request["folder"]:
        return os.path.exists(os.path.join(_repo_folder(request), "snapshots", request["commit"], request["name"]))
    try:
        with open(os.path.join(request["folder"], *_NOTES_FOLDER, request["name"] + _NOTES_SUFFIX), "rb") as metadata:
            return request["etag"].encode() in metadata.read(1000)
    except OSError:
        return False


def _size_at(url: str, token: str | None) -> int | None:
    """2.x stops at the Hub's redirect for a small file, which has no size. One more HEAD spares the API's quota."""
    try:
        size: int | None = sys.modules[f"{_HUB}.file_download"].get_hf_file_metadata(url, token=token or False).size
    except Exception:  # the guard then takes the size from the file list
        return None
    return size


def _is_absent_from_repo(error: Exception) -> bool:
    """Whether the Hub has answered that there is no such file, as it does to a loader's probes for optional ones."""
    errors = sys.modules[f"{_HUB}.utils"]
    return isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)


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
    """A `local_dir` gains our notes, and the program may go on to upload that folder."""
    ignored = getattr(sys.modules.get("huggingface_hub.utils"), "DEFAULT_IGNORE_PATTERNS", None)
    if isinstance(ignored, list):
        ignored += [pattern for pattern in _OUR_NOTES if pattern not in ignored]


def _request(given: Message) -> Message:
    """The fields of a `FileRequest`, from the arguments of one of huggingface_hub's functions."""
    constants = sys.modules[f"{_HUB}.constants"]
    headers = {name.lower(): value for name, value in (given.get("headers") or {}).items()}
    scheme, _, token = headers.get("authorization", "").partition(" ")
    folders = {"cache_dir": given.get("cache_dir") or constants.HF_HUB_CACHE, "folder": given.get("local_dir")}
    return {
        **{key: None if path is None else os.path.abspath(os.path.expanduser(path)) for key, path in folders.items()},
        "repo": str(given["repo_id"]),
        "type": given.get("repo_type") or "model",
        "name": given["filename"].replace(os.sep, "/"),
        "revision": str(given.get("revision") or "main"),
        "endpoint": given.get("endpoint") or constants.ENDPOINT,
        "token": token if scheme == "Bearer" else None,
        "offline": bool(given.get("local_files_only") or constants.HF_HUB_OFFLINE),
    }


def _matching(names: Iterable[str], given: Message) -> list[str]:
    patterns = {key: given.get(key) for key in ("allow_patterns", "ignore_patterns")}
    return list(sys.modules[f"{_HUB}.utils"].filter_repo_objects(names, **patterns))


def _pipeline_files(names: list[str], variant: str | None) -> list[str]:
    """The files that diffusers may load: all of each part's folder, but for the weights of other variants."""

    def variant_of(name: str) -> str | None:
        parts = name.rpartition("/")[2].split(".")  # as in model.fp16-00001-of-00002.safetensors
        return parts[1].partition("-")[0] if len(parts) > 2 else None

    in_parts = [name for name in names if "/" in name]
    weights = [name for name in in_parts if name.endswith(_PIPELINE_WEIGHTS)]
    with_variant = {os.path.dirname(name) for name in weights if variant_of(name) == variant}
    unused = {name for name in weights if os.path.dirname(name) in with_variant and variant_of(name) != variant}
    return [name for name in in_parts if name not in unused]


def _files_in(folder: str, *, is_plain: bool) -> Iterator[str]:
    """A `local_dir` may hold anything, so there only the files that huggingface_hub has metadata for count."""
    root = os.path.join(folder, *_NOTES_FOLDER) if is_plain else folder
    for parent, _, names in os.walk(root):
        for name in (os.path.relpath(os.path.join(parent, name), root).replace(os.sep, "/") for name in names):
            if not is_plain:
                yield name
            elif name.endswith(_NOTES_SUFFIX) and os.path.isfile(os.path.join(folder, name[: -len(_NOTES_SUFFIX)])):
                yield name[: -len(_NOTES_SUFFIX)]


class _Bar:
    """Shows the guard's progress as huggingface_hub shows its own, so that the program's settings for bars hold."""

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
