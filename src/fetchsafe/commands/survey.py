"""All that one `verify`, `audit` or `repair` covers, and its verdicts summed up as one report."""

from collections.abc import Callable, Iterable, Sequence

from fetchsafe.check.cache_scan import cache_at
from fetchsafe.check.place import Place
from fetchsafe.commands.shared_store import SharedStore
from fetchsafe.commands.targets import Reading, Targets
from fetchsafe.commands.verdicts import Judged, Tally, require_something
from fetchsafe.core.report import Check, Finding
from fetchsafe.runtime.settings import absolute


class Survey:
    def __init__(self, targets: Targets, names: Sequence[str]) -> None:
        """With no names, the whole cache, or what a lock file pins in it."""
        self._targets = targets
        default = targets.session.settings.cache_dir
        self._place = names[0] if names else default
        names = list({absolute(name): name for name in names}.values())
        self.readings: list[Reading] = [reading for name in names for reading in targets.named(name)]
        caches = [cache for name in names if (cache := cache_at(absolute(name)))]
        if not names:
            self.readings, caches = list(targets.whole_cache(default)), [default]
        self._whole_caches = [] if targets.lock else caches

    def sum_up(self, report: Check, verdicts: Iterable[Judged], fix: Callable[[Place], None] | None = None) -> None:
        """`fix` is given the faults of each shared store, before they are looked for a last time."""
        session, quick = self._targets.session, self._targets.quick
        tally = Tally(report, quick=quick)
        stores = {cache_dir: SharedStore(cache_dir) for cache_dir in self._whole_caches}
        for judged in verdicts:
            # In a whole cache, a running download and a repo with a ref and no snapshot are ordinary.
            if store := stores.get(judged.place.cache_dir or ""):
                store.learn_from(judged.place)
            else:
                require_something(judged)
            if judged.place.subjects or judged.findings:
                tally.add(judged, running_is_fine=store is not None)
        for store in stores.values():
            if fix:
                fix(store.unreached(session, quick=quick))
            report.findings += store.unreached(session, quick=quick).findings
        if report.ok and not any(target.files for target in report.targets) and not (stores and self.readings):
            detail = f"there is nothing to check at {self._place}"
            if (inner := cache_at(absolute(self._place))) and not self.readings:
                detail += f"; there is a cache at {inner}"
            report.findings.append(Finding(".", "nothing-there", "unchecked", detail, folder=self._place))
