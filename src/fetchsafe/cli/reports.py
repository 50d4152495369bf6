"""Each command's report and findings, as lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile

from fetchsafe.cli.screen import Line, hint_line
from fetchsafe.commands.hints import command
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import (
    Check,
    Cleaning,
    Download,
    Downloads,
    Explanation,
    FileResult,
    Finding,
    LocalModel,
    LockChange,
    Locking,
    Repair,
    Report,
    Target,
    described,
)
from fetchsafe.core.units import counted, human_duration, human_size

_LABELS = {
    "damage": ("damaged", "bold red"),
    "upstream": ("unloadable", "bold magenta"),
    "unchecked": ("not checked", "yellow"),
    "note": ("note", "cyan"),
}
_UNFINISHED = ("unfinished", "yellow")
_WIDEST_NAME = 44
_ALIKE_SHOWN = {"damage": 100, "upstream": 20, "unchecked": 5, "note": 5}
_SUMMED = {"orphan-blob": "unused file", "abandoned-partial": "unfinished download", "set-aside": "set-aside file"}
_STATUS_COLOURS = {
    "damaged": "bold red",
    "broken-upstream": "bold magenta",
    "unchecked": "yellow",
    "unfinished": "yellow",
    "no weights": "cyan",
    "partly pulled": "cyan",
}
STATUS_WORDS = {"unchecked": "not checked", "broken-upstream": "unloadable"}
_STATE_WORDS = {
    "fetched": "fetched",
    "repaired": "repaired or replaced",
    "copied": "copied from disk",
    "shared": "fetched by another process",
    "hashed": "already here and checked now",
    "unchanged": "unchanged since the last check",
    "failed": "failed",
}
_LEFTOVER_WORDS = {
    "set-aside": "set aside",
    "abandoned-partial": "leftover",
    "orphan-blob": "unused",
    "old-revision": "old",
    "stored-twice": "duplicate",
    **dict.fromkeys(("kept-blob", "kept-revision", "kept-copy"), "kept"),
}
_CLEANED_THINGS = {
    **dict.fromkeys(("old-revision", "kept-revision"), "revision"),
    **dict.fromkeys(("stored-twice", "kept-copy"), "duplicate"),
}
_MAY_BE_WORK = ("mismatch", "surplus", "zeroed", "malformed", "set-aside")
_NAMED_UP_TO = 3
_CHANGES_SHOWN = 20
_FAILURES_SHOWN = 50


def finding_lines(
    findings: list[Finding],
    *,
    label: tuple[str, str] | None = None,
    summed: bool = False,
    alike_shown: int | None = None,
) -> list[Line]:
    """The worst first. A long run of one kind is cut short; `--json` has them all."""
    rows = list(_finding_rows(findings, label, summed, alike_shown))
    label_width = max((len(style[0]) for style, _, _ in rows), default=0) + 2
    name_width = min(max((len(name) for _, name, detail in rows if detail), default=0), _WIDEST_NAME)
    return [
        Line(name.ljust(name_width) if detail else name, word.ljust(label_width), colour, detail)
        for (word, colour), name, detail in rows
    ]


def _finding_rows(
    findings: list[Finding], label: tuple[str, str] | None, summed: bool, alike_shown: int | None
) -> Iterator[tuple[tuple[str, str], str, str]]:
    """Each row's label with its colour, its subject, and its detail."""
    order = list(_LABELS)
    ranked = sorted(findings, key=lambda finding: order.index(finding.severity))
    totals = Counter((finding.severity, finding.kind) for finding in ranked)
    reasons = Counter(finding.detail for finding in ranked if finding.kind == "unproven")
    seen: Counter[tuple[str, str]] = Counter()
    for finding in ranked:
        key, style = (finding.severity, finding.kind), label or _label_of(finding)
        seen[key] += 1
        is_never_cut = finding.moved_to or label or finding.kind == "unproven"
        most = alike_shown or (totals[key] if is_never_cut else _ALIKE_SHOWN[finding.severity])
        if summed and finding.kind in _SUMMED and finding.size is not None:
            if seen[key] == 1:
                yield style, _sum_of_kind(finding, totals[key], ranked), ""
        elif finding.kind == "unproven" and reasons[finding.detail] != 1 and not _is_named(finding):
            if count := reasons.pop(finding.detail, 0):
                yield style, counted(count, "file"), finding.detail
        elif seen[key] <= most:
            yield (style, described(finding), "") if finding.path == "." else (style, finding.path, described(finding))
        elif seen[key] == most + 1:
            yield style, f"and {totals[key] - most:,} more of this kind", ""


