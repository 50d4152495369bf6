"""A download can take hours, and exit 0 speaks of the disk as it is at the end."""

from fetchsafe.check.hashes import Wanted
from fetchsafe.ops.plan import Plan
from fetchsafe.ops.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.store import Store


def no_longer_right(session: Session, store: Store, plan: Plan) -> set[str]:
    """The names that were verified in this run, and no longer lead to those bytes."""
    verified = [(present.entry, present.stat) for present in plan.present]
    needs = [need for task in plan.tasks for need in task.needs if need.met]
    lost, doubtful = set(), []
    for entry, then in [*verified, *((entry, need.published) for need in needs for entry in need.entries)]:
        path = store.visible(entry)
        if (now := disk.stat_of(path)) is None:
            lost.add(entry.path)
        elif now != then:
            doubtful.append(Wanted(path, now, entry))
    if doubtful:
        # Another process may have verified and published the same bytes.
        store.stamps.refresh()
        doubtful = [wanted for wanted in doubtful if not store.is_unchanged(wanted.entry, wanted.path, wanted.stat)]
        session.hashes.compute(doubtful)
    return lost | {wanted.entry.path for wanted in doubtful if not session.hashes.matches(wanted)}
