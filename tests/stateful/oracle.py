"""Judges each command by the disk before and after it. It shares no code with fetchsafe; README.md states the rules."""

from typing import NamedTuple

from tests.stateful.command import command_in, parse
from tests.stateful.disk import ASIDE, CACHED, FOLDERS, LOCK, is_content, is_within, place_of
from tests.stateful.proof import false_successes
from tests.stateful.repos import REPOS, has_its_stated_length, is_no_ones_work, is_weights, owners

KINDS = ("files destroyed", "false successes", "false alarms", "stray writes", "bad hints", "crashes")


class Violation(NamedTuple):
    """`kind` is one of KINDS, and `rule` is the same for all cases of one fault."""

    kind: str
    rule: str
    detail: str


def judge(command, history):
    """The violations, one for each rule that was broken. `history` then includes the command."""
    checks = (_losses, false_successes, _false_alarms, _stray_writes, _bad_hints, _crashes)
    who = f"{command.verb}, run as a hint" if command.is_hint else command.verb
    found = {}
    for kind, check in zip(KINDS, checks, strict=True):
        for rule, detail in check(command, history):
            found.setdefault((kind, f"{who}: {rule}"), []).append(detail)
    history.learn(command)
    return [Violation(kind, rule, ", ".join(details[:3])) for (kind, rule), details in found.items()]


def _losses(command, history):
    """Invariant 1. Bytes must stay in their own folder, or in the cache, under any name."""
    may_empty_aside = command.verb == "clean" and command.asked.set_aside and command.asked.yes
    for path in command.changes:
        old, place = command.before.files.get(path), place_of(path)
        if old is None or old.link or is_no_ones_work(old.data):
            continue
        if not (is_content(path) or ASIDE in path or old.data in history.adopted) or path.endswith("/.gitignore"):
            continue
        if may_empty_aside and "/.fetchsafe/" in path and place in command.places:
            continue
        if is_content(path):
            # The file that took its name shows which repo was at work.
            at_work = command.repos_at_work(place)
            if place not in CACHED:
                at_work = owners(command.after.read(path)) or at_work
            if owners(old.data) & at_work:
                continue
        top = path.partition("/")[0]
        copies = [
            other
            for other, entry in command.after.files.items()
            if is_within(other, top) and not entry.link and entry.data == old.data
            # A partial that happened to hold the same bytes already has not saved them.
            if is_content(other) or ASIDE in other or command.before.read(other) != old.data
        ]
        if not copies:
            whose = "a whole file of another repo" if owners(old.data) else "a file that may be the user's work"
            yield f"{whose} is gone", path
        elif not any(is_content(other) or ASIDE in other for other in copies):
            history.adopted.add(old.data)


def _false_alarms(command, history):
    """Invariant 3, and that `repair` leaves a healthy copy as it is."""
    if not command.is_check:
        return
    asked = command.asked
    for place in command.places:
        if place in CACHED:
            is_healthy = not asked.lock and history.is_healthy_in_cache(command.before, place)
        else:
            yield from _guessed_wrongly(command, place)
            commit = history.healthy_commit(command.before, place)
            if commit and asked.repo and asked.repo != commit.repo and not asked.lock:
                yield from _wrong_repo(command, history, place)
                continue
            is_healthy = commit and not _names_another_commit(command, place, commit)
        if is_healthy and command.calls_damaged(place):
            yield "a healthy copy is called damaged", place
        if is_healthy and command.before.content(place) != command.after.content(place):
            yield "a healthy copy was changed", place


def _guessed_wrongly(command, place):
    """With no notes and no word from the user, weights that are no repo's, nor a part of any, are the user's own."""
    content = command.before.content(place)
    weights = [data for name, data in content.items() if is_weights(name)]
    if command.asked.repo or command.asked.lock or content != command.before.below(place) or not weights:
        return
    if not any(data is None or owners(data) or is_no_ones_work(data) for data in weights):
        if content != command.after.content(place):
            yield "a fine-tune was changed on a guess", place
        if all(map(has_its_stated_length, weights)) and any(each["repo"] for each in command.reported(place)):
            yield "a fine-tune was taken for a repo", place


def _names_another_commit(command, place, commit):
    """Whether the user has said that the folder should hold something else, and its files do not contradict that."""
    asked = command.asked
    if asked.lock:
        pins = command.before.pins()
        return {pin["commit"] for repo, pin in pins.items() if asked.repo in (None, repo)} != {commit.sha}
    if asked.revision:
        return command.resolve(commit.repo, asked.revision) is not commit
    head = command.resolve(commit.repo, None)
    has_notes = any(name.startswith(".") for name in command.before.below(place))
    shares_weights = any(head.files.get(name) == commit.files[name] for name in commit.weights)
    return bool(asked.repo) and not has_notes and head is not commit and shares_weights


def _wrong_repo(command, history, place):
    if command.calls_damaged(place):
        yield "a healthy copy of another repo than --repo is called damaged", place
    elif len(command.places) == 1 and not command.asked.quick and command.result.code not in (3, "killed"):
        yield "a wrong --repo does not exit 3", f"{place}: exit {command.result.code}"
    for path in command.changes:
        if is_within(path, place):
            yield "a healthy copy of another repo than --repo was changed", path


def _stray_writes(command, history):
    for path in command.changes:
        if command.only_looks:
            yield "it was only to look, and wrote", path
        elif command.verb == "lock" and not path.removeprefix(".").startswith(LOCK):
            yield "it wrote more than the lock", path
        elif path in command.before.files and is_content(path):
            if place_of(path) not in command.places:
                yield "it changed a file outside its targets", path
            elif command.verb == "clean":
                yield "it changed a file that is no leftover", path


def _bad_hints(command, history):
    if command.is_hint and command.result.code == 2:
        yield "it cannot be run as printed", " ".join(command.words)
    hint = command.report.get("hint")
    try:
        words = command_in(hint)
    except ValueError:
        yield "a shell cannot split its hint", hint
        return
    if not words:
        return
    suggested = parse(words)
    ids = [suggested.repo, *(suggested.names[:1] if suggested.verb in ("get", "lock") else ())]
    if any(id and id not in REPOS and id not in command.words for id in ids):
        yield "its hint invents a repo id", hint
    folders = {command.relative(name) for name in suggested.names} & set(FOLDERS)
    if suggested.repo and suggested.repo != command.asked.repo and len(folders) > 1:
        yield "its hint applies one repo to several folders", hint


def _crashes(command, history):
    error = command.report.get("error") or {}
    if error.get("kind") == "internal":
        yield "an internal error", error["message"]
    elif command.result.code != "killed" and not (command.report and command.result.code in range(5)):
        yield "it died, hung or printed no JSON", f"exit {command.result.code}"
