"""The four steps of a check, for one store: scan, resolve, observe and judge."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from fetchsafe.check import completeness
from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Model
from fetchsafe.check.guesses import Guesses
from fetchsafe.check.judge import WITHOUT_FAULT, Observed, Outcome, judge
from fetchsafe.check.mixtures import mixtures
from fetchsafe.check.observe import BEING_WRITTEN, MIXED, Observer
from fetchsafe.check.resolve_folders import FolderResolver
from fetchsafe.check.resolve_stores import asking_endpoint, resolve_app_model, resolve_snapshot
from fetchsafe.check.results import NOTHING_THERE, OTHER_MODEL, Checked, Judged
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.units import counted
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import may_be_loaded, role_of
from fetchsafe.stores.disk import require_spelling
from fetchsafe.stores.folder import ARIA2_SUFFIX
from fetchsafe.stores.hf_cache.layout import commit_in_ref
from fetchsafe.stores.scan import (
    DANGLING_LINK,
    IN_PROGRESS,
    NO_SNAPSHOT,
    Origin,
    RemoveLink,
    Scan,
    StoreFault,
    unreadable,
)
from fetchsafe.stores.store import Listed, Statement, Store

_NO_WEIGHTS = Problem(completeness.NO_WEIGHTS, "the model's weights are not here")
_MAY_FETCH_MORE = Problem(IN_PROGRESS, "a download is running, and may have more files to fetch")
_INVENTED = "no file matches its digest in the metadata, so a mirror must have made those up"


@dataclass(frozen=True)
class Resolved:
    """A store, with a model for each of its snapshots, or one for its folder."""

    store: Store
    models: tuple[Model, ...]
    faults: tuple[StoreFault, ...] = ()
    is_readable: bool = True

    @property
    def repo(self) -> RepoId | None:
        return self.store.repo or next(filter(None, (model.repo for model in self.models)), None)


def resolve(store: Store, statement: Statement, guesses: Guesses, context: Context) -> Resolved:
    """Scans the store and finds its file lists. That may take hashing, and judges nothing."""
    try:
        scans = store.scan()
    except OSError as error:
        return Resolved(store, (), (StoreFault(".", unreadable(error), "unchecked"),), is_readable=False)
    models = []
    for scan in scans:
        noted = scan.origin
        for origin in [noted] if isinstance(noted, Origin) else [*noted.records, *noted.by_others]:
            context.catalog.note_origin(origin)
        if not isinstance(scan.origin, Origin):
            model = FolderResolver(scan, scan.origin, statement, guesses, context).resolve()
        elif store.cache_dir:
            model = resolve_snapshot(scan, scan.origin, statement.pin_for(store.repo), context)
        else:
            model = resolve_app_model(scan, scan.origin, context)
        models.append(model)
    return Resolved(store, tuple(models), tuple(fault for scan in scans for fault in scan.faults))


def hash_ahead(stores: Iterable[Resolved], context: Context) -> None:
    """Hashes all stores in one pass, so that every core has work and the ETA covers the whole."""
    context.hashes.compute(wanted for each in stores for model in each.models for wanted in model.hashes_wanted())


def check(resolved: Resolved, context: Context) -> Checked:
    """Observes and judges each file of the store, and adds the faults of the store as a whole."""
    store, faults = resolved.store, list(resolved.faults)
    judged = [_judged_by_best_list(model, context, store.bytes_at_hand) for model in resolved.models]
    try:
        if resolved.is_readable:
            faults += store.faults([listed for each in judged for listed in _listed(each.model)], context.is_corrupt)
    except OSError as error:
        faults.append(StoreFault(".", unreadable(error), "unchecked"))
    faults += _remarks_on_versions(judged) if not store.repo else []
    checked = Checked(store, resolved.repo, tuple(judged), tuple(faults))
    if fault := _nothing_to_check(checked) or _lack_of_weights(checked):
        checked = replace(checked, faults=(*faults, fault))
    return _with_notes_if_unnamed(checked, _is_absent_part)


def allowing_for_downloads(checked: Checked) -> Checked:
    """Makes a running download a mere note, unless the user named this store."""
    return _with_notes_if_unnamed(checked, lambda problem: problem.kind == IN_PROGRESS)


def _is_absent_part(problem: Problem) -> bool:
    """Whether the problem is only that parts of a model are absent, as when a program fetches just a tokenizer."""
    kinds = NO_SNAPSHOT, completeness.NO_WEIGHTS, completeness.PARTLY_PULLED
    return problem.kind in kinds or problem is completeness.LEFT_OUT_PART


def _with_notes_if_unnamed(checked: Checked, is_allowed: Callable[[Problem], bool]) -> Checked:
    """Turns the problems that `is_allowed` accepts into notes, unless the user named this store."""
    if checked.store.is_named:
        return checked

    def allowed(outcome: Outcome) -> Outcome:
        return Outcome("noted", outcome.problem) if outcome.problem and is_allowed(outcome.problem) else outcome

    judged = (replace(each, outcomes={n: allowed(o) for n, o in each.outcomes.items()}) for each in checked.judged)
    faults = (replace(fault, severity="note") if is_allowed(fault.problem) else fault for fault in checked.faults)
    return replace(checked, judged=tuple(judged), faults=tuple(faults))


def _nothing_to_check(checked: Checked) -> StoreFault | None:
    """The fault of a store that the user named and that has no file of any repo, or None."""
    store, models = checked.store, [each.model for each in checked.judged]
    if not (store.is_named and (models or store.repo) and checked.states() <= {"noted"}):
        return None
    is_empty = not any(model.names for model in models)
    detail = "there are no files to check" if is_empty else f"none of the files here belongs to {checked.repo}"
    return StoreFault(".", Problem(NOTHING_THERE, detail), "unchecked")


def _lack_of_weights(checked: Checked) -> StoreFault | None:
    """The fault of a store whose files are all right but that has no weights, or None."""
    store, models, states = checked.store, [each.model for each in checked.judged], checked.states()
    if not (models and states <= {*WITHOUT_FAULT} and states - {"noted"}):
        return None
    # A cached repo is loaded by its name from one snapshot, whatever the older ones hold.
    main = commit_in_ref(store.path, store.repo.default_branch) if store.cache_dir and store.repo else None
    models = [model for model in models if model.main and model.main.commit == main] or models
    if not all(map(completeness.lacks_weights, models)):
        return None
    is_on_purpose = store.is_named and all(map(completeness.is_all_chosen, models))
    return None if is_on_purpose else StoreFault(".", _NO_WEIGHTS, "unchecked")


def judge_just_downloaded(model: Model, context: Context) -> Judged:
    """Finds the repo's own flaws in files whose digests a download has just compared."""
    judging = _Judging(model, Observer(model, context, lambda _: 0, is_just_verified=True))
    judging.add_set_problems()
    return Judged(model, judging.outcomes)


