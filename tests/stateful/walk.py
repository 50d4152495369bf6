"""A seeded run of random steps, and the shortest list of those steps that still breaks the same rule."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field

from tests.stateful.choices import Chooser
from tests.stateful.oracle import Violation
from tests.stateful.programs import new_folder
from tests.stateful.world import World

LENGTH = 40


@dataclass
class Case:
    """A violation, with the steps up to it, the lines that tell them, and what the last command printed."""

    seed: int
    violation: Violation
    steps: list
    story: list
    output: str

    @property
    def title(self):
        return f"seed {self.seed}, step {len(self.steps)}: {': '.join(self.violation)}"

    @property
    def account(self):
        return "\n".join([*(f"    {line}" for line in self.story), f"  printed: {self.output}"])


@dataclass
class Tally:
    """What happened in one run or several."""

    counts: Counter = field(default_factory=Counter)
    exits: Counter = field(default_factory=Counter)
    cases: list = field(default_factory=list)

    def add(self, other):
        self.counts.update(other.counts)
        self.exits.update(other.exits)
        self.cases += other.cases


def output_of(command):
    report = command.report
    return f"{json.dumps(report) if report else command.result.stdout}\n{command.result.stderr}".strip()


def _take(world, seed, taken, step):
    """Takes a step, and returns the cases that it has brought."""
    known = len(world.violations)
    function, arguments = step
    function(world, **arguments)
    taken.append(step)
    found = world.violations[known:]
    return [Case(seed, violation, list(taken), list(world.story), output_of(command)) for violation, command in found]


def run(programs, seed, length=LENGTH, verbose=False):
    """A run goes on after a violation, so that a common fault hides no other. `verbose` also keeps the folder."""
    world = World(programs)
    chooser, taken, cases = Chooser(random.Random(seed), world), [], []
    while len(taken) < length:
        told, last = len(world.story), world.last
        step = chooser.next()
        cases += _take(world, seed, taken, step)
        if len(world.story) == told:
            taken.pop()  # it did not apply
        elif verbose:
            print(f"{len(taken):>2}.", "\n    ".join(world.story[told:]))
            if world.last is not last:
                print("   ", output_of(world.last).replace("\n", "\n    "))
    if verbose:
        print(f"kept {world.root.rename(new_folder() / 'run')}")
    return Tally(Counter(runs=1, steps=length) + world.counts, world.exits, cases)


def _replay(programs, case, steps):
    world = World(programs)
    taken = []
    for step in steps:
        for found in _take(world, case.seed, taken, step):
            if found.violation.rule == case.violation.rule:
                return found
    return None


def shrink(programs, case):
    """Leaves out ever smaller stretches of steps, until no single step can go."""
    size = len(case.steps) // 2
    while size:
        before, at = len(case.steps), 0
        while at < len(case.steps) - 1:
            fewer = case.steps[:at] + case.steps[min(at + size, len(case.steps) - 1) :]
            if found := _replay(programs, case, fewer):
                case = found
            else:
                at += size
        size = 1 if size == 1 and len(case.steps) < before else size // 2
    return case
