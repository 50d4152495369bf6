"""Each command: call the API with the parsed flags, and hand the report to the screen."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from fetchsafe import api
from fetchsafe.cli import reports
from fetchsafe.cli.progress import Display
from fetchsafe.cli.reports import finding_lines, grouped_lines
from fetchsafe.cli.screen import Line, show
from fetchsafe.commands.arguments import Texts, selection_of
from fetchsafe.core.errors import FetchsafeError, NoSuchFileError, NotFoundError, UsageError
from fetchsafe.core.report import Cleaning, Download, Downloads, Finding, Report, Update
from fetchsafe.core.text import printable
from fetchsafe.core.units import counted, human_size
from fetchsafe.names.reference import other_registry
from fetchsafe.runtime.settings import Settings, absolute, checked_connections, env_flag
from fetchsafe.session import open_session
from fetchsafe.stores.lockfile import read_lock

Options = dict[str, Any]

_ASK_ABOVE = 3 * 10**9
_HFD_THREADS, _HFD_JOBS = 4, 5


@dataclass
class Run:
    """Shows one command's result in the form that the flags ask for."""

    display: Display
    json: bool
    quiet: bool

    def report(self, report: Report, lines: Iterable[Line]) -> Report:
        self.display.close()
        if self.quiet:
            lines = [*finding_lines([f for f in report.findings if f.severity != "note"]), *reports.moved_lines(report)]
        if not self.json:
            show(sys.stdout, lines)
        return report

    def download(self, work: Callable[[], Download]) -> Download:
        began = time.monotonic()
        try:
            download = work()
        except FetchsafeError as error:
            if isinstance(error.report, Download):
                self._summarise(error.report, began)
            raise
        if download.status == "planned":
            self.display.close()
            show(sys.stdout, [] if self.json else reports.plan_lines(download))
            return download
        self._summarise(download, began)
        if not self.json:
            _print_path(str(download.path))
        return download

    def downloads(self, work: Callable[[], Downloads]) -> Downloads:
        began = time.monotonic()
        try:
            report = work()
        except FetchsafeError as error:
            if isinstance(error.report, Downloads):
                self._summarise_all(error.report, began)
            raise
        self._summarise_all(report, began)
        return report

    def _summarise_all(self, report: Downloads, began: float) -> None:
        self.display.close()
        show(sys.stderr, reports.downloads_lines(report, time.monotonic() - began, quiet=self.quiet))
        if report._success == "planned":
            show(sys.stdout, [] if self.json else reports.plans_lines(report))
        elif not self.json:
            for path in report.paths:
                _print_path(str(path))

    def ask(self, question: str) -> bool:
        self.display.close()
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        try:
            return sys.stdin.readline().strip().lower() in ("y", "yes")
        except OSError:  # the terminal has gone
            return False

    def with_guess(self, options: Options) -> Options:
        """Without --guess, a person at a terminal is asked before a guessed name is sent."""

        def ask(name: str) -> bool:
            return self.ask(
                f"Nothing names this model's repo. Send folder names, such as {printable(name)}, to the Hub?"
            )

        may_ask = _can_ask() and not (self.quiet or self.json or options.get("yes"))
        return options | {"guess": options["guess"] or (ask if may_ask else None)}

    def _summarise(self, download: Download, began: float) -> None:
        self.display.close()
        elapsed = time.monotonic() - began
        show(sys.stderr, reports.moved_lines(download) if self.quiet else reports.download_lines(download, elapsed))


def _can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def _is_watched() -> bool:
    """Whether nothing suggests a script, such as one that takes the printed path, or a job in the background."""
    if not (_can_ask() and sys.stdout.isatty()) or env_flag("CI"):
        return False
    try:
        return sys.platform == "win32" or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # it is not this process's own terminal
        return False


def _print_path(path: str) -> None:
    """A script gets the path's own bytes, whatever the locale."""
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        print(printable(path))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(os.fsencode(path + os.linesep))


def get(run: Run, options: Options) -> Report:
    """A word after the first is a file if the first repo has it. docs/downloading.md has the whole rule."""
    _recover_repo(options)
    repo, words, lists = options.pop("repo"), options.pop("files"), options.pop("input_file") or []
    if repo == "-":
        repo, lists = None, [*lists, "-"]
    if lists:
        if words:
            raise UsageError("files cannot be named beside a list", "put their URLs in the list")
        return _get_many(run, options, repo, [_standard_input() if name == "-" else name for name in lists])
    if repo is None:
        return _get_locked(run, options)
    if words and all("://" in word for word in words):
        return _get_many(run, options, [repo, *words])
    try:
        return _get_one(run, options, repo, words)
    except NoSuchFileError as error:
        if not (words and error.other_repos == tuple(words)) or options["output"] is not None:
            raise
        if other_registry(repo.strip()):  # the word may be a private file's name, which the Hub was not told
            raise NoSuchFileError(error.message, "if it is a repo, give its URL, or write hf://org/name") from None
    try:
        return _get_many(run, options | {"must_exist": True}, [repo, *words])
    except NotFoundError as error:
        if error.report:
            raise
        raise NoSuchFileError(f"{error.message}; nor has the first repo such a file or folder", error.hint) from None