def _judged_by_best_list(model: Model, context: Context, at_hand: Callable[[Entry], int]) -> Judged:
    """Judges the model, and again by the endpoint's file list if a store's own notes leave any file at fault."""
    judged = _judged(model, context, at_hand)
    faulty = [name for name, outcome in judged.outcomes.items() if _needs_file_list(outcome)]
    relisted = asking_endpoint(model, faulty, context) if faulty and isinstance(model.scan.origin, Origin) else model
    return judged if relisted is model else _judged(relisted, context, at_hand)


def _needs_file_list(outcome: Outcome) -> bool:
    is_running = outcome.problem is not None and outcome.problem.kind == IN_PROGRESS
    return outcome.state not in WITHOUT_FAULT and not is_running


def _judged(model: Model, context: Context, at_hand: Callable[[Entry], int]) -> Judged:
    if model.other_model:
        unproven = dict.fromkeys(model.names, Outcome("unproven"))
        return Judged(model, {".": Outcome("unproven", Problem(OTHER_MODEL, model.other_model)), **unproven})
    model = _without_invented_digests(model, context)
    judging = _Judging(model, Observer(model, context, at_hand))
    absent = completeness.missing_files(model)
    absent = judging.add_set_problems() | absent
    if not context.quick:
        judging.mark_unfinished_update(context)
        judging.outcomes.update(list(mixtures(model, judging.outcomes)))
        judging.doubt_links_of_stale_indexes()
    unpulled = completeness.left_to_server(model, absent)
    judging.add_absent({name: problem for name, problem in absent.items() if name not in unpulled})
    gap = completeness.gap_in(model) or (completeness.partly_pulled(unpulled) if unpulled else None)
    if gap and all(each.state in WITHOUT_FAULT for each in judging.outcomes.values()):
        judging.outcomes["."] = Outcome("unproven", gap)
    return Judged(replace(model, expected=judging.expected), dict(sorted(judging.outcomes.items())))


