"""Turning a problem into a finding that says where it is."""

from typing import NamedTuple

from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Finding, Severity
from fetchsafe.formats.base import Problem
from fetchsafe.stores import disk


class Location(NamedTuple):
    """The folder that findings' paths are relative to, and what it is a copy of."""

    folder: str
    repo: RepoId | None = None
    commit: str | None = None

    def finding(
        self,
        name: str,
        problem: Problem,
        severity: Severity,
        *,
        size: int | None = None,
        expected_size: int | None = None,
        bytes_to_fetch: int | None = None,
        moved_to: str | None = None,
    ) -> Finding:
        return Finding(
            name,
            problem.kind,
            severity,
            problem.detail,
            repo=self.repo.full_id if self.repo else None,
            repo_type=self.repo.type if self.repo else None,
            commit=self.commit,
            folder=disk.plain_path(self.folder),
            size=size,
            expected_size=problem.expected_size if expected_size is None else expected_size,
            offset=problem.offset,
            bytes_to_fetch=bytes_to_fetch,
            moved_to=moved_to,
        )
