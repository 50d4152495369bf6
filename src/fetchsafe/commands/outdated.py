"""Asks the registries whether models are outdated, by the digests of the files held. Nothing is hashed or written."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fetchsafe.catalog import Tip
from fetchsafe.check.holdings import Holding
from fetchsafe.commands import hints
from fetchsafe.core.errors import UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList
from fetchsafe.core.report import Severity
from fetchsafe.core.text import shell_word
from fetchsafe.formats.base import Problem
from fetchsafe.names.carrying_over import Held, carry_over
from fetchsafe.names.reference import check_revision
from fetchsafe.names.roles import may_be_loaded, role_of
from fetchsafe.names.selection import Selection
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.ollama import OllamaModel
from fetchsafe.stores.scan import Trust

_STATE_BY_FAULT = {"no-repo": "gone", "no-revision": "gone", "gated": "gated"}


@dataclass(frozen=True)
class Change:
    """What a later commit means for a model, by the repo's names."""

    paths: list[str]
    """The files that the model then has."""
    added: tuple[str, ...]
    changed: tuple[str, ...]
    removed: tuple[str, ...]
    lost: tuple[str, ...]
    """The weights or data among `removed` that nothing replaces."""
    selections: Sequence[Selection]
    matters: bool


@dataclass(frozen=True)
class Standing:
    """A model's state, with the reason and the way on where it needs any."""

    holding: Holding
    state: str
    problem: Problem | None = None
    severity: Severity = "note"
    command: str | None = None
    hint: str | None = None
    tip: Tip | None = None
    latest: FileList | None = field(default=None, repr=False)
    """The branch's files, if it has moved on or the model's commit is not known."""
    change: Change | None = None

    def left(self, kind: str, detail: str, command: str | None = None, severity: Severity = "unchecked") -> "Standing":
        return replace(self, state="left", problem=Problem(kind, detail), severity=severity, command=command)

    def stopped_by(self, fault: Fault) -> "Standing":
        state, problem = _STATE_BY_FAULT.get(fault.kind, "unknown"), Problem(fault.kind, fault.detail)
        return Standing(self.holding, state, problem, "unchecked", hint=fault.hint, tip=self.tip)


def on_disk(holding: Holding) -> Standing:
    """What names and sizes alone tell."""
    if holding.is_downloading:
        return Standing(holding, "downloading", Problem("in-progress", "a download is running"))
    if holding.is_unfinished:
        return Standing(holding, "unfinished", Problem("missing", "its download was never finished"))
    if holding.absent:
        return Standing(holding, "incomplete", Problem("missing", f"{holding.absent[0]} is missing"))
    if resized := _resized(holding):
        return Standing(holding, "changed", Problem("mismatch", f"{resized[0]} has another size than the repo's file"))
    return _pinned(holding, holding.pinned_by) if holding.pinned_by else Standing(holding, "present")


def _resized(holding: Holding) -> list[str]:
    files, expected = holding.model.scan.files, holding.model.expected
    required = (name for name in holding.names if name in expected and expected[name].required)
    return [name for name in required if expected[name].entry.size != files[name].size]


def not_outdated(holding: Holding) -> Standing:
    """A model is not called current if a file that a loader reads is missing, or has the wrong size."""
    if any(map(may_be_loaded, (*holding.absent, *_resized(holding)))):
        return replace(on_disk(holding), severity="unchecked", command=to_repair(holding))
    return Standing(holding, "current")


def _pinned(holding: Holding, by: str) -> Standing:
    return Standing(holding, "pinned", Problem("pinned", f"it was fetched by {by}"))


def standings(session: Session, holdings: Sequence[Holding]) -> list[Standing]:
    """One request for each repo that has not moved, and its file list for each that has."""
    if session.settings.offline and (offline := session.catalog.unavailable):
        raise offline
    settled = {holding: _without_asking(holding) for holding in holdings}
    asked = {each: (each.repo, branch_of(each)) for each in holdings if each.repo and not settled[each]}
    tips = session.catalog.tips(asked.values())
    return [settled[each] or _compared(session, each, tips[asked[each]]) for each in holdings]


def branch_of(holding: Holding) -> str:
    assert holding.repo
    return holding.asked.revision or holding.repo.default_branch


def _without_asking(holding: Holding) -> Standing | None:
    """The standing of a model that no registry is asked about."""
    local, store = on_disk(holding), holding.store
    if local.state == "downloading":
        return local
    if isinstance(store, OllamaModel) and store.label:
        pull = f"ollama pull {shell_word(store.label.model, disk.WINDOWS)}"
        return local.left("other-updater", "only Ollama can update it", pull, "note")
    if holding.pinned_by:
        return _pinned(holding, holding.pinned_by)
    if not (holding.version and holding.repo) or holding.version.origin.may_be_uploaded:
        problem = Problem("no-source", "nothing says which repo it came from, and a guess is no ground for an update")
        hint = "to record where a model came from, use the repair command on it, with --repo"
        return Standing(
            holding, "unknown", problem, "unchecked" if store.is_named and not holding.is_extra else "note", hint=hint
        )
    try:
        check_revision(branch_of(holding))  # the notes may be a stranger's, and the revision goes into URLs
    except UsageError as error:
        return replace(local, state="unknown", problem=Problem("no-source", error.message), severity="unchecked")
    return replace(local, severity="unchecked", command=to_repair(holding)) if holding.is_unfinished else None