class _Judging:
    """Observes and judges one model's files, and then takes in the rules that span files."""

    def __init__(self, model: Model, observer: Observer) -> None:
        self._model, self._observer = model, observer
        self.expected = dict(model.expected)
        names = (name for name in model.names if name in model.expected or not name.endswith(ARIA2_SUFFIX))
        observed = {name: observer.observe(name) for name in names}
        matching = [name for name, each in observed.items() if each.condition == "matches"]
        has_weights = any(role_of(name) == "weights" for name in model.names)
        self._matching = [name for name in matching if role_of(name) == ("weights" if has_weights else "data")]
        self.outcomes = {name: self._judge(name, each) for name, each in observed.items()}

    def _judge(self, name: str, observed: Observed) -> Outcome:
        scan, expected, main = self._model.scan, self.expected.get(name), self._model.main
        if scan.flawed.get(name) is DANGLING_LINK and name in scan.links and not expected and main and main.file_list:
            # Even a link that the repo does not have makes hf drop the repo from its list of the cache.
            return Outcome("damaged", DANGLING_LINK, RemoveLink(scan.path(name)), 0)
        is_confirmed = expected is not None and observed.problem is not None and self._is_confirmed(name, expected)
        return judge(expected.trust if expected else None, observed, is_confirmed)

    def _is_confirmed(self, name: str, expected: Expected) -> bool:
        """Whether another weight file shows the version to be right. Each GGUF is a model by itself."""
        model = self._model
        for other in self._matching:
            entry = model.expected[other].entry
            listed = expected.version.entry(entry.path)
            is_same_model = not is_gguf(name) or model.weights_group(other) == model.weights_group(name)
            if listed and listed.digest == entry.digest and is_same_model:
                return True
        return False

    def add_set_problems(self) -> dict[str, Problem]:
        """Takes in what is wrong with the files of sets, and returns the absent ones."""
        absent: dict[str, Problem] = {}
        for name, problem in completeness.set_problems(self._model, self._observer.inspections):
            before, expected = self.outcomes.get(name), self.expected.get(name)
            if before is None:
                absent |= {name: problem} if problem.kind == "missing" else {}
            elif (
                before.state not in (*WITHOUT_FAULT, "unproven") or before.remedy or name not in self._model.scan.files
            ):
                continue
            elif not problem.damage:
                self.outcomes[name] = before._replace(remarks=tuple(dict.fromkeys([*before.remarks, problem])))
            elif expected and (before.state == "proven" or self._observer.matches(name, expected)):
                self.outcomes[name] = Outcome("broken-upstream", problem)
            else:
                self.outcomes[name] = self._judge(name, Observed("cut", problem))
        return absent

    def mark_unfinished_update(self, context: Context) -> None:
        """Marks an earlier commit's files as waiting, if the model is all of that commit and our record of a later."""
        main, scan = self._model.main, self._model.scan
        stale = {name: each for name, each in self.outcomes.items() if each.problem and each.problem.kind == MIXED}
        records = () if isinstance(scan.origin, Origin) else scan.origin.records
        if not (stale and main and records and records[0].commit == main.commit):
            return
        loaded = [name for name in self.expected if name in scan.files and scan.covers(name) and may_be_loaded(name)]
        for old in main.other_commits:
            names = [*stale, *(name for name in loaded if name in old.entries)]
            if all(name in old.entries and context.fits(scan, name, old.entries[name]) for name in names):
                why = Problem(MIXED, f"still from commit {old.commit[:8]}; {str(main.commit)[:8]} was asked for")
                for name, outcome in stale.items():
                    cost = self._observer.absent(self.expected[name], why).cost
                    self.outcomes[name] = outcome._replace(problem=why, cost=cost, is_unfinished=True)
                return

    def doubt_links_of_stale_indexes(self) -> None:
        """Marks an index as unproven if it disagrees with its linked shards, and there is no file list.

        Shards whose links were swapped still match their blobs' names, so only the index shows the swap.
        """
        model = self._model
        if model.scan.links and not (model.main and model.main.file_list):
            for name, outcome in self.outcomes.items():
                index = self._observer.inspections.kept.get(name)
                shards = (
                    name[: name.rfind("/") + 1] + shard for shard in ((index and index.weight_map) or {}).values()
                )
                stale = next((remark for remark in outcome.remarks if remark.kind == "stale-index"), None)
                if stale and any(shard in model.scan.links for shard in shards):
                    why = f"{stale.detail}; the links cannot be checked without the repo's file list"
                    self.outcomes[name] = outcome._replace(state="unproven", problem=Problem("unproven", why))

    def add_absent(self, absent: dict[str, Problem]) -> None:
        model = self._model
        for name in absent:
            require_spelling(name)  # or it may be here, in another spelling
        is_writing = any(each.problem is BEING_WRITTEN for each in self.outcomes.values())
        if model.scan.is_downloading or is_writing:
            running = Problem(IN_PROGRESS, f"a download is running, with {counted(len(absent), 'file')} to go")
            if absent or (model.scan.is_downloading and not model.scan.only):
                self.outcomes["."] = Outcome("unproven", running if absent else _MAY_FETCH_MORE)
            return
        self.expected |= completeness.expected_of_absent(model, absent)
        displacing = completeness.would_displace_other_weights(model, absent) if absent else set()
        proven = (name for name, outcome in self.outcomes.items() if outcome.state == "proven")
        here = {self.expected[name].entry: name for name in proven if name in self.expected}
        for name, problem in absent.items():
            expected = self.expected.get(name)
            observed = self._observer.absent(expected, problem)
            if expected and expected.entry in here:
                observed = observed._replace(problem=completeness.here_as(here[expected.entry]), cost=0)
            is_partly_here = expected is not None and 0 < (observed.cost or 0) < expected.entry.size
            outcome = self._judge(name, observed)
            self.outcomes[name] = outcome._replace(
                is_unfinished=problem is completeness.BEGUN or is_partly_here, may_be_work=name in displacing
            )