def _sum_of_kind(first: Finding, count: int, findings: list[Finding]) -> str:
    size = sum(finding.size or 0 for finding in findings if finding.kind == first.kind)
    return f"{counted(count, _SUMMED[first.kind])}, {first.detail if count == 1 else human_size(size)}"


def _label_of(finding: Finding) -> tuple[str, str]:
    if finding.left_in_place:
        return "left", "yellow"
    if (finding.kind, finding.severity) == ("mismatch", "damage"):
        return "changed", "bold red"
    return _UNFINISHED if finding.unfinished else _LABELS[finding.severity]


def _is_named(finding: Finding) -> bool:
    """A file that is known to differ keeps its own line, while those that merely lack a digest are counted."""
    return finding.expected_size is not None


def grouped_lines(findings: list[Finding], *, headings: bool, label: tuple[str, str] | None = None) -> Iterator[Line]:
    groups = defaultdict(list)
    for finding in findings:
        groups[place_name(finding)].append(finding)
    for place, group in groups.items():
        commits = list(dict.fromkeys(finding.commit for finding in group if finding.commit))
        several = len({finding.folder for finding in group if finding.commit}) > 1
        for commit in commits if several else [None]:
            if (headings or several) and place:
                yield Line("")
                yield Line(f" at {commit[:8]}" if commit else "", place, "bold")
            mine = [f for f in group if not several or (f.commit or commits[0]) == commit]
            yield from finding_lines(mine, label=label, summed=label is None)


def place_name(item: Finding | Target) -> str:
    """A cached repo goes by its id, and a folder by its path: two folders may hold the same repo."""
    if item.model:
        return f"{item.model} ({item.app})"
    path, repo, repo_type = item.folder if isinstance(item, Finding) else item.path, item.repo, item.repo_type
    is_cached = repo and (path is None or RepoId(repo, repo_type or "model").cache_folder in path)
    return (repo_name(repo, repo_type) if is_cached else path) or ""


def repo_name(repo: str | None, repo_type: str | None) -> str | None:
    scheme, separator, name = (repo or "").rpartition("://")
    return repo if repo_type in ("model", None) else f"{scheme}{separator}{repo_type}s/{name}"


def download_lines(download: Download, seconds: float) -> Iterator[Line]:
    yield from _download_findings(download)
    if download.ok:
        size = human_size(sum(file.size for file in download.files))
        what = _repo_at_commit(download)
        yield Line(f"{what}: {counted(len(download.files), 'file')}, {size}", "verified ", "bold green")
    if download.bytes_fetched:
        kept = f", kept {human_size(download.bytes_kept)}" if download.bytes_kept else ""
        yield Line(_counts_by_state(download.files))
        yield from _reused_lines(download)
        yield Line(f"downloaded {human_size(download.bytes_fetched)}{kept}, in {human_duration(seconds)}")
    else:
        yield Line(f"{_counts_by_state(download.files)}; {human_duration(seconds)}")


def downloads_lines(report: Downloads, seconds: float, *, quiet: bool) -> Iterator[Line]:
    """A line for each download, what went wrong, and the total. A dry run's plans are left to `plans_lines`."""
    is_real = report._success != "planned"
    of_attempts = {id(finding) for download in report._attempts for finding in download.findings}
    failures = [finding for finding in report.findings if id(finding) not in of_attempts]
    for download in report._attempts if is_real else ():
        if not (quiet and download.ok):
            label = ("verified    ", "bold green") if download.ok else ("failed      ", "bold red")
            yield Line(_what_was_downloaded(download), *label)
        yield from moved_lines(download) if quiet and download.ok else _download_findings(download)
    yield from (Line(finding.detail, "not fetched ", "bold red") for finding in failures[:_FAILURES_SHOWN])
    if failures[_FAILURES_SHOWN:]:
        yield Line(f"and {len(failures) - _FAILURES_SHOWN:,} more; --json has them all", "not fetched ", "bold red")
    if is_real and not quiet:
        files = [file for download in report._attempts for file in download.files]
        fetched = human_size(sum(download.bytes_fetched for download in report._attempts))
        counts = f": {_counts_by_state(files, named_up_to=0)}" if files else ""
        yield Line(f"{len(report.paths):,} of {report._items:,} verified{counts}")
        yield Line(f"downloaded {fetched}, in {human_duration(seconds)}")


