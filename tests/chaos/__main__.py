"""The long chaos run: python -m tests.chaos --runs 1000 --jobs 4. It exits 1 if any promise was broken."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.chaos.scenario import Tally, run

_MUST_BE_ZERO = ("false successes", "bad files", "hangs", "crashes", "unfinished reruns")


def _isolate(home):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "FETCHSAFE_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(dict.fromkeys(("HOME", "USERPROFILE", "HF_HOME", "XDG_CONFIG_HOME"), home))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=4, help="runs at once; about twice the cores suits")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the others count up from it")
    options = parser.parse_args()

    total, began = Tally(), time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        _isolate(home)
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            for tally in pool.map(run, range(options.seed, options.seed + options.runs)):
                total.add(tally)
                for kind, seed, detail in tally.violations:
                    print(f"seed {seed}: {kind}: {detail}", file=sys.stderr)

    broken = Counter(kind for kind, _, _ in total.violations)
    lines = {"runs": total.counts.pop("runs", 0), "processes": total.exits.total(), "kills": total.exits["killed"]}
    lines |= total.counts
    lines["exits"] = ", ".join(f"{code}: {count}" for code, count in sorted(total.exits.items()))
    lines |= {kind: broken[kind] for kind in _MUST_BE_ZERO}
    lines["seconds"] = round(time.monotonic() - began)
    for name, value in lines.items():
        print(f"{name:<18} {value}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