def _without_invented_digests(model: Model, context: Context) -> Model:
    """Drops the digests that another tool noted if no file matches them, since a mirror must have made them up.

    Damage does not strike every file and leave a JSON config among them sound.
    """
    scan = model.scan
    if any(expected.has_size for expected in model.expected.values()):
        return model
    noted = sorted(model.hashes_wanted(), key=lambda wanted: wanted.stat.size)
    # Of all the files whose structure is sound, a quick check compares only the empty ones.
    if context.quick and all(context.hashes.matches(wanted) for wanted in noted if not wanted.stat.size):
        return model
    noted = [wanted for wanted in noted if wanted.stat.size]
    if len(noted) < 2 or any(map(context.hashes.matches, noted)):
        return model
    configs = (w for w in noted if w.entry.path.endswith(".json") and role_of(w.entry.path) == "config")
    if all(first_damage(inspect_file(w.entry.path, w.path, context.monitor)) for w in configs):
        return model
    return replace(model, expected={}, unknown=dict.fromkeys({*scan.files, *scan.flawed}, _INVENTED))


def _listed(model: Model) -> list[Listed]:
    scan: Scan = model.scan
    return [
        Listed(
            scan,
            v.commit,
            v.file_list,
            v.selected,
            v.saved_file_list_flaw,
            v.origin.branch if v.origin.is_locked else None,
        )
        for v in model.versions
    ]


def _remarks_on_versions(judged: list[Judged]) -> list[StoreFault]:
    details = []
    for model in (each.model for each in judged):
        main = model.main
        if main and main.is_outdated:
            details.append(f"this is commit {str(main.commit)[:8]}, and {main.origin.branch} has newer ones")
        elif main and main.repo and any(main.repo.is_same(v.repo) and v.commit != main.commit for v in model.versions):
            details.append(f"some files are from another commit than {str(main.commit)[:8]}")
    return [StoreFault(".", Problem("outdated", detail), "note") for detail in details]