def plans_lines(report: Downloads) -> Iterator[Line]:
    for download in report.downloads:
        yield Line(f" -> {download.path}", _repo_at_commit(download), "bold", verbatim=True)
        yield from plan_lines(download)
        yield Line("")
    yield Line(f"{human_size(sum(download.bytes_to_fetch for download in report.downloads))} to fetch in all.")


def _repo_at_commit(download: Download) -> str:
    return f"{repo_name(download.repo, download.repo_type)} at {download.commit[:8]}"


def _what_was_downloaded(download: Download) -> str:
    files = download.files
    what = counted(len(files), "file") if files[1:] else files[0].path
    return f"{_repo_at_commit(download)}: {what}, {human_size(sum(file.size for file in files))}"


def _download_findings(download: Download) -> Iterator[Line]:
    repaired = {file.path for file in download.files if file.state == "repaired"}
    findings = [finding for finding in download.findings if finding.kind != "token-on-disk"]
    mended = [finding for finding in findings if finding.path in repaired and finding.size is not None]
    replaced = [finding for finding in mended if finding.moved_to or finding.kind in ("mismatch", "surplus")]
    failed = [finding for finding in findings if finding.severity == "unchecked"]
    yield from finding_lines([finding for finding in mended if finding not in replaced], label=("repaired", "green"))
    yield from finding_lines(replaced, label=("replaced", "yellow"))
    yield from finding_lines(failed, label=("failed", "bold red"), alike_shown=5)
    yield from finding_lines([f for f in findings if f.severity != "unchecked" and f not in mended])
    yield from moved_lines(download, replaced)


def _counts_by_state(files: list[FileResult], named_up_to: int = _NAMED_UP_TO) -> str:
    parts = []
    for state, word in _STATE_WORDS.items():
        if names := [file.path for file in files if file.state == state]:
            is_named = state == "hashed" and len(names) <= named_up_to < len(files)
            parts.append(f"{len(names):,} {word}" + (f" ({', '.join(names)})" if is_named else ""))
    return ", ".join(parts)


def _reused_lines(download: Download) -> Iterator[Line]:
    if files := [file for file in download.files if file.bytes_reused]:
        size = human_size(sum(file.bytes_reused for file in files))
        names = ", ".join(file.path for file in files) if len(files) <= _NAMED_UP_TO else counted(len(files), "file")
        yield Line(f"reused {size} from the earlier version of {names}")


def moved_lines(report: Report, replaced: Sequence[Finding] = ()) -> Iterator[Line]:
    findings = [*(report.repaired if isinstance(report, Repair) else []), *report.findings]
    moved = [finding for finding in findings if finding.moved_to]
    for finding in moved:
        yield Line(f"{finding.path} -> {finding.moved_to}", "set aside: ", "yellow", verbatim=True)
    changed = [finding for finding in (*moved, *replaced) if finding.kind in _MAY_BE_WORK]
    if folders := list(dict.fromkeys(finding.folder for finding in changed if finding.folder)):
        yield Line("If that was your own work, put it back with:", command=command("repair", ["--undo", *folders]))


def plan_lines(download: Download) -> Iterator[Line]:
    for file in download.files:
        state = "here" if file.state != "to-fetch" else "copy" if file.size and not file.bytes_to_fetch else "fetch"
        rest = f"{human_size(file.bytes_to_fetch)} left" if 0 < file.bytes_to_fetch < file.size else ""
        yield Line(f"{human_size(file.size):>9}  {file.path}", f"{state:<6}", "green" if state == "here" else "", rest)
    yield from finding_lines(download.findings)
    size = human_size(sum(file.size for file in download.files))
    here = f"{human_size(download.bytes_kept)} already here"
    yield Line(
        f"{counted(len(download.files), 'file')}, {size}: {here}, {human_size(download.bytes_to_fetch)} to fetch."
    )


