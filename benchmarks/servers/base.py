"""What the harness knows of a running server."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.source import REPO_ID


@dataclass(frozen=True)
class Server:
    url: str
    ca_file: str
    pid: int
    mirror_url: str = ""
    reset: Callable[[], object] = lambda: None
    """Makes every run meet the same sequence of faults."""
    served: Callable[[], float] = lambda: 0.0
    """Since the reset, as a share of the repo's size."""

    @property
    def env(self) -> dict[str, str]:
        return {"HF_ENDPOINT": self.url, "SSL_CERT_FILE": self.ca_file}

    def file_url(self, name: str) -> str:
        return f"{self.url}/{REPO_ID}/resolve/main/{name}"

    def cpu_seconds(self) -> float:
        """Of the server and its workers so far; zero where there is no /proc."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = stat.read_bytes().rpartition(b")")[2].split()
                parent, user, system = int(fields[1]), int(fields[11]), int(fields[12])
                if self.pid in (int(stat.parent.name), parent):
                    ticks += user + system
        return ticks / os.sysconf("SC_CLK_TCK")
