"""Which faults strike which requests, and in what order."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from mock_hub.log import file_matches
from mock_hub.messages import Request, Response

ROUTES = ("revision", "tree", "treesize", "paths-info", "batch", "resolve", "content")


class Stage(IntEnum):
    """Faults run by stage, so that they compose whatever the order they were injected in."""

    DELAY = 0
    REPLACE = 1
    """Another answer altogether. The first fault to give one wins, and the others keep their counts."""
    RESHAPE = 2
    """Another file, span or listing."""
    DAMAGE = 3
    ENCODE = 4
    DELIVER = 5
    """How much of the body arrives, and when."""
    HEADERS = 6


@dataclass(frozen=True)
class Fault:
    name: str
    stage: Stage
    strike: Callable[[Request, Response], Response | None]
    """Changes the response in place, or returns another."""
    routes: tuple[str, ...] = ("content",)
    applies: Callable[[Request, Response], bool] = lambda request, response: True
    """Whether the fault could have an effect. Only such requests count towards `times`, `every` and `skip`."""


@dataclass(eq=False)
class Rule:
    fault: Fault
    routes: tuple[str, ...]
    file: str | None
    method: str | None
    times: int | None
    every: int
    skip: int
    hits: int = 0
    _seen: int = 0
    _removed: bool = False

    def remove(self) -> None:
        self._removed = True

    def claim(self, request: Request, response: Response) -> bool:
        in_scope = (
            not self._removed
            and any(route in self.routes for route in request.routes)
            and self.method in (None, request.method)
            and file_matches(request.file, self.file)
        )
        if not in_scope or self.hits == self.times or not self.fault.applies(request, response):
            return False
        self._seen += 1
        due = self._seen > self.skip and (self._seen - self.skip) % self.every == 0
        self.hits += due
        return due


class Rulebook:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rules: list[Rule] = []

    def add(self, rule: Rule) -> None:
        if unknown := set(rule.routes) - set(ROUTES):
            raise ValueError(f"unknown routes {sorted(unknown)}; there are {ROUTES}")
        if rule.file is not None and not {"resolve", "content"} & set(rule.routes):
            raise ValueError("file= needs the resolve or content route: the others are not about one file")
        with self._lock:
            self._rules = sorted([*self._rules, rule], key=lambda rule: rule.fault.stage)

    def clear(self) -> None:
        with self._lock:
            self._rules = []

    def apply(self, request: Request, healthy: Response, struck: list[str]) -> Response:
        """Run the faults that are due, and append their names to `struck`."""
        response = healthy
        for rule in self._rules:
            if rule.fault.stage is Stage.REPLACE and response is not healthy:
                continue
            with self._lock:
                due = rule.claim(request, response)
            if due:
                struck.append(rule.fault.name)
                response = rule.fault.strike(request, response) or response
        return response
