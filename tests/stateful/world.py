"""One run's folders, cache and Hub. Every fetchsafe command goes through here, and so past the oracle."""

import contextlib
import os
import shlex
import shutil
import time
from collections import Counter

from tests.stateful import oracle
from tests.stateful.command import Command, command_in
from tests.stateful.disk import PLACES, Disk
from tests.stateful.history import History
from tests.stateful.repos import COMMITS, FIRST_HEAD, REPOS, commit_of

_LONG_AGO = 600


class World:
    """`story` has a line for all that happened, and `violations` pairs each with its command."""

    def __init__(self, programs):
        self.programs = programs
        self.root = programs.root
        shutil.rmtree(self.root, ignore_errors=True)
        self.root.mkdir()
        self.history = History()
        self.counts = Counter()
        self.exits = Counter()
        self.story = []
        self.violations = []
        self.hint = None
        self.last = None
        self._disk = None
        self._has_fresh_partials = False
        for id in REPOS:
            programs.repos[id].refs["main"] = COMMITS[id][FIRST_HEAD].sha

    def resolve(self, repo, revision):
        return commit_of(repo, self.programs.repos[repo].refs.get(revision or "main", revision))

    def tell(self, what, line):
        self.counts[what] += 1
        self.story.append(line)
        self._disk = None

    @property
    def disk(self):
        """Read again after each step that has told of a change."""
        self._disk = self._disk or Disk(self.root)
        return self._disk

    def fetchsafe(self, words, hub="up", is_hint=False, being_written=None, **apart):
        before = self.disk
        result = self.programs.fetchsafe([words[0], "--json", *words[1:]], hub, **apart)
        refs = {id: dict(repo.refs) for id, repo in self.programs.repos.items()}
        command = Command(words, hub, refs, self.root, before, Disk(self.root), result, is_hint, "other_user" in apart)
        command.being_written = being_written
        self.last = command
        self.violations += [(violation, command) for violation in oracle.judge(command, self.history)]

        self.hint = None
        with contextlib.suppress(ValueError):
            self.hint = command_in(result.json.get("hint"))
        self.exits[str(result.code)] += 1
        self.counts.update({"hints run": is_hint, "outages": hub != "up", "kills": result.code == "killed"})
        self.counts.update({"replacements": bool(command.replaced), "undone": command.asked.undo and result.code == 0})
        removed = [each for each in result.json.get("removed", ()) if each["kind"] == "old-revision"]
        self.counts.update({"revisions removed": len(removed), "copies shared": len(result.json.get("shared", ()))})
        self.counts["models updated"] += sum(each["state"] == "updated" for each in result.json.get("models", ()))
        marks = {
            "the hint": is_hint,
            f"Hub {hub}": hub != "up",
            "in another container": apart.get("elsewhere"),
            "as another user": apart.get("other_user"),
            f"killed at disk call {apart.get('die_at')}": result.code == "killed",
            f"exit {result.code}": result.code != "killed",
        }
        self.tell("commands", f"fetchsafe {shlex.join(words)}  # {', '.join(filter(marks.get, marks))}")
        self._disk = command.after
        if self._has_fresh_partials:
            self.let_time_pass()
        self._has_fresh_partials = result.code != 0 and not command.only_looks
        return command

    def let_time_pass(self):
        """Dates our partials and claims back, since fetchsafe waits many seconds to see whether fresh ones move."""
        for place in PLACES:
            for path in (self.root / place).glob(".fetchsafe/partial/*"):
                date_back(path)
                self._disk = None
        self._has_fresh_partials = False


def date_back(path):
    os.utime(path, (time.time() - _LONG_AGO,) * 2)
