"""Moves one round's parcels. Only a few are under way at once, so the object store never holds a whole model."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from fetchsafe.cluster.members import Member, on_node
from fetchsafe.cluster.node import PinnedRepo, read_from_disk, read_from_origin
from fetchsafe.cluster.parcels import Packer, Parcel, Survey
from fetchsafe.core.errors import FetchsafeError, NetworkError
from fetchsafe.core.report import Download
from fetchsafe.runtime.monitor import TICK, ActiveFile, Progress
from fetchsafe.session import Session

_MOST_UNDER_WAY = 32
_MOST_NODES_REFUSED = 3
_NODES_SHOWN = 8

_from_disk, _from_origin = (ray.remote(num_returns=2)(task) for task in (read_from_disk, read_from_origin))


class NodeLost(FetchsafeError):
    """Ray reports that the node, or our process on it, is gone."""

    kind = "node-lost"


@dataclass
class NodeStatus:
    """How one node is doing with one repo."""

    member: Member
    failure: FetchsafeError | None = None
    """Why the node takes no further part."""
    download: Download | None = None
    received: int = 0
    from_origin: int = 0
    origin_error: FetchsafeError | None = None
    has_sent_own_files: bool = False


def answer_of(call: Any) -> Any:
    """What a call on a node's actor returned, or else the error."""
    try:
        return ray.get(call)
    except RayActorError:
        hint = "check that it is up and has fetchsafe installed, and run the same command again"
        return NodeLost("the node died, or fetchsafe cannot run on it", hint)
    except RayTaskError as error:
        return FetchsafeError(f"a fault in fetchsafe itself: {error.cause!r}", "please report it")
    except RayError as error:
        return NodeLost(f"Ray could not reach the node ({type(error).__name__})", "run the same command again")


def most_under_way(nodes: int) -> int:
    return min(2 * nodes, _MOST_UNDER_WAY)


class Delivery:
    """Has each parcel read by one node and written by those that lack it. What fails is left to the next round."""

    def __init__(
        self,
        session: Session,
        pinned: PinnedRepo,
        statuses: dict[str, NodeStatus],
        packer: Packer,
        surveys: dict[str, Survey],
    ) -> None:
        self._session, self._pinned, self._statuses, self._packer, self._surveys = (
            session,
            pinned,
            statuses,
            packer,
            surveys,
        )
        self._waiting = deque(packer.pack(surveys))
        self._calls: dict[Any, Callable[[Any], None]] = {}
        self._open_calls: Counter[int] = Counter()
        """How many Ray calls are unfinished, by the id of each parcel that is under way."""
        self._reads: Counter[str] = Counter()
        self._wanted = {node: sum(gaps.total for gaps in survey.gaps.values()) for node, survey in surveys.items()}
        self._files = sum(bool(gaps) for survey in surveys.values() for gaps in survey.gaps.values())
        self._written: Counter[str] = Counter()
        self._files_done = 0

    def run(self) -> None:
        while self._waiting or self._calls:
            while self._waiting and len(self._open_calls) < most_under_way(len(self._surveys)):
                self._read(self._waiting.popleft())
            if calls := list(self._calls):
                ray.wait(calls, timeout=TICK)
                for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                    self._calls.pop(call)(call)
            self._session.monitor.emit(self._progress())

    def _expect(self, call: Any, parcel: Parcel, then: Callable[[Any], None]) -> None:
        def end(call: Any) -> None:
            then(call)
            self._open_calls -= Counter([id(parcel)])

        self._open_calls[id(parcel)] += 1
        self._calls[call] = end

    def _read(self, parcel: Parcel) -> None:
        senders = self._able_senders(parcel)
        if not senders or all(self._statuses[node].failure for node in parcel.receivers):
            return
        node = min(senders, key=self._reads.__getitem__)
        self._reads[node] += 1
        if parcel.senders.from_disk:
            self._statuses[node].has_sent_own_files = True
            paths = [self._surveys[node].held[part.entry.digest] for part in parcel.parts]
            data, call = _from_disk.options(**on_node(node)).remote(parcel.parts, paths)
        else:
            settings, file_list = self._session.settings, self._pinned.file_list
            settings = replace(settings, given_token=settings.read_token() or False, mirrors=())  # it may have expired
            task = _from_origin.options(**on_node(node, or_elsewhere=True))
            data, call = task.remote(parcel.parts, settings, file_list.repo, file_list.commit)
        self._expect(call, parcel, partial(self._was_read, parcel, node, data))

    def _able_senders(self, parcel: Parcel) -> list[str]:
        nodes = [node for node in parcel.senders.nodes if not self._statuses[node].failure]
        if parcel.senders.from_disk:
            return nodes
        refused = {node for node, state in self._statuses.items() if state.origin_error}
        if len(refused) >= _MOST_NODES_REFUSED or self._session.settings.offline:
            return []
        others = [node for node in self._surveys if not self._statuses[node].failure and node not in refused]
        return [node for node in nodes if node not in refused] or others[:1]

    def _was_read(self, parcel: Parcel, sender: str, data: Any, call: Any) -> None:
        try:
            error = ray.get(call)
        except RayError as failure:
            error = NetworkError(f"Ray could not run the read ({type(failure).__name__})", "run the same command again")
        state = self._statuses[sender]
        if error and parcel.senders.from_disk:
            self._packer.rule_out(sender, parcel)
        elif error:  # this node alone may have no way out
            state.origin_error = error
            self._waiting.appendleft(parcel)
        else:
            state.from_origin += 0 if parcel.senders.from_disk else parcel.size
            for node in parcel.receivers:
                if not self._statuses[node].failure:
                    call = self._statuses[node].member.actor.write.remote(parcel.parts, data)
                    self._expect(call, parcel, partial(self._was_written, node))

    def _was_written(self, node: str, call: Any) -> None:
        state = self._statuses[node]
        try:
            answer = ray.get(call)
        except RayActorError:
            answer = answer_of(call)
        except RayError:
            return  # the parcel was lost with its sender
        if isinstance(answer, FetchsafeError):
            state.failure = state.failure or answer
        else:
            state.received += answer[0]
            self._written[node] += answer[0]
            self._files_done += answer[1]

    def _progress(self) -> Progress:
        live = [node for node in self._surveys if not self._statuses[node].failure]
        behind = sorted(live, key=lambda node: self._written[node] - self._wanted[node])[:_NODES_SHOWN]
        active = tuple(
            ActiveFile(f"{self._statuses[node].member.host} {node[:8]}", self._written[node], self._wanted[node])
            for node in behind
            if self._written[node] < self._wanted[node]
        )
        done, total = (sum(amounts[node] for node in live) for amounts in (self._written, self._wanted))
        return Progress("downloading", done, total, self._files_done, self._files, self._written.total(), active)
