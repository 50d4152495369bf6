"""One fetchsafe command as the oracle sees it: what its words ask for, what it printed, the disk before and after."""

import argparse
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from tests.stateful.apps import APPS
from tests.stateful.disk import CACHE, CACHED, PLACES, Disk, cached, is_content, is_within, place_of
from tests.stateful.programs import Result
from tests.stateful.repos import COMMITS, GGUF_REPO, REPOS, commit_of, owners
from tests.support.hints import words_of

_ALARMS = ("damage", "upstream")


class _Parser(argparse.ArgumentParser):
    """Reads the flags that the steps and the hints use."""

    def __init__(self):
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("names", nargs="*")
        for flag in ("repo", "revision", "local-dir", "lock", "cache-dir", "repo-type", "endpoint", "weights"):
            self.add_argument(f"--{flag}", nargs="?")
        for flag in ("include", "exclude"):
            self.add_argument(f"--{flag}", action="append", default=[])
        for flag in ("quick", "offline", "dry-run", "set-aside", "update", "force-download"):
            self.add_argument(f"--{flag}", action="store_true")
        for flag in ("all", "guess", "undo", "replace-changed", "orphans", "old-revisions", "duplicates", "hard-links"):
            self.add_argument(f"--{flag}", action="store_true")
        self.add_argument("--yes", "-y", action="store_true")


_PARSER = _Parser()


def parse(words):
    options = _PARSER.parse_known_intermixed_args(words[1:])[0]
    options.verb = words[0]
    return options


def command_in(hint):
    """The words after "fetchsafe " as a shell splits them, or None. Raises ValueError if no shell could."""
    _, found, rest = (hint or "").partition("fetchsafe ")
    return words_of(rest) if found else None


@dataclass
class Command:
    """`refs` is {repo: {branch or tag: commit hash}} as the Hub had them."""

    words: list
    hub: str
    refs: dict
    root: Path
    before: Disk
    after: Disk
    result: Result
    is_hint: bool = False
    other_user: bool = False
    being_written: str | None = None

    @cached_property
    def asked(self):
        return parse(self.words)

    @property
    def verb(self):
        return self.words[0]

    @property
    def report(self):
        return self.result.json

    @property
    def api_answers(self):
        return self.hub in ("up", "files limited") and not self.asked.offline

    @property
    def only_looks(self):
        return self.verb in ("verify", "audit") or self.asked.dry_run or (self.verb == "clean" and not self.asked.yes)

    @property
    def is_check(self):
        return self.verb in ("verify", "audit", "repair") and not self.asked.undo

    @property
    def repairs_unhindered(self):
        is_hindered = self.only_looks or self.asked.offline or self.hub != "up" or self.result.code == "killed"
        return self.verb == "repair" and self.is_check and not (is_hindered or self.being_written)

    def relative(self, path):
        return Path(os.path.relpath(self.root / path, self.root)).as_posix()

    @cached_property
    def targets(self):
        """The paths that it was told to work on."""
        asked = self.asked
        if self.verb == "lock":
            return []
        if self.verb == "get" and asked.local_dir:
            return [self.relative(asked.local_dir)]
        if asked.all or (asked.duplicates and not asked.names):
            return [CACHE, *APPS]
        names = asked.names[:1] if self.verb == "get" else asked.names
        return [cached(name) if name in REPOS else self.relative(name) for name in names] or [CACHE]

    @cached_property
    def places(self):
        return [p for p in PLACES if any(is_within(p, target) or is_within(target, p) for target in self.targets)]

    def resolve(self, repo, revision):
        return commit_of(repo, self.refs.get(repo, {}).get(revision or "main", revision))

    def selection(self, commit):
        """The names that a `get` asked for."""
        named, include, exclude = self.asked.names[1:], self.asked.include, self.asked.exclude
        pin = self.before.pins().get(commit.repo) if self.asked.lock else None
        return [
            name
            for name in (pin["files"] if pin else commit.files)
            if not (named or include) or name in named or any(fnmatchcase(name, glob) for glob in include)
            if not any(fnmatchcase(name, glob) for glob in exclude)
        ]

    def reported(self, place):
        """The entries of `targets` in the report that speak of this place."""
        return [each for each in self.report.get("targets", ()) if place_of(self.relative(each["path"])) == place]

    def commits(self, place):
        """The commits that the report says this place was compared with. They may be of several repos."""
        found = (commit_of(repo, sha) for each in self.reported(place) for sha in each["commits"] for repo in REPOS)
        return list(dict.fromkeys(filter(None, found)))

    def calls_damaged(self, place):
        findings = [*self.report.get("findings", ()), *self.report.get("repaired", ())]
        folders = [each["folder"] for each in findings if each["severity"] in _ALARMS and each.get("folder")]
        is_named = any(place_of(self.relative(folder)) == place for folder in folders)
        return is_named or any(each["status"] == "damaged" for each in self.reported(place))

    def repos_at_work(self, place):
        """The repos that it was to fetch or mend in this place."""
        if place in CACHED:
            return {CACHED[place]}
        if place in APPS:
            return {GGUF_REPO}
        if self.asked.undo:
            return set(REPOS)  # it takes away what an earlier command fetched
        if self.verb == "get":
            return set(self.asked.names[:1] or self.before.pins())
        if self.verb == "update" and self.result.code != "killed":
            rows = (each for each in self.report.get("models", ()) if place_of(self.relative(each["path"])) == place)
            return {each["repo"] for each in rows}
        if self.verb not in ("repair", "update"):
            return set()
        if self.asked.repo:
            return {self.asked.repo}
        if self.result.code == "killed":  # it has not said, so any repo in the folder's notes
            notes = b"".join(data or b"" for name, data in self.before.below(place).items() if name.startswith("."))
            return {repo for repo in REPOS if any(commit.sha.encode() in notes for commit in COMMITS[repo])}
        return {commit.repo for commit in self.commits(place)}

    def repos_at(self, path):
        """In a folder, the file that took this name shows which repo was at work."""
        place = place_of(path)
        taken_by = set() if place in CACHED or self.asked.undo else owners(self.after.read(path))
        return taken_by or self.repos_at_work(place)

    @cached_property
    def changes(self):
        return self.before.changes_to(self.after)

    @cached_property
    def replaced(self):
        """The models' and users' files that are gone, or now read differently."""
        held = (path for path in self.changes if is_content(path) and self.before.read(path) is not None)
        return [path for path in held if self.before.read(path) != self.after.read(path)]

    def was_changed_through_link(self, path):
        """Whether this is a link that is as it was, to a blob that is not."""
        old, new = self.before.files.get(path), self.after.files.get(path)
        return bool(old and new and old.link and old.link == new.link and "/blobs/" in old.link)
