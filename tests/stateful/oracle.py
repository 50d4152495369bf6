"""Judges each command by the disk before and after it. It shares no code with fetchsafe; README.md states the rules."""

import re
from typing import NamedTuple

from tests.stateful import space
from tests.stateful.apps import APPS, LM_STUDIO, OLLAMA, called_for
from tests.stateful.command import command_in, parse
from tests.stateful.disk import ASIDE, CACHED, FOLDERS, LOCK, MINE, cached, is_blob, is_content, is_within, place_of
from tests.stateful.proof import false_successes
from tests.stateful.repos import COMMITS, GGUF_REPO, REPOS, commit_of, etag, has_its_stated_length, is_weights, owners
from tests.stateful.work import holds_nothing, is_no_ones_work, is_plain_damage, is_work

KINDS = (
    "files destroyed",
    "false successes",
    "false alarms",
    "work displaced",
    "failed undos",
    "damage left",
    "names sent",
    "stray writes",
    "bad hints",
    "crashes",
    "bad cleaning",
)
_REPO_IN_REQUEST = re.compile(r"/(?:api/(?:resolve-cache/)?(?:model|dataset|space)s/)?([^/?]+/[^/?]+)")


class Violation(NamedTuple):
    """`kind` is one of KINDS, and `rule` is the same for all cases of one fault."""

    kind: str
    rule: str
    detail: str


def judge(command, history):
    """The violations, one for each rule that was broken. `history` then includes the command."""
    checks = (_losses, false_successes, _false_alarms, _displacements, _failed_undos, _damage_left, _names_sent)
    checks += (_stray_writes, _bad_hints, _crashes, space.bad_cleaning)
    who = command.verb + " --undo" * command.asked.undo + ", run as a hint" * command.is_hint
    found = {}
    for kind, check in zip(KINDS, checks, strict=True):
        for rule, detail in check(command, history):
            found.setdefault((kind, f"{who}: {rule}"), []).append(detail)
    history.learn(command)
    return [Violation(kind, rule, ", ".join(details[:3])) for (kind, rule), details in found.items()]


def _losses(command, history):
    """Invariant 1. Bytes must stay in their own folder, or in the cache, under any name or as a note of stretches."""
    before, after = command.before, command.after
    for path in command.changes:
        if path not in before.files or _may_be_cleaned(command, path):
            continue
        top = path.partition("/")[0]
        if _is_users_link(path, before.files[path]):
            links = (entry.link or "" for other, entry in after.files.items() if is_within(other, top))
            if not any(link.endswith(before.files[path].link.partition(f"/{MINE}/")[2]) for link in links):
                yield "a link to the user's file is gone", path
        if not _is_worth_keeping(command, history, path):
            continue
        old = before.kept(path)
        copies = [
            other
            for other in after.files
            if is_within(other, top) and after.kept(other) == old
            # A partial that happened to hold the same bytes already has not saved them.
            if is_content(other) or ASIDE in other or before.read(other) != old
        ]
        if not copies:
            yield f"{_whose(old)} is gone", path
        elif not any(is_content(other) or ASIDE in other for other in copies):
            history.adopted.add(old)


def _whose(data):
    if is_no_ones_work(data):
        return "a cut or holed file"
    return "a whole file of another repo" if owners(data) else "a file that may be the user's work"


def _is_users_link(path, entry):
    return f"/{MINE}/" in (entry.link or "") and (is_content(path) or ASIDE in path) and not path.endswith(".tmp")


def _is_worth_keeping(command, history, path):
    old = command.before.kept(path)
    if holds_nothing(old) or path.endswith("/.gitignore"):
        return False
    # A repair may mend a file and then set it aside as outdated. Undoing both removes the mended one.
    if is_content(path) or (command.asked.undo and ASIDE in path):
        return not owners(old) & command.repos_at(path)
    return ASIDE in path or old in history.adopted