def check_lines(report: Check, *, table: bool, quick: bool = False) -> Iterator[Line]:
    table = table and bool(report.targets)
    if table:
        yield from _table(report)
    # The table has said "no weights" already.
    findings = [f for f in report.findings if not (table and (f.kind, f.severity) == ("no-weights", "note"))]
    lines = grouped_lines(findings, headings=table or report._has_unnamed)
    yield from lines if table else _without_leading_gap(lines)
    if table:
        yield Line("")
    if report.targets:
        yield _summary(report, quick)
    if copies := [finding.size or 0 for finding in report.findings if finding.kind == "stored-twice"]:
        yield Line(f"Stored more than once: {human_size(sum(copies))}, in {counted(len(copies), 'further file')}.")
    yield from _hint(report)


def repair_lines(report: Repair, *, was_real: bool) -> Iterator[Line]:
    return _without_leading_gap(_repair_lines(report, was_real))


def undo_lines(report: Repair, *, was_real: bool) -> Iterator[Line]:
    label = ("restored" if was_real else "would restore", "green")
    yield from _without_leading_gap(grouped_lines(report.repaired, headings=True, label=label))
    yield from moved_lines(report)
    yield from grouped_lines(report.findings, headings=True)
    yield Line(f"Put back {counted(len(report.repaired), 'file')}." if was_real else "Nothing was changed.")
    yield from _hint(report)


def _without_leading_gap(lines: Iterator[Line]) -> Iterator[Line]:
    return dropwhile(lambda line: line == Line(""), lines)


def _repair_lines(report: Repair, was_real: bool) -> Iterator[Line]:
    are_many = len(report.targets) > 1
    headings = are_many or report._has_unnamed
    yield from grouped_lines(report.repaired, headings=headings, label=("repaired", "green"))
    yield from moved_lines(report, report.repaired)
    remaining = [finding for finding in report.findings if finding.severity != "note" or not are_many]
    if not was_real:
        remaining = [replace(finding, detail=finding.detail + _price(finding)) for finding in remaining]
    yield from grouped_lines(remaining, headings=headings)
    if headings and (report.repaired or remaining):
        yield Line("")
    if report.repaired:
        cost = f"fetched {human_size(report.bytes_fetched)}, kept {human_size(report.bytes_kept)}"
        files = {(finding.folder, finding.path) for finding in report.repaired}  # models may share one
        yield Line(f"Repaired {counted(len(files), 'file')}: {cost}.")
    if report.targets:
        yield _summary(report, False)
    if not was_real and report.status == "damaged":
        yield Line(f"A repair would reuse {human_size(report.bytes_kept)} that is on disk. Nothing was changed.")
    yield from _hint(report)


def _price(finding: Finding) -> str:
    if finding.bytes_to_fetch is None or finding.left_in_place:
        return ""
    if finding.bytes_to_fetch:
        return f"; would fetch {human_size(finding.bytes_to_fetch)}"
    return "; can be repaired without a download"


def explanation_lines(report: Explanation) -> Iterator[Line]:
    for target in report.targets:
        yield Line(target.path, "checked ", "dim", verbatim=True)
    yield from finding_lines([f for f in report.findings if f.severity != "note" or f.kind == "extra"])
    yield Line("")
    yield from map(Line, report.answer)
    if report.bytes_to_fetch:
        yield Line(f"A repair would fetch {human_size(report.bytes_to_fetch)}.")
    yield from _hint(report)


