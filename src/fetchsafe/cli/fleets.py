"""`fetchsafe fleet`: calls the API, and shows the table whether or not every node is proven."""

import contextlib
import sys
from typing import Any

from fetchsafe import api
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.fleet_report import Fleet
from fetchsafe.ui.fleets import fleet_lines
from fetchsafe.ui.progress import Display
from fetchsafe.ui.screen import show


def run_fleet(options: dict[str, Any], display: Display, *, as_json: bool, quiet: bool) -> Fleet:
    def show_table(report: Fleet) -> Fleet:
        display.close()
        if not (as_json or (quiet and report.ok)):
            show(sys.stdout, fleet_lines(report))
        return report

    try:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its news of the cluster, such as a node's death
            report = api.fleet(**options, progress=display)
        return show_table(report)
    except FetchsafeError as error:
        if isinstance(error.report, Fleet):
            show_table(error.report)
        raise