def _may_be_cleaned(command, path):
    """What is set aside, a blob that no manifest lists, or what space.py allows.

    A link that loses its blob is a change of its own.
    """
    asked, place = command.asked, place_of(path)
    if not (command.verb == "clean" and asked.yes):
        return False
    if space.is_shared_twin(command, path) or space.is_of_old_revision(command, path):
        return True
    if place not in command.places:
        return False
    if is_blob(path):
        is_listed = place == OLLAMA and path.removeprefix(f"{OLLAMA}/") in called_for(command.before, OLLAMA)
        return asked.orphans and not is_listed
    return asked.set_aside and "/.fetchsafe/" in path


def _displacements(command, history):
    """Invariant 4. A content-addressed store is no place for work, except for edited text in the cache."""
    if command.verb == "get" or command.asked.replace_changed:
        return
    if command.being_written in command.replaced:
        yield "a file that a program is writing was replaced", command.being_written
    for path in command.replaced:
        is_stored = place_of(path) in CACHED or command.was_changed_through_link(path)
        if is_blob(path) or (is_stored and is_weights(path)) or _is_wrong_link(command.before, path):
            continue
        if is_work(path, command.before.read(path), command.repos_at(path)) and not _may_be_cleaned(command, path):
            yield f"the user's {'weights are' if is_weights(path) else 'edit is'} no longer in place", path
    for place in set(command.places) & set(FOLDERS) if command.is_check or command.verb == "update" else ():
        yield from _mixed_with_work(command, place)


def _is_wrong_link(disk, path):
    """Whether a name in a snapshot leads to the blob of another file."""
    if place_of(path) not in CACHED or "/blobs/" not in (link := disk.files[path].link or ""):
        return False
    *_, sha, name = path.split("/")
    return not link.endswith(etag(name, commit_of(CACHED[place_of(path)], sha).files.get(name, b"")))


def _mixed_with_work(command, place):
    """While any weights of a model are someone's work, no others are replaced or added."""
    old, new = command.before.content(place), command.after.content(place)
    for name in (name for name in new if is_weights(name) and old.get(name) != new[name]):
        models = [each for repo in REPOS for each in COMMITS[repo] if each.files.get(name) == new[name]]
        left = [(other, each.repo) for each in models for other in each.weights if other in new]
        if any(is_work(other, new[other], {repo}) for other, repo in left):
            yield "the repo's weights were put beside a fine-tune", f"{place}/{name}"


def _failed_undos(command, history):
    """Where nothing has been touched since, --undo brings back all that the last command had to keep."""
    last = history.undoable
    if not (command.asked.undo and last) or command.only_looks or command.result.code == "killed":
        return
    for place in set(command.places) & set(last.places):
        if any(is_within(path, place) for path in last.after.changes_to(command.before)):
            continue
        for path in (path for path in last.replaced if is_within(path, place)):
            old, new = last.before.files[path], command.after.files.get(path)
            is_due = _is_users_link(path, old) or _is_worth_keeping(last, history, path)
            if is_due and (new is None or (new.data, new.link) != (old.data, old.link)):
                yield "a file is not as it was", path


def _damage_left(command, history):
    """One plain `repair` mends a model that has nothing but damage, where the repo is known."""
    last = history.last
    if not command.repairs_unhindered:
        return
    if last and last.repairs_unhindered and last.words == command.words and last.refs == command.refs:
        is_untouched = not any(".fetchsafe/partial/" not in path for path in last.after.changes_to(command.before))
        for path in filter(is_content, command.changes) if is_untouched else ():
            yield "a second run found more to do", path
    for place in () if command.asked.revision or command.asked.lock else command.places:
        for path, right in _due_for_mending(command, history, place).items():
            if command.after.read(path) != right:
                yield "plain damage was not mended", path


