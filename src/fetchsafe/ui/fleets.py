"""A fleet's report, as lines."""

from collections.abc import Iterator

from fetchsafe.core.fleet_report import Fleet, NodeResult
from fetchsafe.core.units import counted, human_size
from fetchsafe.ui.findings import repo_name
from fetchsafe.ui.screen import Line


def fleet_lines(fleet: Fleet) -> Iterator[Line]:
    rows = [("NODE", "HOST", "REPO", "RECEIVED", "FROM SOURCE"), *map(_cells, fleet.nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *texts = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    room = max(len(row.status) for row in fleet.nodes) + 2
    yield Line(heading, "STATUS".ljust(room), "bold")
    for row, text in zip(fleet.nodes, texts, strict=True):
        colour = "green" if row.status == "verified" else "bold red"
        yield Line(text, row.status.ljust(room), colour, row.detail or row.path or "")
    nodes = {row.node for row in fleet.nodes}
    proven = nodes - {row.node for row in fleet.nodes if row.status != "verified"}
    origin = human_size(fleet.bytes_from_origin)
    yield Line(f"{len(proven):,} of {counted(len(nodes), 'node')} verified; {origin} came from the source.")


def _cells(row: NodeResult) -> tuple[str, ...]:
    repo = f"{repo_name(row.repo, row.repo_type)} at {row.commit[:8]}"
    return row.node[:8], row.host, repo, human_size(row.bytes_received), human_size(row.bytes_from_origin)