def _get_one(run: Run, options: Options, repo: str, files: list[str]) -> Report:
    def choose_quant(sizes: dict[str, int]) -> str | None:
        from fetchsafe.cli.quants import ask_for_quant

        run.display.close()
        return ask_for_quant(sizes)

    may_ask = not (run.quiet or run.json or options["dry_run"]) and _is_watched()
    asking = choose_quant if may_ask else None
    return run.download(partial(api.get, repo, files, **options, progress=run.display, choose_quant=asking))


def _get_locked(run: Run, options: Options) -> Report:
    if options["lock"] is None:
        raise UsageError("name a repo to download", "fetchsafe get org/model")
    lock, options["repo_type"] = read_lock(absolute(options["lock"])), None
    pins = [lock.only(None)] if options["local_dir"] else lock.matching(None)
    repos = [str(pin.file_list.repo) for pin in pins]
    return _get_one(run, options, repos[0], []) if len(repos) == 1 else _get_many(run, options, repos)


def _get_many(run: Run, options: Options, repos: Texts, lists: list[str | IO[bytes]] | None = None) -> Report:
    if options.pop("output") is not None:
        raise UsageError("--output is for one file", "use --local-dir, or give each file its destination in a list")
    return run.downloads(partial(api.get_many, repos, input_file=lists, **options, progress=run.display))


def _standard_input() -> IO[bytes]:
    if sys.stdin is None:
        raise UsageError("standard input is closed", "name the list's file after --input-file")
    if sys.stdin.isatty():
        show(sys.stderr, [Line(f"Paste the list, and end it with Ctrl-{'Z' if os.name == 'nt' else 'D'}.")])
    return sys.stdin.buffer


def _recover_repo(options: Options) -> None:
    """In `get --include '*.json' org/model`, the patterns have swallowed the repo."""
    for patterns in (options["exclude"], options["include"]):
        is_open = options["repo"] is None and options["lock"] is None and not options["input_file"]
        if is_open and patterns and patterns[1:] and not any(sign in patterns[-1] for sign in "*?["):
            options["repo"] = patterns.pop()


def hfd(run: Run, options: Options) -> Report:
    from fetchsafe.commands.get import get_as_hfd

    try:
        threads, jobs = (None if options[flag] is None else checked_connections(options[flag]) for flag in "xj")
    except ValueError as error:
        raise UsageError(f"-x and -j: {error}", "fetchsafe hfd --help") from None
    most = min((threads or _HFD_THREADS) * (jobs or _HFD_JOBS), 32) if threads or jobs else None
    token = options["hf_token"] or None
    settings = Settings.load(
        token=token,
        mirrors=options["mirrors"],
        connections=most,
        limit_rate=options["limit_rate"],
        retry_for=options["retry_for"],
    )
    settings = replace(settings, connections_per_file=threads or 0)
    selection = selection_of(None, options["include"], options["exclude"], options["weights"], options["variant"])
    where = {key: options[key] for key in ("dataset", "revision", "local_dir", "allow_broken_upstream", "space_check")}

    def work() -> Download:
        with open_session(settings, run.display) as session:
            return session.loop.call(partial(get_as_hfd, session, options["repo"], selection, **where))

    return run.download(work)


def verify(run: Run, options: Options) -> Report:
    report = api.verify(**run.with_guess(options), progress=run.display)
    return run.report(report, reports.check_lines(report, table=len(report.targets) > 1, quick=options["quick"]))


def audit(run: Run, options: Options) -> Report:
    folder = options.pop("folder")
    if folder is not None and options.pop("all"):
        raise UsageError("--all finds the models by itself", "drop --all, or list the folder in the config file")
    report = (api.audit if folder is None else partial(api.verify, folder))(
        **run.with_guess(options), progress=run.display
    )
    return run.report(report, reports.check_lines(report, table=True, quick=options["quick"]))


