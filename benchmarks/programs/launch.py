"""launch.py REPORT COMMAND…: run a command, and write its exit code, wall time, CPU time and peak memory to REPORT.

A child's ru_maxrss starts at the size of its parent, so the harness, which is large, must not be that parent.
"""

import os
import sys
import time


def main(report: str, *argv: str) -> None:
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(argv[0], argv, os.environ), 0)
    wall = time.perf_counter() - started
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with open(report, "w", encoding="utf-8") as file:
        print(os.waitstatus_to_exitcode(status), wall, usage.ru_utime + usage.ru_stime, peak, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
