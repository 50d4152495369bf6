"""Identifying a plain folder: its files are set against the commit that they fit best."""

import contextlib
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from fetchsafe.check.context import Context
from fetchsafe.check.identify.candidates import Candidates
from fetchsafe.check.identify.contradiction import with_contradiction
from fetchsafe.check.identify.earlier import at_earlier_commit, closeness
from fetchsafe.check.identify.guesses import Guesses, confirmed
from fetchsafe.check.identify.identity import Identity, listing_gap
from fetchsafe.check.identify.moving_branch import allowing_for_other_commits, branch_of, is_on_moving_branch
from fetchsafe.check.identify.neighbours import neighbours_by_hf
from fetchsafe.check.identify.renamed import with_renamed_files
from fetchsafe.check.identify.sharing import divided, doubting, doubting_mixtures, doubting_shadows, without_noted_files
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import is_litter
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.folder.notes import NOTE_FILES
from fetchsafe.stores.modelscope.layout import NEW_PARTIAL
from fetchsafe.stores.scan import Notes, Origin, Scan, look_at
from fetchsafe.stores.store import Statement

_MIXED = Problem("unproven", "it came from another commit than the other shards, and may not belong with them")


def identify_fitted(
    scan: Scan, notes: Notes, statement: Statement, guesses: Guesses, context: Context
) -> list[Identity]:
    """The folder's main repo, and then any others that share it."""
    scan, singles = without_noted_files(scan, notes, statement)
    identities = _Fitting(scan, notes, statement, guesses, context).identities()
    main = identities[0]
    if main.listing and not main.contradiction:
        guesses.learn(main.origin, main.listing)
    if singles and not (main.repo or main.scan.files or main.scan.flawed):
        return [replace(singles[0], scan=replace(main.scan, files=singles[0].scan.files)), *singles[1:]]
    return [*identities, *singles]


