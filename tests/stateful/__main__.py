"""The long stateful run: python -m tests.stateful --steps 20000 --jobs 4. It exits 1 if any rule was broken."""

import argparse
import sys
import time
from collections import Counter

from tests.stateful import pool, walk
from tests.stateful.oracle import KINDS
from tests.stateful.programs import OLD_HF_PYTHON, Programs


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.stateful", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help=f"in runs of {walk.LENGTH}")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the others count up from it")
    parser.add_argument("--jobs", type=int, default=4, help="runs at once; about twice the cores suits")
    parser.add_argument("--shrink", type=int, default=2, metavar="N", help="cases of each rule to shrink and show")
    parser.add_argument("--run", type=int, metavar="SEED", help="show every step of one run, and keep its folder")
    parser.add_argument("--product", metavar="DIR", help="run the fetchsafe package in DIR, not the installed one")
    return parser.parse_args()


def _replay(options):
    with Programs(options.product) as programs:
        cases = walk.run(programs, options.run, verbose=True).cases
        for case in cases:
            print(f"\n{case.title}\n{(walk.shrink(programs, case) if options.shrink else case).account}")
    return 1 if cases else 0


def main():
    options = _options()
    if not OLD_HF_PYTHON:
        print("FETCHSAFE_TEST_OLD_PYTHON is not set, so the current hf also plays 0.x", file=sys.stderr)
    if options.run is not None:
        return _replay(options)

    lengths = [min(walk.LENGTH, options.steps - done) for done in range(0, options.steps, walk.LENGTH)]
    total, began, by_rule = walk.Tally(), time.monotonic(), {}
    with pool.start(options.jobs, options.product) as processes:
        for tally in processes.map(pool.run, range(options.seed, options.seed + len(lengths)), lengths):
            total.add(tally)
            for case in tally.cases:
                by_rule.setdefault(case.violation.rule, []).append(case)
                print(case.title, file=sys.stderr)
        seconds = round(time.monotonic() - began)
        shortest = [sorted(cases, key=lambda case: len(case.steps))[: options.shrink] for cases in by_rule.values()]
        chosen = [case for cases in shortest for case in cases]
        for case, shrunk in zip(chosen, processes.map(pool.shrink, chosen), strict=True):
            print(f"\n{case.title}\n{shrunk.account}", file=sys.stderr)

    broken = Counter(case.violation.kind for case in total.cases)
    lines = {name: total.counts.pop(name, 0) for name in ("runs", "steps", "commands")}
    lines |= dict(sorted(total.counts.items()))
    lines["exits"] = ", ".join(f"{code}: {count}" for code, count in sorted(total.exits.items()))
    lines |= {kind: broken[kind] for kind in KINDS} | {"seconds": seconds}
    for name, value in lines.items():
        print(f"{name:<18} {value}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
