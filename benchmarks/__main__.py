"""python -m benchmarks [WORKLOAD…]"""

import argparse
import compileall
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import machine, results, tables
from benchmarks.measure import RunFailed
from benchmarks.runner import run_workload
from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS

_HERE = Path(__file__).parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time fetchsafe and its peers against the same server on loopback.",
        epilog="workloads:\n" + "\n".join(f"  {name:<20}{workload.title}" for name, workload in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--headline", action="store_true", help="only the main workloads, and their closest peers")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="timed runs after the warm-up (default: 3)")
    parser.add_argument("--dir", type=Path, help="where the tools write (default: tmpfs, if there is one)")
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=TOOLS, metavar="TOOL", help=", ".join(TOOLS))
    parser.add_argument("--scale", type=float, default=1, help="shrink sizes and counts, to try the harness")
    parser.add_argument("--without-sha", action="store_true", help="hide the CPU's SHA instructions from the tools")
    parser.add_argument("--report", action="store_true", help="run nothing; print and draw the saved results")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; there are {', '.join(WORKLOADS)}")
    if arguments.runs < 1 or arguments.scale <= 0:
        parser.error("--runs and --scale must be positive")
    if arguments.dir and not arguments.dir.is_dir():
        parser.error(f"{arguments.dir} is not a folder")
    return arguments


def run_and_save(name: str, arguments: argparse.Namespace, store: Path) -> bool:
    """Returns whether every tool finished with the right result."""
    workload = replace(WORKLOADS[name], without_sha=True) if arguments.without_sha else WORKLOADS[name]
    default = machine.disk_folder() if workload.too_big_for_memory else machine.memory_folder()
    outputs = (arguments.dir or default).resolve()
    try:
        outcomes = run_workload(
            workload,
            sources=default,
            outputs=outputs,
            runs=arguments.runs,
            scale=arguments.scale,
            tools=arguments.only,
            labels=(workload.headline or None) if arguments.headline else None,
        )
    except RunFailed as failure:
        print(f"{name}: {failure}", file=sys.stderr)
        return False
    if outcomes:
        saved = results.load(store)
        saved.setdefault(name, {}).setdefault(machine.file_system(outputs), {}).update(outcomes)
        results.save(store, saved, machine.describe())
    return not any(outcome.failed for outcome in outcomes.values())


def draw_chart(sections: list[results.Section], path: Path) -> None:
    if find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed.", file=sys.stderr)
        return
    from benchmarks import chart

    if chart.draw(sections, path):
        print(f"Drew {path}", file=sys.stderr)


def main() -> int:
    arguments = parse_arguments()
    # An installed package comes compiled, as the peers do; an editable one may not.
    compileall.compile_dir(_HERE.parent / "src", quiet=1)
    names = arguments.workloads or [name for name, each in WORKLOADS.items() if each.headline or not arguments.headline]
    # Scaled figures, and those without SHA instructions, must never mix with the others.
    is_real = arguments.scale == 1
    stem = ("results" if is_real else f"scale-{arguments.scale:g}") + ("-without-sha" if arguments.without_sha else "")
    store = _HERE / "results" / f"{stem}.json"
    finished = [] if arguments.report else [run_and_save(name, arguments, store) for name in names]

    sections = list(results.sections(results.load(store), WORKLOADS))
    asked = [section for section in sections if section.workload.name in names]
    caveat = "" if is_real else f" Scaled by {arguments.scale:g}: the verdicts mean nothing."
    caveat += " SHA instructions were hidden." if arguments.without_sha else ""
    print(
        f"{machine.describe()}.{caveat}",
        tables.measurements(asked),
        tables.verdicts(asked, only_measured=arguments.headline),
        sep="\n\n",
    )
    draw_chart(sections, _HERE.parent / "docs" / "performance.svg" if stem == "results" else store.with_suffix(".svg"))
    return 0 if all(finished) else 1


if __name__ == "__main__":
    sys.exit(main())