def repair(run: Run, options: Options) -> Report:
    options = run.with_guess(options)
    needs_no_answer, was_real = options.pop("yes") or not _can_ask(), options["undo"] and not options["dry_run"]

    def confirm(cost: int) -> bool:
        nonlocal was_real
        is_agreed = (
            needs_no_answer or cost <= _ASK_ABOVE or run.ask(f"This fetches up to {human_size(cost)}. Go ahead?")
        )
        was_real = was_real or is_agreed
        return is_agreed

    def may_replace(left: list[Finding]) -> bool:
        run.display.close()
        show(sys.stderr, grouped_lines(left, headings=True))
        return run.ask(f"Replace {counted(len(left), 'file')} with the repo's? repair --undo puts them back.")

    options["replace_changed"] = options["replace_changed"] or (not needs_no_answer and may_replace)
    report = api.repair(**options, confirm=confirm, progress=run.display)
    lines = reports.undo_lines if options["undo"] else reports.repair_lines
    return run.report(report, lines(report, was_real=was_real))


def list_models(run: Run, options: Options) -> Report:
    from fetchsafe.cli.models import inventory_lines

    report = api.list_models(**options, progress=run.display)
    return run.report(report, inventory_lines(report))


def update(run: Run, options: Options) -> Report:
    from fetchsafe.cli.models import plan_lines, update_lines

    needs_no_answer, was_shown = options.pop("yes") or not _can_ask(), False

    def confirm(plan: Update) -> bool:
        nonlocal was_shown
        was_shown = not ((run.json or run.quiet) and needs_no_answer)
        run.display.close()
        show(sys.stderr if run.json else sys.stdout, plan_lines(plan) if was_shown else [])
        return needs_no_answer or run.ask("Go ahead?")

    report = api.update(**options, confirm=confirm, progress=run.display)
    if run.quiet:  # unlike a file's finding, a model's says nothing without its name
        serious = [finding for finding in report.findings if finding.severity != "note"]
        lines = [*grouped_lines(serious, headings=True), *reports.moved_lines(report)]
        return replace(run, quiet=False).report(report, lines)
    return run.report(report, update_lines(report, is_plan_shown=was_shown))


def explain(run: Run, options: Options) -> Report:
    from fetchsafe.diagnose.logs import MAX_LOG_BYTES

    name = options.pop("log")
    from_stdin = name in (None, "-")
    if from_stdin and (sys.stdin is None or (name is None and sys.stdin.isatty())):
        raise UsageError("there is no log to read", "python load.py 2>&1 | fetchsafe explain")
    try:
        with nullcontext(sys.stdin.buffer) if from_stdin else open(absolute(name), "rb") as file:
            log = file.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        hint = "name a text file; a model's folder goes after --path"
        raise UsageError(f"cannot read the log {name or 'on stdin'}: {error.strerror}", hint) from None
    report = api.explain(log, **run.with_guess(options), progress=run.display)
    return run.report(report, reports.explanation_lines(report))


def lock(run: Run, options: Options) -> Report:
    report = api.lock(**{key: value for key, value in options.items() if value is not None}, progress=run.display)
    return run.report(report, reports.locking_lines(report))


def clean(run: Run, options: Options) -> Report:
    named, is_agreed = options["folder"] or options["cache_dir"], options.pop("yes")
    folder, was_listed = absolute(named) if named else Settings.load().cache_dir, list[Finding]()

    def ask(listed: Cleaning, chosen: list[Finding]) -> bool:
        was_listed.extend(listed.findings)
        run.display.close()
        show(sys.stderr if run.json else sys.stdout, reports.leftover_lines(listed.findings, folder))
        return run.ask(reports.cleaning_question(chosen))

    report = api.clean(**options, confirm=is_agreed or (_can_ask() and ask), progress=run.display)
    shown = set(was_listed)
    news = [each for each in (*report.removed, *report.shared, *report.findings) if each not in shown]
    return run.report(report, [*reports.leftover_lines(news, folder), *reports.cleaning_lines(report)])


def serve(run: Run, options: Options) -> Report:
    from fetchsafe.runtime.system import require_extra

    for module in ("aiohttp", "prometheus_client"):
        require_extra("serve", module)
    from fetchsafe.cli.serving import serve_until_stopped

    serve_until_stopped(options, as_json=run.json, quiet=run.quiet)
    raise SystemExit(0)  # its result was printed when it began


def fleet(run: Run, options: Options) -> Report:
    from fetchsafe.cli.fleets import run_fleet

    return run_fleet(options, run.display, as_json=run.json, quiet=run.quiet)


COMMANDS: dict[str, Callable[[Run, Options], Report]] = {
    command.__name__: command
    for command in (get, hfd, verify, audit, repair, update, explain, lock, serve, fleet, clean)
} | {"list": list_models}