def to_repair(holding: Holding) -> str:
    return hints.command("repair", [holding.path])


def _compared(session: Session, holding: Holding, tip: Tip | Fault) -> Standing:
    assert holding.version
    current = not_outdated(holding)
    if isinstance(tip, Fault):
        return current.stopped_by(tip)
    if tip.is_tag:
        return _pinned(holding, f"the tag {holding.asked.revision}")
    held, expected = _noted_entries(holding), holding.model.expected
    current = replace(current, tip=tip)
    is_at_tip = holding.commit == tip.commit and all(
        expected[name].version.commit == tip.commit and expected[name].entry == held[path]
        for name, path in holding.repo_paths.items()
        if name in expected
    )
    if is_at_tip:
        return current
    try:
        latest = _latest_files(session, holding)
    except Fault as fault:
        return current.stopped_by(fault)
    change = change_between(holding, held, holding.version.file_list, latest)
    found = Standing(holding, "outdated", tip=tip, latest=latest, change=change)
    if change.matters:
        return found
    if None in held.values():
        why = "no digests were saved with its files; update --dry-run compares their contents"
        return replace(found, state="unknown", problem=Problem("unproven", why))
    return replace(current, latest=latest, change=change)


def _noted_entries(holding: Holding) -> dict[str, Entry | None]:
    """What each file was when it was last verified, or else what its notes say. None where neither tells."""
    scan, destination = holding.model.scan, holding.destination(holding.commit or "")
    destination.stamps.refresh()
    found = {}
    for name, path in holding.repo_paths.items():
        entry = found[path] = holding.noted(name)
        # An interrupted `get` leaves a folder's record ahead of its files.
        if holding.is_folder and (stamped := destination.stamps.digest_of(name, scan.files[name])):
            with contextlib.suppress(ValueError):
                verified = Entry(path, scan.files[name].size, Digest.parse(stamped))
                found[path] = entry if entry and entry[:3] == verified[:3] else verified
    return found


def _latest_files(session: Session, holding: Holding) -> FileList:
    """Of a huge repo, only the held files are listed, unless the update has to look among the others."""
    assert holding.repo
    held = [] if holding.asked.selections else list(holding.repo_paths.values())
    latest = session.catalog.file_list(holding.repo, branch_of(holding), patient=True, names=held)
    if latest.whole or not held or all(path in latest.entries for path in held):
        return latest
    return session.catalog.file_list(holding.repo, branch_of(holding), patient=True)


def change_between(
    holding: Holding, held: Mapping[str, Entry | None], before: FileList | None, latest: FileList
) -> Change:
    """A file without a known digest counts as changed if its size differs. If the repo lacks it, it may be anyone's."""
    sizes = {path: holding.model.scan.files[name].size for name, path in holding.repo_paths.items()}
    known = frozenset(path for path in held if held[path] or path in latest.entries)

    def differs(path: str) -> bool:
        old, new = held[path], latest.entries[path]
        return old.digest.hex != new.digest.hex if old else sizes[path] != new.size

    changed = sorted(path for path in known if path in latest.entries and differs(path))
    removed = sorted(known.difference(latest.entries))
    if holding.is_single:
        paths = sorted(known.intersection(latest.entries))
        return Change(paths, (), (*changed,), (*removed,), (*removed,), (), bool(changed or removed))
    selections, origin = holding.asked.selections, holding.version and holding.version.origin
    is_exact = bool(origin and origin.asked.revision and origin.selected and not selections)
    if not (selections or is_exact) and before and before.whole and known.issuperset(before.entries):
        selections = (Selection(),)  # another tool took the whole repo
    carried = carry_over(Held(known, before.entries if before else (), selections, is_exact), changed, latest.sizes())
    matters = bool(changed or removed) or any(role_of(path) != "other" for path in carried.newly_selected)
    matters = matters or _is_record_behind(holding, held, latest)
    added, lost = sorted(carried.paths - known), sorted(carried.lost)
    return Change(sorted(carried.paths), (*added,), (*changed,), (*removed,), (*lost,), selections, matters)


def _is_record_behind(holding: Holding, held: Mapping[str, Entry | None], latest: FileList) -> bool:
    """Whether files are newer than their saved digests, as when an update was killed after its last rename."""
    expected = filter(None, map(holding.model.expected.get, holding.names))
    saved = (each.entry for each in expected if each.trust is Trust.SAVED)
    has_moved = holding.commit != latest.commit
    return has_moved and any((now := held.get(old.path)) and now.digest.hex != old.digest.hex for old in saved)
