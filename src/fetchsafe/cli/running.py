"""The `run` command. stdout is the program's, so all that we say goes to stderr."""

import contextlib
import sys
from functools import partial
from typing import Any

from fetchsafe.cli.parser import fitted_hint
from fetchsafe.cli.screen import Line, hint_line, show, start_line
from fetchsafe.core.errors import FetchsafeError, UsageError
from fetchsafe.core.units import counted
from fetchsafe.guard.ledger import Ledger
from fetchsafe.guard.program import end_like
from fetchsafe.guard.running import ProgramEnd, explain_failure, run_guarded
from fetchsafe.runtime.monitor import Notice
from fetchsafe.runtime.settings import Settings, env_flag

_LABEL = "fetchsafe: "


class CannotStart(FetchsafeError):
    """The program is there, and cannot be run. The code is a shell's."""

    kind = "usage"
    exit_code = 126


class NoSuchProgram(CannotStart):
    """The program is not there."""

    exit_code = 127


def run_program(options: dict[str, Any]) -> int:
    command, quiet = options["program"], options["quiet"]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise UsageError("there is no program to run", "fetchsafe run -- python train.py")
    settings = Settings.load(
        mirrors=options["mirrors"], connections=options["connections"], limit_rate=options["limit_rate"]
    )

    def say(notice: Notice) -> None:
        if notice.kind == "warning" or not (quiet or notice.kind == "retry"):
            start_line(sys.stderr)
            show(sys.stderr, [Line(notice.message, _LABEL, "yellow" if notice.kind == "warning" else "dim")])

    try:
        ending = run_guarded(command, settings, say, partial(fitted_hint, command="run"))
    except OSError as error:
        kind = NoSuchProgram if isinstance(error, FileNotFoundError) else CannotStart
        raise kind(f"cannot run {command[0]}: {error.strerror}", "check the program's name and permissions") from None
    with contextlib.suppress(KeyboardInterrupt):
        if ending.code and not ending.was_stopped:
            show(sys.stderr, _cause(ending, command, settings, quiet=quiet))
    if ending.ledger.folders and not quiet:
        show(sys.stderr, [Line(_summary(ending.ledger), _LABEL, "dim")])
    return end_like(ending.code)


def _cause(ending: ProgramEnd, command: list[str], settings: Settings, *, quiet: bool) -> list[Line]:
    from fetchsafe.cli.progress import Display
    from fetchsafe.cli.reports import finding_lines
    from fetchsafe.diagnose.explain import some_of

    try:
        with contextlib.closing(Display(quiet=quiet, bars=not env_flag("HF_HUB_DISABLE_PROGRESS_BARS"))) as display:
            report = explain_failure(ending, command, settings, display)
    except Exception as error:  # the exit code stays the program's, whatever goes wrong here
        return [Line(f"the program failed, and its models could not be checked: {error}", _LABEL, "yellow")]
    if report is None:
        return []
    sentences = report.answer if report.errors else report.answer[:-1]  # the last would call the error unknown
    faults = [finding for finding in report.findings if finding.severity in ("damage", "upstream")]
    hint, checked = None if report.ok else report.hint, some_of([str(target.path) for target in report.targets])
    failed = ending.ledger.failed_paths()
    if failed and all(finding.kind == "missing" for finding in faults):  # what is missing, we have failed to fetch
        sentences, hint = [f"It did not get {some_of(failed)}. No damage was found in the other files."], None
    elif report.ok and (
        undelivered := ending.ledger.undelivered()
    ):  # the program may have coped with that, so it is not called the cause
        fact = f"A request for {some_of(undelivered)} failed before the error."
        sentences = [f"{fact} The repo's files that are here match the originals.", *sentences[1:]]
    return [
        Line(f"the program failed; checked {checked or 'no files'}", _LABEL, "dim", verbatim=True),
        *finding_lines(faults),
        *(Line(sentence, _LABEL, "dim") for sentence in sentences),
        *([hint_line(fitted_hint(hint, "run"))] if hint else []),
    ]


def _summary(ledger: Ledger) -> str:
    fetched, repaired = ledger.count("fetched"), ledger.count("repaired")
    verified = counted(ledger.count("proven") + fetched + repaired, "file")
    others = {
        "edited": ledger.count("edited"),
        "not checked": ledger.count("unproven"),
        "damaged or not fetched": ledger.count("failed"),
    }
    rest = "".join(f"; {count:,} {words}" for words, count in others.items() if count)
    return f"{verified} verified, {fetched:,} fetched, {repaired:,} repaired{rest}"