def locking_lines(report: Locking) -> Iterator[Line]:
    was_written = report.status == "locked"
    locked, updated = ("locked", "updated") if was_written else ("unlocked", "outdated")
    for change in report.repos:
        before, is_new = change.previous_commit, change.previous_commit is None
        at = f"{before[:8]} -> {change.commit[:8]}" if before and before != change.commit else change.commit[:8]
        name = repo_name(change.repo, change.repo_type)
        text = f"{name} {at}: {counted(change.files, 'file')}, {human_size(change.size)}"
        word = locked if is_new else updated if change.moves else "unchanged"
        yield Line(text, f"{word:<10}", "yellow" if change.moves and not was_written else "green")
        yield from () if is_new else change_lines(change)
    moving = sum(change.moves for change in report.repos)
    if was_written:
        yield Line(f"Wrote {report.path}", verbatim=True)
    else:
        yield Line(f"{counted(moving, 'pin')} would move. Nothing was written." if moving else "No pin would move.")
    yield from _hint(report)


def change_lines(change: LockChange | LocalModel, most: int = _CHANGES_SHOWN) -> Iterator[Line]:
    for word, paths in (("added", change.added), ("changed", change.changed), ("removed", change.removed)):
        yield from (Line(path, f"  {word:<8}") for path in paths[:most])
        if paths[most:]:
            yield Line(f"and {len(paths) - most:,} more", f"  {word:<8}")


def leftover_lines(findings: list[Finding], named: str) -> Iterator[Line]:
    """`named` is the folder that the user gave, which goes without saying."""
    for finding in findings:
        kind = "resumable" if finding.resumable else _LEFTOVER_WORDS.get(finding.kind, "skipped")
        name = repo_name(finding.repo, finding.repo_type) or (finding.folder if finding.folder != named else None)
        place = f"{name}: " if name else ""
        size = "" if finding.size is None else human_size(finding.size)
        why = finding.detail.removeprefix(size).lstrip(", ")
        why = why and f" ({why})"
        yield Line(f"{size:>9}  {place}{finding.path}{why}", f"{kind:<10}", "yellow", verbatim=True)


def cleaning_question(chosen: list[Finding]) -> str:
    copies = [finding for finding in chosen if finding.kind == "stored-twice"]
    removed = [finding for finding in chosen if finding.kind != "stored-twice"]
    parts = [f"remove {_things(removed)}"] * bool(removed) + [f"share the space of {_things(copies)}"] * bool(copies)
    return f"{' and '.join(parts).capitalize()}, {human_size(sum(finding.size or 0 for finding in chosen))}?"


def cleaning_lines(report: Cleaning) -> Iterator[Line]:
    listed = [finding for finding in report.findings if finding.severity == "note"]
    if report.shared:
        removed = f"removed {_things(report.removed)}, and " if report.removed else ""
        yield Line(f"Freed {human_size(report.bytes_freed)}: {removed}shared the space of {_things(report.shared)}.")
    elif report.removed:
        yield Line(f"Removed {_things(report.removed)}, {human_size(report.bytes_freed)}.")
    elif listed:
        listed = [finding for finding in listed if _LEFTOVER_WORDS.get(finding.kind) != "kept"] or listed
        size = sum(finding.size or 0 for finding in listed)
        yield Line(f"{_things(listed)}{f', {human_size(size)}' if size else ''}; nothing was removed.")
    else:
        yield Line("Nothing to clean.")
    yield from _hint(report)


def _things(findings: list[Finding]) -> str:
    counts = Counter(_CLEANED_THINGS.get(finding.kind, "file") for finding in findings)
    return " and ".join(counted(count, thing) for thing, count in counts.items())


def _table(report: Check) -> Iterator[Line]:
    rows = [("STATUS", "REVISIONS", "SIZE", "REPO")]
    by_place = defaultdict(list)
    for finding in report.findings:
        by_place[place_name(finding)].append(finding)
    for target in report.targets:
        name = place_name(target)
        is_unfinished = _is_unfinished(by_place[name])
        status = "unfinished" if is_unfinished else target.status
        for kind in ("partly-pulled", "no-weights"):
            if status != "damaged" and any(finding.kind == kind for finding in by_place[name]):
                status = kind.replace("-", " ")
        rows.append((status, str(len(target.commits)), human_size(target.size), name))
    width = max(len(STATUS_WORDS.get(row[0], row[0])) for row in rows) + 2
    for index, (status, revisions, size, name) in enumerate(rows):
        colour = _STATUS_COLOURS.get(status, "green") if index else ""
        yield Line(
            f"{revisions:>9}  {size:>8}  {name}", STATUS_WORDS.get(status, status).ljust(width), colour, verbatim=True
        )


