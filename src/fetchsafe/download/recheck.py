"""Re-check every file after a download, in case another program changed it."""

from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.model import Entry
from fetchsafe.download.hf_watch import LOCK_HOLDER, HfWatch
from fetchsafe.download.plan import Plan
from fetchsafe.runtime.monitor import TICK, Monitor
from fetchsafe.session import Session
from fetchsafe.stores import disk, writers
from fetchsafe.stores.destination import Destination

_MOST_LOOKS = 10


def no_longer_right(session: Session, destination: Destination, plan: Plan) -> set[str]:
    """The names that were verified in this run, and no longer lead to those bytes.

    hf replaces a file or a link by deleting it first, under its lock. So a loss counts only once hf is done.
    """
    watch, lost = (
        HfWatch(destination, session.monitor, session.settings.tuning.hf_idle_limit),
        _lost(session.hashes, destination, plan),
    )
    for _ in range(_MOST_LOOKS if lost else 0):
        _wait_for_hf(session.monitor, destination, watch, lost)
        # Fresh hashes, because a read that fell into the gap is remembered as an error.
        before, lost = lost, _lost(Hashes(session.monitor), destination, plan)
        if not lost or lost == before:
            break
    return {entry.path for entry in lost}


def unreadable_files(destination: Destination, plan: Plan) -> dict[str, OSError]:
    """A stamp vouches for a file that someone else hashed, which this user may not be allowed to read."""
    shared = (entry for task in plan.tasks for need in task.needs if need.shared for entry in need.entries)
    errors: dict[str, OSError] = {}
    for entry in (*(present.entry for present in plan.present if present.state == "unchanged"), *shared):
        try:
            disk.File(destination.visible(entry)).close()
        except PermissionError as error:
            errors[entry.path] = error
        except FileNotFoundError:
            continue  # `no_longer_right` tells of it
    return errors


def _lost(hashes: Hashes, destination: Destination, plan: Plan) -> set[Entry]:
    verified = [(present.entry, present.stat) for present in plan.present]
    needs = [need for task in plan.tasks for need in task.needs if need.met]
    lost, doubtful = set(), []
    for entry, then in [*verified, *((entry, need.published) for need in needs for entry in need.entries)]:
        path = destination.visible(entry)
        if (now := disk.stat_of(path)) is None:
            lost.add(entry)
        elif now != then:
            doubtful.append(Wanted(path, now, entry))
    if doubtful:
        # Another process may have verified and published the same bytes.
        destination.stamps.refresh()
        doubtful = [
            wanted for wanted in doubtful if not destination.is_unchanged(wanted.entry, wanted.path, wanted.stat)
        ]
        hashes.compute(doubtful)
    return lost | {wanted.entry for wanted in doubtful if not hashes.matches(wanted)}


def _wait_for_hf(monitor: Monitor, destination: Destination, watch: HfWatch, entries: set[Entry]) -> None:
    while entries := {e for e in entries if writers.is_held(destination.hf_lock_path(e)) and watch.is_working_on(e)}:
        monitor.say_once("wait", f"waiting for {LOCK_HOLDER}, which is replacing {min(e.path for e in entries)}")
        monitor.sleep(TICK)
