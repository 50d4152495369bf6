"""The program's side of `fetchsafe run`: sends the hooks' requests to the parent, and notes which files it reads."""

from __future__ import annotations

import os
import sys

import _fetchsafe_hooks  # type: ignore[import-not-found]

TYPE_CHECKING = False  # every Python that the program starts pays for these imports
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

_ADDRESS, _NOTES = os.environ.get("FETCHSAFE_RUN_ADDRESS", ""), os.environ.get("FETCHSAFE_RUN_NOTES", "")
_MODEL_FILES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".index.json")
_MODEL_FILES_AND_CONFIGS = (*_MODEL_FILES, "config.json", "tokenizer.json", "model_index.json")
_MOST_NOTED = 2000
_noted: set[str] = set()


def start() -> None:
    if _ADDRESS:
        _fetchsafe_hooks.when_imported(_ask)
        sys.addaudithook(_note_opened)
        sys.excepthook = _reporting(sys.excepthook)
        _append(b"")  # an entry without a path says that the hooks are set


def _ask(request: dict[str, Any], on_progress: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Raises OSError or EOFError if the parent has gone."""
    import json
    from multiprocessing.connection import Client

    with Client(_ADDRESS) as parent:
        parent.send_bytes(json.dumps(request).encode("ascii"))
        while True:
            while not parent.poll(0.2):
                _leave_if_interrupted()
            message: dict[str, Any] = json.loads(parent.recv_bytes())
            if "state" in message:
                return message
            on_progress(message)
            _leave_if_interrupted()


def _leave_if_interrupted() -> None:
    """After Ctrl-C, the main thread waits for the pool of downloads. They have nothing to lose by stopping."""
    import threading

    main = threading.main_thread()
    if main is not threading.current_thread():
        exceptions: dict[Any, Any] = getattr(sys, "_current_exceptions", dict)()
        handled = exceptions.get(main.ident)
        if isinstance(handled[1] if isinstance(handled, tuple) else handled, KeyboardInterrupt):
            raise KeyboardInterrupt


def _note_opened(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _note(arguments[0], _MODEL_FILES_AND_CONFIGS)


def _note(path: object, endings: tuple[str, ...]) -> None:
    try:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and name.endswith(endings) and name not in _noted and len(_noted) < _MOST_NOTED:
            _noted.add(name)
            _append(os.fsencode(os.path.abspath(name)))
    except Exception:  # whatever it is, it must not fail the program's own `open`
        pass


def _append(entry: bytes) -> None:
    """To a file, so that a crash loses nothing and no import is needed."""
    try:
        notes = os.open(_NOTES, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        try:
            os.write(notes, entry + b"\0")
        finally:
            os.close(notes)
    except OSError:
        pass


def _reporting(earlier: Callable[..., Any]) -> Callable[..., None]:
    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier(kind, error, trace)
        if isinstance(error, KeyboardInterrupt):  # an import now would make Python forget to die of the signal
            return
        try:
            import traceback

            # Compiled readers open files unseen, but their callers hold the paths.
            for frame, _ in traceback.walk_tb(trace):
                for value in list(frame.f_locals.values()):
                    if type(value) is str or isinstance(value, os.PathLike):
                        _note(value, _MODEL_FILES)
            _ask({"traceback": "".join(traceback.format_exception(kind, error, trace))}, lambda _: None)
        except Exception:
            pass

    return report
