"""`fetchsafe fleet`: calls the API, and shows the table whether or not every node is verified."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fetchsafe import api
from fetchsafe.cli.progress import Display
from fetchsafe.cli.reports import STATUS_WORDS, repo_name
from fetchsafe.cli.screen import Line, show
from fetchsafe.core.errors import FetchsafeError, UsageError
from fetchsafe.core.report import Fleet, NodeResult
from fetchsafe.core.units import counted, human_size


def fleet_lines(fleet: Fleet) -> Iterator[Line]:
    by_repo = defaultdict(list)
    for row in fleet.nodes:
        by_repo[f"{repo_name(row.repo, row.repo_type)} at {row.commit[:8]}"].append(row)
    for repo, results in by_repo.items():
        yield Line(repo)
        yield from _table(results)
    nodes = {row.node for row in fleet.nodes}
    proven = nodes - {row.node for row in fleet.nodes if row.status != "verified"}
    origin = human_size(fleet.bytes_from_origin)
    yield Line(f"{len(proven):,} of {counted(len(nodes), 'node')} verified; {origin} came from the source.")


def _table(results: list[NodeResult]) -> Iterator[Line]:
    rows = [("NODE", "HOST", "RECEIVED", "FROM SOURCE"), *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *texts = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    words = [STATUS_WORDS.get(row.status, row.status) for row in results]
    room = max(map(len, words)) + 2
    yield Line(heading.rstrip(), "STATUS".ljust(room), "bold")
    for row, word, text in zip(results, words, texts, strict=True):
        colour = "green" if row.status == "verified" else "bold red"
        yield Line(text, word.ljust(room), colour, row.detail or row.path or "")


def _cells(row: NodeResult) -> tuple[str, ...]:
    return row.node[:8], row.host, human_size(row.bytes_received), human_size(row.bytes_from_origin)


def run_fleet(options: dict[str, Any], display: Display, *, as_json: bool, quiet: bool) -> Fleet:
    def show_table(report: Fleet) -> Fleet:
        display.close()
        if not (as_json or (quiet and report.ok)):
            show(sys.stdout, fleet_lines(report))
        return report

    if "@" in (options["endpoint"] or ""):
        raise UsageError("Ray would keep and show the password in --endpoint", "put that URL in HF_ENDPOINT instead")
    # Under `uv run`, Ray would send the working folder, and any secret in it, to every node.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its news of the cluster, such as a node's death
            report = api.fleet(**options, progress=display)
        return show_table(report)
    except FetchsafeError as error:
        if isinstance(error.report, Fleet):
            show_table(error.report)
        raise