def _due_for_mending(command, history, place):
    """{path: right bytes}."""
    disk, commit = command.before, history.origins.get(place)
    if place in CACHED:
        return {
            path: each.files[name]
            for each in command.commits(place)
            for name in each.weights
            if (entry := disk.files.get(path := f"{place}/snapshots/{each.sha}/{name}"))
            if (entry.link or "").endswith(etag(name, each.files[name]))
        }
    if place in APPS:
        right = called_for(disk, place)
    elif commit and command.asked.repo in (None, commit.repo) and disk.content(place).keys() <= commit.files.keys():
        has_file_list = any(name.startswith((".fetchsafe/records/", ".hfd/", ".git/")) for name in disk.below(place))
        is_stated = command.asked.repo and disk.below(f"{place}/.cache")
        right = {name: data for name, data in commit.files.items() if name in disk.content(place)}
        right = commit.files if history.recorded.get(place) else right if has_file_list or is_stated else {}
    else:
        return {}
    right = {f"{place}/{name}": data for name, data in right.items()}
    damaged = {path: data for path, data in right.items() if is_plain_damage(path, disk.read(path), data)}
    if command.asked.replace_changed:  # weights of another size may be another model
        damaged |= {path: data for path, data in right.items() if _may_be_edit_of(path, disk.read(path), data)}
    if place == OLLAMA:
        return right
    is_all_damage = all(path in damaged for path in right if is_weights(path))
    return damaged if is_all_damage or place in APPS else {}


def _may_be_edit_of(name, data, right):
    return data and not owners(data) and (len(data) == len(right) or not is_weights(name))


def _names_sent(command, history):
    """Without --guess, the Hub hears only of repos that the user, a tool's notes or an app's layout have named."""
    if command.asked.guess:
        return
    disk = command.before
    reads_apps = command.asked.duplicates or set(APPS) & set(command.places)
    named = {match[1] for match in map(_REPO_IN_REQUEST.match, command.result.requests) if match}
    for repo in sorted(named - set(command.words)):
        is_in_layout = cached(repo) in disk.entries or (repo == GGUF_REPO and reads_apps)
        notes = (entry.data or b"" for path, entry in disk.files.items() if not is_content(path))
        if repo not in COMMITS or not (is_in_layout or any(repo.encode() in note for note in notes)):
            yield "a guessed name reached the Hub without --guess", repo


def _false_alarms(command, history):
    """Invariant 3, and that `repair` leaves a healthy copy as it is."""
    if not command.is_check:
        return
    asked = command.asked
    for place in command.places:
        if place in CACHED:
            is_healthy = not asked.lock and history.is_healthy_in_cache(command.before, place)
        elif place in APPS:
            right = called_for(command.before, place)
            is_healthy = right and command.before.content(place) == right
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
    """Where no digest was saved and no weights match, a whole and sound fine-tune is not checked: it is no damage."""
    content, asked = command.before.content(place), command.asked
    notes = command.before.below(place).keys() - content.keys()
    weights = [data for name, data in content.items() if is_weights(name)]
    if asked.lock or not weights or not all(name.startswith((".hfd/", ".git/")) for name in notes):
        return
    if not all(
        data and has_its_stated_length(data) and not owners(data) and bytes(512) not in data for data in weights
    ):
        return
    if not (notes or asked.repo) and content != command.after.content(place):
        yield "a fine-tune was changed on a guess", place
    for finding in command.report.get("findings", ()) if command.verb != "repair" else ():
        is_here = place_of(command.relative(finding.get("folder") or ".")) == place
        if is_here and finding["severity"] == "damage" and is_weights(finding["path"]) and finding["path"] in content:
            yield "a fine-tune is called damaged", f"{place}/{finding['path']}"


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
            old, new = command.before.files[path], command.after.files.get(path)
            if command.verb == "clean":
                if not _may_be_cleaned(command, path):
                    yield "it changed a file that is no leftover", path
            elif place_of(path) not in command.places:
                if not (place_of(path) == LM_STUDIO and command.was_changed_through_link(path)):
                    yield "it changed a file outside its targets", path
            elif command.verb == "repair" and new and not (old.link or new.link) and old.mode != new.mode:
                yield "a replaced file did not keep its mode", path
        elif ASIDE in path and command.after.kept(path) and "/.cache/huggingface/" not in path:
            yield "hf upload would publish what was set aside", path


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
    if any(id and id not in COMMITS and id not in command.words for id in ids):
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
