"""`fetchsafe fleet`: calls the API, and shows the table whether or not every node is proven."""

import contextlib
import os
import sys
from typing import Any

from fetchsafe import api
from fetchsafe.core.errors import FetchsafeError, UsageError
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