def _is_unfinished(findings: list[Finding]) -> bool:
    """Whether all of the damage is files that an interrupted download has yet to fetch."""
    return {finding.unfinished for finding in findings if finding.severity == "damage"} == {True}


def _summary(report: Check, quick: bool) -> Line:
    files = sum(target.files for target in report.targets) - report._repeated_files
    size = sum(target.size for target in report.targets) - report._repeated_size
    total = f"{counted(files, 'file')}, {human_size(size)}"
    not_hashed = " Contents were not checked." if quick else ""
    if report.status == "damaged":
        return Line(_summary_of_damage(report, files, not_hashed))
    if report.status == "broken-upstream":
        broken = counted(_files_with(report, "upstream"), "file")
        return Line(f"No damage here, but the repo itself has {broken} that cannot load.{not_hashed}")
    if any(finding.kind == "other-model" for finding in report.findings):
        return Line("Not everything could be checked: some files seem to be another model, or another version.")
    if any(finding.left_in_place for finding in report.findings):
        return Line("Some files are not the repo's, nor damaged copies of them. They were left in place.")
    if {finding.kind for finding in report.findings if finding.severity != "note"} == {"no-weights"}:
        return Line(f"No damage in {total}, but there are no weights to load.{not_hashed}")
    if not report.ok:
        what = "not everything could be checked" if quick else "not all contents could be verified"
        return Line(f"No damage found, but {what}.{not_hashed}" if files else "Nothing was checked.")
    if any(finding.kind == "in-progress" for finding in report.findings):
        running = "A download is running, and what it has yet to fetch was not checked."
        return Line(f"No damage in {total}. {running}{not_hashed}")
    if quick:
        return Line(f"{total}: sizes and structure are sound.{not_hashed}", "structure-ok ", "green")
    return Line(f"{total}, {_what_was_proven(report.targets)}", "verified ", "bold green")


def _files_with(report: Check, severity: str) -> int:
    return len({(finding.folder, finding.path) for finding in report.findings if finding.severity == severity})


def _summary_of_damage(report: Check, files: int, not_hashed: str) -> str:
    damage = [finding for finding in report.findings if finding.severity == "damage"]
    damaged, cost = _files_with(report, "damage"), _cost_of_repair(damage, report.bytes_to_fetch)
    share = f"{damaged:,} of {counted(max(files, damaged), 'file')}"
    if _is_unfinished(damage):
        return f"A download is unfinished: {share} not here yet{cost}.{not_hashed}"
    if all(finding.left_in_place for finding in damage):
        left = sum(bool(finding.left_in_place) for finding in report.findings)
        return f"{counted(left, 'file')} left in place, as someone's work."
    is_changed = any(finding.kind == "mismatch" for finding in damage)
    return f"{share} damaged{' or changed' * is_changed}{cost}.{not_hashed}"


def _cost_of_repair(damage: list[Finding], known_bytes: int) -> str:
    has_unknowns = any(finding.commit and finding.bytes_to_fetch is None for finding in damage)
    if not known_bytes and (has_unknowns or not all(finding.repo for finding in damage)):
        return ""
    return f"; {'at least ' * has_unknowns}{human_size(known_bytes)} to fetch"


def _what_was_proven(targets: list[Target]) -> str:
    if unlisted := sum(not target.listed for target in targets):
        whose = "the repo" if len(targets) == 1 else counted(unlisted, "repo")
        limit = f"Without the file list of {whose}, a missing file or two swapped links may not show."
        return f"each matching the digest that it was saved under. {limit}"
    if any(target.app for target in targets):
        return "each matching the digest that it was published with."
    first = targets[0]
    if len(targets) == len(first.commits) == 1:
        return f"identical to {repo_name(first.repo, first.repo_type) or 'the repo'} at {first.commits[0][:8]}."
    return "identical to the originals."


def _hint(report: Report) -> Iterator[Line]:
    if report.hint:
        yield hint_line(report.hint)
