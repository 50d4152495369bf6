"""The reports of `list` and `update`, as lines."""

import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone

from fetchsafe.cli import screen
from fetchsafe.cli.reports import change_lines, finding_lines, moved_lines
from fetchsafe.cli.screen import Line, hint_line
from fetchsafe.core.report import Inventory, LocalModel, Report, Update
from fetchsafe.core.units import counted, human_duration, human_size, part_of

_HEADINGS = ("SIZE", "APP", "FORMAT", "REVISION", "USED", "STATE")
_COLOURS = {
    "current": "green",
    "updated": "bold green",
    "present": "",
    "pinned": "cyan",
    "downloading": "cyan",
    "failed": "bold red",
}
_WIDEST_FORMAT = 18
_CHANGES_SHOWN = 5
_ALIKE_SHOWN = 5
_COUNTED_AS = {"current": "current", "unknown": "not checked"}
_LABEL_WIDTH = 12


def inventory_lines(report: Inventory) -> Iterator[Line]:
    if report.models:
        yield from _table(report.models)
        yield Line("")
    asked_about = [model for model in report.models if model.state in ("gone", "gated", "unknown") or model.command]
    yield from _reasons(asked_about, report)
    outdated = sum(model.state == "outdated" for model in report.models)
    total = f"{counted(len(report.models), 'model')}, {human_size(report.size)}"
    yield Line(f"{total}{f'; {outdated:,} outdated' * bool(outdated)}." if report.models else "There are no models.")
    freeable = {"clean": report.bytes_in_leftovers, "clean --old-revisions": report.bytes_in_old_revisions}
    yield from (Line(f"{verb} could free up to {human_size(size)}.") for verb, size in freeable.items() if size)
    yield from _hint(report)