class _Fitting:
    """The search for one folder's identities."""

    def __init__(self, scan: Scan, notes: Notes, statement: Statement, guesses: Guesses, context: Context) -> None:
        self._guesses = guesses
        self._scan, self._notes, self._statement, self._context = scan, notes, statement, context
        self._candidates = Candidates(notes, statement, context)

    def identities(self) -> list[Identity]:
        if pin := self._statement.pin_for(None):
            locked = Origin("lock", pin.manifest.repo, branch=pin.revision, selected=frozenset(pin.manifest.entries))
            return [self._with_own_commits(self._identity(locked, pin.manifest))]
        main, neighbours = self._best_fit(), []
        for record in self._candidates.latest_records[1:]:
            if not (record.repo and record.repo.is_same(main.repo)):
                neighbour = self._identity(record, record.listing)
                own = (neighbour.selected or frozenset()) - self._fetched_by_hf_for(main, since=record.noted_at)
                main, neighbour = divided(main, replace(neighbour, selected=own), own)
                neighbours.append(neighbour)
        for origin, doubtful in [] if self._statement.repo else list(neighbours_by_hf(self._candidates, main)):
            why = f"{main.repo} lacks its commit: it is from another repo, or the history was rewritten"
            main, neighbour = divided(main, self._identity(origin, origin.listing), frozenset(origin.commits))
            neighbours.append(doubting(neighbour, doubtful, Problem("unproven", why)))
        if not self._context.quick:
            neighbours = [doubting_shadows(neighbour, main, self._scan) for neighbour in neighbours]
        main = with_contradiction(main, self._candidates, self._statement, self._context)
        everyone = main, *neighbours
        return [self._with_own_commits(doubting_mixtures(identity, everyone)) for identity in everyone]

    def _fetched_by_hf_for(self, main: Identity, since: float) -> set[str]:
        """Of several repos in one folder, a name belongs to the one that fetched it last."""
        by_hf = self._notes.by_hf
        commits = by_hf.commits if by_hf and by_hf.noted_at > since else {}
        return {name for name, commit in commits.items() if commit == main.commit and main.entry(name)}

    def _best_fit(self) -> Identity:
        tried: list[Identity] = []
        unlisted: list[Identity] = []
        for origin in self._candidates.in_order():
            if (
                origin.may_be_uploaded
                and not (tried or self._statement.repo)
                and (uploaded := self._with_notes_on_hub())
            ):
                return uploaded
            fault, count = None, len(tried)
            try:
                for listing in self._candidates.listings(origin):
                    tried.append(self._identity(origin, self._widened(origin, listing)))
                    if self._fits(tried[-1]):
                        return tried[-1]
            except Fault as caught:
                if origin.witness == "user" and not self._context.catalog.unavailable_for(origin.repo):
                    raise
                fault = caught
            if len(tried) == count:
                unlisted.append(self._identity(origin, None, fault))
        if overwritten := next(filter(self._candidates.overwrote_record, unlisted), None):
            fault = overwritten.obstacle
            return replace(overwritten, gap=listing_gap(fault) if fault else None)
        if tried:
            if not any(map(is_on_moving_branch, (*tried, *unlisted))) and (updated := self._updated_in_place()):
                return updated
            newer = list(filter(self._candidates.supersedes, tried))
            best = max(newer or tried, key=lambda each: closeness(each, self._context))
            branches = [each for each in tried if each is not best and is_on_moving_branch(each)]
            earlier = next(filter(None, map(self._at_earlier_commit, (best, *branches))), None)
            return earlier or allowing_for_other_commits(
                self._with_rivals(best, tried), [*tried, *unlisted], self._context
            )
        return unlisted[0] if unlisted else self._guessed()

    def _guessed(self) -> Identity:
        nobody = self._identity(Origin("nobody", None), None)
        for origin in self._guesses.for_folder(self._scan):
            if found := self._confirmed(origin):
                return found
            nobody = replace(nobody, why_unknown=f"the repo is not known, and the weights differ from {origin.repo}'s")
        return nobody

    def _with_notes_on_hub(self) -> Identity | None:
        """A guess of a Hub repo that has ModelScope's notes among its files."""
        listed = (
            each for each in self._guesses.for_folder(self._scan) if each.listing and ".mdl" in each.listing.entries
        )
        return next(filter(None, (self._confirmed(each) for each in listed if each.repo and each.repo.is_on_hub)), None)

    def _confirmed(self, origin: Origin) -> Identity | None:
        guess = self._identity(origin, origin.listing)
        return confirmed(self._at_earlier_commit(guess) or guess, self._context)

    def _updated_in_place(self) -> Identity | None:
        """ModelScope's client leaves no trace in a folder of the user's. Only files that all fit the branch show it."""
        if not self._statement.revision and (branch := branch_of(self._candidates.latest)):
            with contextlib.suppress(Fault):
                at_head = (self._identity(branch, listing) for listing in self._candidates.listings(branch))
                return next((self._with_dropped_files(each) for each in at_head if self._fits(each)), None)
        return None

    def _with_dropped_files(self, at_head: Identity) -> Identity | None:
        """A changed file that the branch has dropped is damage, unless other files show that there was an update."""
        record = self._candidates.latest
        assert record
        recorded = self._identity(record, record.listing)
        changed = [n for n in recorded.selected or () if (each := recorded.wanted(n)) and not self._context.fits(*each)]
        dropped = [name for name in changed if not at_head.entry(name)]
        if dropped and dropped == changed:
            return None
        why = "it has changed since it was fetched, and the repo no longer has it: another version, or damage"
        return doubting(at_head, dropped, Problem("unproven", why))

    def _at_earlier_commit(self, identity: Identity) -> Identity | None:
        return None if self._statement.revision else at_earlier_commit(identity, self._identity, self._context)

    def _widened(self, origin: Origin, listing: Manifest) -> Manifest:
        """Our record may have only a part of the listing, which says nothing of the other files here."""
        scan = self._scan
        others = (
            name for name in scan.files if name not in listing.entries and scan.covers(name) and not is_litter(name)
        )
        if not (listing.whole or self._context.quick) and origin.repo and any(others):
            with contextlib.suppress(Fault):
                return self._context.catalog.listing(origin.repo, listing.commit, branch=origin.branch)
        return listing

    def _identity(self, origin: Origin, listing: Manifest | None, obstacle: Fault | None = None) -> Identity:
        entries, selected = listing.entries if listing else {}, origin.selected
        if selected:
            selected = (selected.intersection(entries) if listing else selected) - self._scan.left_to_nested
        # With a listing, hf's notes on other files are of other commits.
        noted = {} if listing and origin.commits else origin.digests
        why = "the repo does not have it" if origin.repo else "the repo is not known"
        why = "the repo gives no digest for it" if listing and listing.undigested else why
        identity = Identity(
            self._scan_for(origin, entries, selected or frozenset()),
            origin,
            listing,
            selected,
            digests={name: digest for name, digest in noted.items() if name not in entries},
            why_unknown=f"the repo's file list could not be fetched ({obstacle.detail})" if obstacle else why,
            obstacle=obstacle,
            git_may_convert_text=self._notes.by_git is not None,
        )
        if not listing:
            return doubting(identity, self._mixed_by_notes(origin), _MIXED)
        if self._statement.repo or origin.witness in ("guess", "lock"):
            identity = with_renamed_files(identity, self._context, self._statement.path)
        if origin.witness == "fetchsafe" and not listing.whole:
            unlisted = frozenset(n for n in identity.scan.files if not identity.expected(n) and is_needed_to_load(n))
            return replace(
                identity,
                unknown=unlisted,
                why_unknown="it was not fetched with the rest, and the repo's full file list is not here",
            )
        return self._allowing_for_updates(identity) if origin.witness == "webui" else identity

    def _scan_for(self, origin: Origin, entries: Mapping[str, Entry], selected: frozenset[str]) -> Scan:
        scan = self._scan
        noise = {name for name in scan.files if is_litter(name) or name in (*NOTE_FILES, ".git")}
        if origin.repo and not origin.repo.is_on_hub:
            noise |= {name for name in scan.files if name.endswith(NEW_PARTIAL)}
        noise -= entries.keys()
        # The disk may spell a name in another case or Unicode form.
        absent = {name: look_at(scan.path(name)) for name in selected - scan.files.keys() if scan.covers(name)}
        if not (noise or any(absent.values())):
            return scan
        files = {name: stat for name, stat in (*scan.files.items(), *absent.items()) if isinstance(stat, Stat)}
        flawed = {name: problem for name, problem in absent.items() if isinstance(problem, Problem)}
        return replace(scan, files={n: s for n, s in files.items() if n not in noise}, flawed={**scan.flawed, **flawed})

    def _mixed_by_notes(self, origin: Origin) -> list[str]:
        """Single weight files from many repos often share a folder, but then it has no config."""

        def model_of(name: str) -> object:
            config = posixpath.join(posixpath.dirname(name), "config.json")
            return config if config in origin.commits and is_needed_to_load(name) else series_of(name)

        @cache
        def may_be_same_repo(commit: str) -> bool:
            listing = self._notes.listing_by_hf(commit)
            return listing is None or any(name in listing.entries or series_of(name) for name in newest)

        newest = [name for name, commit in origin.commits.items() if commit == origin.commit]
        current = set(map(model_of, newest)) - {None}
        older = {name: commit for name, commit in origin.commits.items() if commit != origin.commit}
        return [name for name, commit in older.items() if model_of(name) in current and may_be_same_repo(commit)]

    def _allowing_for_updates(self, identity: Identity) -> Identity:
        """text-generation-webui notes no commit, and only the LFS files' digests."""
        self._hash(identity)
        scan, noted = identity.scan, identity.origin.digests
        differing = {name: w for name in scan.files if (w := identity.wanted(name)) and not self._context.fits(*w)}
        older = {
            name: noted[name] for name, w in differing.items() if noted.get(name, w.entry.digest) != w.entry.digest
        }
        # Where the weights are current, only another size suggests that a small file was revised on the Hub.
        unknown = frozenset(
            name
            for name, (_, stat, entry) in differing.items()
            if name not in noted and (older or (not entry.digest.is_lfs and 0 < stat.size != entry.size))
        )
        why = "it differs from the repo's latest version, and nothing says which commit it came from"
        return replace(identity, digests={**identity.digests, **older}, unknown=unknown, why_unknown=why)

    def _hash(self, identity: Identity) -> None:
        if not self._context.quick:
            self._context.hashes.compute(identity.hashes_wanted())

    def _fits(self, identity: Identity) -> bool:
        """A file that the commit lacks may be a sign of a later one, the more so where the commit is a guess."""
        self._hash(identity)
        may_be_users_own = identity.is_listed_whole and not identity.origin.commit_is_hint
        return all(
            self._context.fits(*wanted)
            if (wanted := identity.wanted(name))
            else may_be_users_own and role_of(name) == "other"
            for name in identity.scan.files
        )

    def _with_rivals(self, identity: Identity, tried: list[Identity]) -> Identity:
        """For a folder that fits no one commit: what the other commits, and hf's notes, say about its files."""
        scan = identity.scan
        rivals = [other.listing for other in tried if other.listing and other.commit != identity.commit]
        if identity.listing and (by_hf := self._notes.by_hf):
            parts: dict[str, dict[str, Entry]] = {}
            for name in by_hf.digests.keys() & scan.files.keys():
                entry = Entry(name, scan.files[name].size, by_hf.digests[name])
                parts.setdefault(by_hf.commits[name], {})[name] = entry
            rivals += [Manifest(identity.listing.repo, commit, part, whole=False) for commit, part in parts.items()]
        others, digests = tuple(rival for rival in rivals if rival.commit != identity.commit), dict(identity.digests)
        for name in [name for name in scan.files if not identity.expected(name) and scan.covers(name)]:
            noted = [rival.entries[name].digest for rival in rivals if name in rival.entries]
            if noted and not self._context.commit_of(scan, name, others):
                digests[name] = noted[0]
        return replace(identity, other_commits=others, digests=digests)

    def _with_own_commits(self, identity: Identity) -> Identity:
        records = (record.listing for record in self._notes.records if record.commit != identity.commit)
        own = tuple(listing for listing in records if listing and listing.repo.is_same(identity.repo))
        return replace(identity, own_commits=own, other_commits=identity.other_commits + own)
