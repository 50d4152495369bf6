"""A fleet's report, as lines."""

from collections import defaultdict
from collections.abc import Iterator

from fetchsafe.core.fleet_report import Fleet, NodeResult
from fetchsafe.core.units import counted, human_size
from fetchsafe.ui.findings import repo_name
from fetchsafe.ui.reports import STATUS_WORDS
from fetchsafe.ui.screen import Line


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