def _table(models: list[LocalModel]) -> Iterator[Line]:
    """The name comes last. In a terminal that is too narrow for that, each has a line to itself."""
    rows = [_HEADINGS, *map(_cells, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    names = ["NAME", *map(_name_of, models)]
    needed = sum(widths) + 2 * len(widths) + max(map(len, names))
    is_narrow = screen.is_terminal(sys.stdout) and needed > shutil.get_terminal_size().columns
    for model, name, (size, *rest) in zip([None, *models], names, rows, strict=True):
        cells = "  ".join([size.rjust(widths[0]), *map(str.ljust, rest, widths[1:])])
        colour = _COLOURS.get(model.state, "yellow") if model else "bold"
        if is_narrow:
            yield from [Line("", name, "bold")] if model else []
            yield Line("", f"  {cells}".rstrip(), colour)
        else:
            yield Line(name, f"{cells}  ", colour, verbatim=True)
        if model and (running := model.download):
            left = "" if running.seconds_left is None else f", {human_duration(running.seconds_left)} left"
            share = f"{running.done * 100 // max(running.total, 1)}%, {part_of(running.done, running.total)}"
            indent = " " * (widths[0] + 2 + 2 * is_narrow)
            yield Line(f"{share}, {human_size(running.bytes_per_second)}/s{left}", indent)


def _cells(model: LocalModel) -> tuple[str, ...]:
    shown = model.format or "-"
    if len(shown) > _WIDEST_FORMAT and ", " in shown:
        shown = f"{shown.partition(', ')[0]} +{shown.count(', ')}"
    branch = model.revision if model.revision not in ("main", "master") else None
    revision = branch or (model.commit or "-")[:8]
    return human_size(model.size), model.app or "-", shown, revision, _age(model.last_used), model.state


def _age(moment: str | None) -> str:
    if moment is None:
        return "-"
    days = (datetime.now(timezone.utc) - datetime.fromisoformat(moment)).days
    return "today" if days < 1 else f"{days} d ago" if days < 60 else f"{days // 30} mo ago"


def _name_of(model: LocalModel) -> str:
    """A path is shortened to begin at the current folder or the home folder."""
    for folder, short in ((os.getcwd(), os.curdir), (os.path.expanduser("~"), "~")):
        if os.path.join(model.name, "").startswith(os.path.join(folder, "")) and os.path.dirname(folder) != folder:
            return short + model.name[len(folder) :]
    return model.name


def _titled(model: LocalModel) -> str:
    branch = f"@{model.revision}" if model.app == "hf" and model.revision not in (None, "main") else ""
    return _name_of(model) + branch + (f" ({model.app})" if model.app not in (None, "hf") else "")


def _label(state: str) -> tuple[str, str]:
    return state.ljust(_LABEL_WIDTH), _COLOURS.get(state, "yellow")


def _reasons(models: Iterable[LocalModel], report: Report | None = None) -> Iterator[Line]:
    """Why each model is left. Many with one reason are counted. With `report`, its other findings follow."""
    groups = defaultdict(list)
    for model in models:
        groups[model.state, model.detail or ""].append(model)
    for (state, detail), group in groups.items():
        if len(group) > _ALIKE_SHOWN and not group[0].command:
            yield Line(counted(len(group), "model"), *_label(state), detail)
            continue
        for model in group:
            yield Line(_titled(model), *_label(state), detail)
            yield from [Line("", " " * (_LABEL_WIDTH + 2), command=model.command)] if model.command else []
    if isinstance(report, Inventory | Update):
        by_path = {model.path: model for model in report.models}
        for finding in report.findings:
            if finding.kind == "renamed":
                yield Line(_titled(by_path[str(finding.folder)]), *_label("renamed"), finding.detail)
            elif finding.folder not in by_path and finding.severity != "note":
                yield Line(str(finding.folder), *_label("not read"), finding.detail)


def plan_lines(plan: Update) -> Iterator[Line]:
    """What would change, and which models are left."""
    yield from _reasons((model for model in plan.models if model.state not in ("current", "outdated")), plan)
    due = [model for model in plan.models if model.state == "outdated"]
    for model in due:
        yield Line(_titled(model), *_label("outdated"), f"{_move(model)}, at most {human_size(model.bytes_to_fetch)}")
        yield from change_lines(model, _CHANGES_SHOWN)
    others = Counter(_COUNTED_AS.get(model.state, "left") for model in plan.models if model not in due)
    rest = ", ".join(f"{count:,} {word}" for word, count in sorted(others.items()))
    if due:
        cost = f"{counted(len(due), 'model')} to update: at most {human_size(plan.bytes_to_fetch)} to fetch."
        yield Line(f"{cost} Others: {rest}." if rest else cost)
    elif others["not checked"]:
        yield Line(f"No update was found: {rest}.")
    else:
        yield Line(f"Nothing to update: {rest}." if rest else "There are no models to update.")


def update_lines(report: Update, *, is_plan_shown: bool) -> Iterator[Line]:
    if not is_plan_shown:
        yield from plan_lines(report)
    if report._success == "updated":
        yield from _outcome_lines(report)
    elif any(model.state == "outdated" for model in report.models):
        yield Line("Nothing was changed.")
    yield from _hint(report)


def _outcome_lines(report: Update) -> Iterator[Line]:
    updated = [model for model in report.models if model.state == "updated"]
    for model in updated:
        yield Line(_titled(model), *_label("updated"), f"{_move(model)}, fetched {human_size(model.bytes_fetched)}")
    yield from _reasons(model for model in report.models if model.state == "failed")
    yield from finding_lines([each for each in report.findings if each.path != "." and not each.moved_to])
    yield from moved_lines(report)
    yield Line(f"Updated {counted(len(updated), 'model')}: fetched {human_size(report.bytes_fetched)}.")
    if report.bytes_in_old_revisions and "--old-revisions" not in (report.hint or ""):
        yield Line(f"clean --old-revisions could free up to {human_size(report.bytes_in_old_revisions)}.")


def _move(model: LocalModel) -> str:
    start = f"{model.commit[:8]} ->" if model.commit and model.commit != model.latest_commit else "to"
    return f"{start} {str(model.latest_commit)[:8]}"


def _hint(report: Report) -> list[Line]:
    return [hint_line(report.hint)] if report.hint else []
