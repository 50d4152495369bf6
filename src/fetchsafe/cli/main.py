"""Parses the command line, runs the command, and turns every ending into an exit code, a line and a hint."""

import contextlib
import gc
import os
import re
import signal
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from fetchsafe.cli.parser import BadArguments, build, completion_script, finish_for_shell, fitted_hint
from fetchsafe.cli.screen import guard_streams

if TYPE_CHECKING:
    from fetchsafe.core.report import Report

_INTERRUPTED = 130
_RERUN = "run the same command again"
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def run() -> NoReturn:
    stdout = guard_streams()
    # httpx imports its own command line, with click and pygments, if it can: 50 ms that a rerun would notice.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # Little garbage is cyclic. The default threshold has the collector walk our imports and file lists over and over.
    gc.set_threshold(100_000, 10, 10)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        try:
            code = main(sys.argv[1:])
        except SystemExit as ending:  # --help and --version
            code = int(ending.code or 0)
        sys.stdout.flush()
        if stdout.error and code == 0:
            code = _result_lost(stdout.error)
    except KeyboardInterrupt:  # a second Ctrl-C
        code = _INTERRUPTED
    gc.freeze()  # spares the collections at exit
    sys.exit(code)


def main(arguments: list[str]) -> int:
    wants_json = "--json" in arguments and arguments[0] != "run"
    try:
        return _dispatch(arguments)
    except BadArguments as error:
        return _fail("usage", _without_values(str(error)), f"{error.program} --help", 2, wants_json)
    except KeyboardInterrupt:
        hint = _keeping_progress(f"{_RERUN} to continue", arguments)
        return _fail("interrupted", "interrupted; progress is kept", hint, _INTERRUPTED, wants_json)
    except MemoryError as error:
        error.__traceback__ = None  # its frames hold the memory that printing needs
        hint = "allow it more: a check takes about 2 kB for each file, and a repair 4 kB"
        return _fail("memory", "there is not enough memory", hint, 3, wants_json)
    except Exception as error:
        from fetchsafe.core.errors import FetchsafeError

        if isinstance(error, FetchsafeError):
            hint = _keeping_progress(fitted_hint(error.hint, _command_in(arguments) or ""), arguments)
            return _fail(error.kind, error.message, hint, error.exit_code, wants_json, error.report)
        if os.environ.get("HF_DEBUG"):
            import traceback

            traceback.print_exc()
        message = f"a fault in fetchsafe itself: {type(error).__name__}: {error}"
        return _fail("internal", message, "please report it, with the output of a run with HF_DEBUG=1", 3, wants_json)


def _command_in(arguments: list[str]) -> str | None:
    """`fetchsafe --json get …` means what it says."""
    return next((word for word in arguments if word not in ("--json", "--quiet", "-q")), None)


def _dispatch(arguments: list[str]) -> int:
    parser, parsers = build()
    name = _command_in(arguments)
    if name not in parsers or name is None:
        if name and not name.startswith("-"):
            suggestion = f"; did you mean: fetchsafe get {name}" if "/" in name and "@" not in name else ""
            raise BadArguments(f"the commands are {', '.join(parsers)}{suggestion}", "fetchsafe")
        parser.parse_args(arguments or ["--help"])
        raise BadArguments("name a command", "fetchsafe")
    rest = list(arguments)
    rest.remove(name)
    if name == "run":
        from fetchsafe.cli.running import run_program

        return run_program(vars(parsers[name].parse_args(rest)))
    parse = parsers[name].parse_args if "--" in rest else parsers[name].parse_intermixed_args
    options = vars(parse(rest))
    finish_for_shell(parsers[name], options)
    if name == "completion":
        print(completion_script(parser, list(parsers.values()), options["shell"]))
        return 0

    from fetchsafe.cli.commands import COMMANDS, Run
    from fetchsafe.cli.progress import Display
    from fetchsafe.runtime.settings import env_flag

    as_json, quiet = options.pop("json"), options.pop("quiet")
    with contextlib.closing(Display(quiet=quiet, bars=not env_flag("HF_HUB_DISABLE_PROGRESS_BARS"))) as display:
        report = COMMANDS[name](Run(display, as_json, quiet), options)
    if as_json:
        _print_json(report.to_json())
    return report.exit_code


def _result_lost(error: OSError) -> int:
    """A script must not go on with a path or a report that it did not get. A reader that left needs no message."""
    if isinstance(error, BrokenPipeError):
        return 3
    message = f"the work is done, but its result could not be written to stdout: {error.strerror}"
    return _fail("output", message, f"send stdout somewhere that can be written, and {_RERUN}", 3, as_json=False)


def _keeping_progress(hint: str, arguments: list[str]) -> str:
    """The same command with --force-download would discard what has arrived."""
    return hint.replace(_RERUN, "run it again without --force-download") if "--force-download" in arguments else hint


def _without_values(message: str) -> str:
    """What follows a misspelt flag may be a token."""
    start, found, rest = message.partition("unrecognized arguments: ")
    flags = [word.partition("=")[0] for word in rest.split() if word.startswith("-")]
    return f"{start}{found}{' '.join(flags)}" if flags else message


def _fail(kind: str, message: str, hint: str, code: int, as_json: bool, report: "Report | None" = None) -> int:
    from fetchsafe.cli.screen import Line, hint_line, show
    from fetchsafe.core.report import SCHEMA

    message, hint = (_TOKEN.sub("hf_***", text) for text in (message, hint or "fetchsafe --help"))
    if code == _INTERRUPTED and sys.stderr.isatty():
        sys.stderr.write("\r")  # over the ^C
    show(sys.stderr, [Line(message, "error: ", "bold red"), hint_line(hint)])
    if as_json:
        status = "interrupted" if code == _INTERRUPTED else "error"
        document = report.to_json() if report else {"schema": SCHEMA, "status": status, "findings": []}
        _print_json(document | {"hint": hint, "error": {"kind": kind, "message": message}})
    return code


def _print_json(document: dict[str, Any]) -> None:
    import json

    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))
