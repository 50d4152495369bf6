"""Identifying a store's scans, whatever its kind."""

from dataclasses import dataclass, replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.declared import completed, identify_declared
from fetchsafe.check.identify.fitted import identify_fitted
from fetchsafe.check.identify.guesses import Guesses
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.pinned import identify_pinned, second_opinion
from fetchsafe.check.identify.reconsidered import reconsidered
from fetchsafe.check.identify.unfinished import with_begun_files
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import RepoId
from fetchsafe.names.roles import role_of
from fetchsafe.stores.remedies import StoreFault
from fetchsafe.stores.scan import Origin, unreadable
from fetchsafe.stores.store import Statement, Store


@dataclass(frozen=True)
class Identified:
    """A store, with an identity for each snapshot, or for each repo that shares the folder."""

    store: Store
    identities: tuple[Identity, ...]
    faults: tuple[StoreFault, ...] = ()
    is_readable: bool = True

    @property
    def repo(self) -> RepoId | None:
        return self.store.repo or next(filter(None, (identity.repo for identity in self.identities)), None)


def identify(store: Store, statement: Statement, guesses: Guesses, context: Context) -> Identified:
    try:
        scans = store.scan()
    except OSError as error:
        return Identified(store, (), (StoreFault(".", unreadable(error), "unchecked"),), is_readable=False)
    identities = []
    for scan in scans:
        if isinstance(scan.origin, Origin) and scan.origin.witness == "app":
            identities.append(identify_declared(scan, scan.origin, context))
        elif isinstance(scan.origin, Origin):
            identities.append(identify_pinned(scan, scan.origin, statement.pin_for(store.repo), context))
        else:
            main, *others = identify_fitted(scan, scan.origin, statement, guesses, context)
            identities += (reconsidered(main, guesses, context) if statement == Statement() else [main]) + others
    return Identified(store, tuple(identities), tuple(fault for scan in scans for fault in scan.faults))


def settled(identity: Identity, context: Context) -> Identity:
    """What can be told only from the files' digests. It comes apart so that all stores can be hashed together."""
    if not context.quick:
        context.hashes.compute(identity.hashes_wanted())
        if identity.origin.witness == "app":
            identity = completed(identity, context)
        elif isinstance(identity.scan.origin, Origin):
            identity = second_opinion(identity, context)
    if _are_digests_invented(identity, context):
        identity = replace(
            identity,
            digests={},
            why_unknown="no file matches its digest in the metadata, so a mirror must have made those up",
        )
    return with_begun_files(identity)


def _are_digests_invented(identity: Identity, context: Context) -> bool:
    """Damage does not strike every file and leave a JSON config among them sound."""
    if identity.listing:
        return False
    noted = [wanted for name in identity.scan.files if (wanted := identity.wanted(name))]
    # Of all the files whose structure is sound, a quick check compares only the empty ones.
    if context.quick and all(context.hashes.matches(wanted) for wanted in noted if not wanted.stat.size):
        return False
    noted = [wanted for wanted in noted if wanted.stat.size]
    if len(noted) < 2 or any(map(context.hashes.matches, sorted(noted, key=lambda wanted: wanted.stat.size))):
        return False
    configs = (w for w in noted if w.entry.path.endswith(".json") and role_of(w.entry.path) == "config")
    return any(not first_damage(inspect_file(w.entry.path, w.path, context.monitor)) for w in configs)
