"""Findings as lines, grouped by where they are."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from fetchsafe.cli.screen import Line
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Finding, Target, described
from fetchsafe.core.units import counted, human_size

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


def finding_lines(
    findings: list[Finding],
    *,
    label: tuple[str, str] | None = None,
    summed: bool = False,
    alike_shown: int | None = None,
) -> list[Line]:
    """The worst first. A long run of one kind is cut short; `--json` has them all."""
    order = list(_LABELS)
    ranked = sorted(findings, key=lambda finding: order.index(finding.severity))
    totals = Counter((finding.severity, finding.kind) for finding in ranked)
    reasons = Counter(finding.detail for finding in ranked if finding.kind == "unproven")
    rows: list[tuple[tuple[str, str], str, str]] = []
    seen: Counter[tuple[str, str]] = Counter()
    for finding in ranked:
        key = finding.severity, finding.kind
        style = label or _label_of(finding)
        seen[key] += 1
        most = alike_shown or (
            totals[key] if finding.moved_to or label or finding.kind == "unproven" else _ALIKE_SHOWN[finding.severity]
        )
        if summed and finding.kind in _SUMMED and finding.size is not None:
            if seen[key] == 1:
                size = sum(other.size or 0 for other in ranked if other.kind == finding.kind)
                amount = finding.detail if totals[key] == 1 else human_size(size)
                rows.append((style, f"{counted(totals[key], _SUMMED[finding.kind])}, {amount}", ""))
        elif finding.kind == "unproven" and reasons[finding.detail] != 1 and not _is_named(finding):
            if count := reasons.pop(finding.detail, 0):
                rows.append((style, counted(count, "file"), finding.detail))
        elif seen[key] <= most:
            detail = described(finding)
            rows.append((style, detail, "") if finding.path == "." else (style, finding.path, detail))
        elif seen[key] == most + 1:
            rows.append((style, f"and {totals[key] - most:,} more of this kind", ""))
    label_width = max((len(style[0]) for style, _, _ in rows), default=0) + 2
    name_width = min(max((len(name) for _, name, detail in rows if detail), default=0), _WIDEST_NAME)
    return [
        Line(name.ljust(name_width) if detail else name, word.ljust(label_width), colour, detail)
        for (word, colour), name, detail in rows
    ]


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
