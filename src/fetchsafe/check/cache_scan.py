"""Reading one repo's folder in the cache: its snapshots as subjects, and the faults of its layout."""

import os
import re
from collections.abc import Callable
from functools import partial

from fetchsafe.check.place import Fix, Place
from fetchsafe.check.structure import DANGLING_LINK, INTERRUPTED_REPAIR, unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.model import Digest, Manifest, RepoId, is_hash
from fetchsafe.core.report import Severity
from fetchsafe.core.text import decode_text, shell_word
from fetchsafe.core.units import human_size
from fetchsafe.names.paths import STATE_FOLDER, is_litter, is_safe
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, gate, hf_files
from fetchsafe.stores.hf_cache.layout import is_cached_repo, read_ref, repo_folder, write_ref
from fetchsafe.stores.leftovers import Leftover, adopted_files, is_downloading, leftovers_in
from fetchsafe.stores.state.records import (
    NewerRecordError,
    Record,
    read_record,
    record_path,
    recorded_commits,
    usable_record,
)
from fetchsafe.stores.state.stamps import Stamps

CORRUPT_LISTING = "corrupt-listing"
_DOWNLOAD_NOTES = re.compile(r"(?:^|/)(?:\.fetchsafe|\.cache/huggingface|\.hfd|\.git|snapshots)/")
_IN_HF_HOME = ("accelerate", "assets", "datasets", "hub", "modules", "stored_tokens", "token", "xet")


class CachedRepo:
    def __init__(self, cache_dir: str, repo: RepoId) -> None:
        self.root = repo_folder(cache_dir, repo)
        self.place = Place(disk.plain_path(self.root), repo, cache_dir)
        self.from_hf_listing: set[str] = set()
        self._repo, self._state = repo, disk.under(self.root, STATE_FOLDER)
        self._records: dict[str, Record] = {}
        self._is_downloading = is_downloading(self.root, cache_dir)
        self._adopted = {} if self._is_downloading else adopted_files(self.root)
        snapshots = disk.under(self.root, "snapshots")
        self._snapshots = [name for name in disk.names_in(snapshots) if os.path.isdir(disk.under(snapshots, name))]
        self.commits = [name for name in self._snapshots if is_hash(name)]
        self.commits += [c for c in recorded_commits(self._state) if c not in self.commits and self._is_mislaid(c)]

    def _is_mislaid(self, commit: str) -> bool:
        """Whether a snapshot is gone and its ref and blobs are not. `hf cache rm` takes them all."""
        record = usable_record(self._state, commit)
        if not record or not any(read_ref(self.root, name) == commit.encode("ascii") for name in record.revisions):
            return False
        digests = (record.manifest.entries[name].digest.hex for name in record.selected)
        return any(os.path.exists(disk.under(self.root, f"blobs/{digest}")) for digest in digests)

    def read_snapshot(self, commit: str) -> Subject:
        subject = Subject(disk.under(self.root, f"snapshots/{commit}"), {}, self._repo, commit)
        subject.stamps, subject.is_downloading = Stamps(self._state), self._is_downloading
        subject.why_unproven = "the cache has no digest for it"
        links = subject.links
        for name, item in disk.walk(subject.folder):
            try:
                if stat := disk.stat_of(item.path):
                    subject.files[name] = stat
                if item.is_symlink() and (stat or not os.path.exists(item.path)):
                    links[name] = os.readlink(item.path).replace("\\", "/").rpartition("/")[2]
            except OSError as error:
                subject.flawed[name] = unreadable(error)
        self.place.subjects.append(subject)
        self.use_listing(subject, self._saved_listing(subject, commit))
        if subject.lacks_selected() and not self._is_downloading:
            # One may have begun since the files were listed.
            subject.is_downloading = self._is_downloading = is_downloading(self.root, self.place.cache_dir)
        return subject

    def use_listing(self, subject: Subject, manifest: Manifest | None) -> None:
        subject.manifest, subject.digests = manifest, {}
        links = subject.links
        for name in [name for name in subject.files if is_litter(name) and name not in links]:
            if not subject.entry(name):
                del subject.files[name]
        for name, blob in links.items():
            if name not in subject.files and name not in subject.flawed:
                subject.flawed[name] = DANGLING_LINK
            if not subject.entry(name) and is_hash(blob) and not (manifest and manifest.whole):
                subject.digests[name] = Digest.of(blob, lfs=len(blob) == 64)
        for name, digest in self._adopted.items():
            if (entry := subject.entry(name)) and entry.digest.hex == digest and name not in subject.files:
                subject.flawed.setdefault(name, INTERRUPTED_REPAIR)

    def disagrees(self, subject: Subject) -> bool:
        """Whether the listing lacks a file, or names another blob than its link does."""
        links = ((subject.entry(name), blob) for name, blob in subject.links.items() if is_hash(blob))
        return not all(map(subject.entry, subject.files)) or any(not e or e.digest.hex != blob for e, blob in links)

    def mark_listing_corrupt(self, commit: str, why: str, truth: Manifest | None) -> None:
        path = hf_files.tree_path(self.root, commit)
        fix: Fix = partial(_drop, path)
        if truth and truth.whole:
            fix = partial(hf_files.write_tree, self.root, truth, self.root)
        self._add(f"trees/{commit}.json", CORRUPT_LISTING, "damage", why, fix)
        self.from_hf_listing.discard(commit)

    def unused_blobs(self) -> dict[str, int]:
        used = {blob for subject in self.place.subjects for blob in subject.links.values()}
        for subject in self.place.subjects:
            copies = (subject.entry(name) for name in subject.files.keys() - subject.links.keys())
            used.update(entry.digest.hex for entry in copies if entry)
        blobs = disk.under(self.root, "blobs")
        names = [name for name in disk.names_in(blobs) if name not in used and not name.endswith(".incomplete")]
        return {name: stat.size for name in names if (stat := disk.stat_of(disk.under(blobs, name)))}

    def unfinished_blobs(self) -> list[Leftover]:
        """A partial may outlive the download that another run has finished."""
        leftovers = leftovers_in(self.root, self.place.cache_dir)
        return [each for each in leftovers if not os.path.exists(disk.under(self.root, f"blobs/{each.key}"))]

    def check_lost_links(self, subject: Subject) -> None:
        """A copy that skips symlinks leaves an empty snapshot beside its blobs."""
        if subject.files or subject.flawed or subject.selected or self._is_downloading:
            return
        if subject.manifest:
            unused = self.unused_blobs()
            subject.selected = {e.path for e in subject.manifest.entries.values() if e.digest.hex in unused} or None
        else:
            detail = "it is empty while blobs lie unused; only a listing can tell whether it has lost its links"
            self._add(f"snapshots/{subject.commit}", "unproven", "unchecked", detail)

    def markers(self, subject: Subject) -> list[str]:
        """The files that hf has noted as absent from the repo."""
        walk = disk.walk(disk.under(self.root, f".no_exist/{subject.commit}"))
        return [name for name, _ in walk if not is_litter(name)]

    def check_markers(self, subject: Subject) -> None:
        for name in self.markers(subject):
            # A file that someone has added to the snapshot does not make the marker untrue of the repo.
            if subject.entry(name) or (name in subject.files and not subject.is_extra(name)):
                path, detail = (
                    f".no_exist/{subject.commit}/{name}",
                    f"it tells loaders that {name} does not exist, and it does",
                )
                self._add(path, "false-marker", "damage", detail, partial(_drop, disk.under(self.root, path)))

    def check_refs(self, head_of: Callable[[str], str | None], locked: dict[str, str]) -> None:
        """`locked` has the commit that a lock file gives for a revision."""
        names = [name for name, _ in disk.walk(disk.under(self.root, "refs")) if not is_litter(name)]
        contents = {name: read_ref(self.root, name) for name in names if not name.endswith(".tmp")}
        named = {name: decode_text(data).strip() for name, data in contents.items() if data is not None}
        for name, commit in named.items():
            if is_hash(commit) and contents[name] == commit.encode("ascii"):
                continue
            fix: Fix = partial(write_ref, self.root, name, commit, self.root)
            detail = "a newline or other stray bytes surround the commit, so offline loading cannot find it"
            if not is_hash(commit):
                fix = partial(self._restore_ref, name, set(named.values()), head_of)
                detail = "it is empty" if not commit.strip("\0") else "it does not hold a commit"
            self._add(f"refs/{name}", "bad-ref", "damage", detail, fix)
        for name, commit in locked.items():
            if is_hash(other := named.get(name)) and other != commit:
                detail = f"it names commit {str(other)[:8]}, which loading by name will use; get --lock sets it back"
                self._add(f"refs/{name}", "outdated", "note", detail)
        for name, commit in self._refs_owed(locked).items():
            if name not in named:
                detail = "it was never written, so offline loading cannot find the snapshot"
                self._add(
                    f"refs/{name}", "bad-ref", "damage", detail, partial(write_ref, self.root, name, commit, self.root)
                )

    def _refs_owed(self, locked: dict[str, str]) -> dict[str, str]:
        """A ref is a download's last step, so it is due only once all of the selection is here."""
        whole = {each.commit for each in self.place.subjects if each.selected and not each.lacks_selected()}
        records = sorted(self._records.items(), key=lambda item: item[1].updated)
        wanted = [*((name, commit) for commit, record in records for name in record.revisions), *locked.items()]
        return {
            name: commit
            for name, commit in wanted
            if commit in whole and is_safe(name) and not is_hash(name) and not self._is_downloading
        }

    def note_leftovers(self) -> None:
        for name in self._snapshots:
            if not is_hash(name):
                detail = "it is not named after a commit; copy it out of the cache to verify it"
                self._add(f"snapshots/{name}", "odd-snapshot", "unchecked", detail)
        for name, size in {}.items() if self._is_downloading else self.unused_blobs().items():
            self._add(f"blobs/{name}", "orphan-blob", "note", f"{human_size(size)} that no snapshot uses", size=size)
        self.place.note_leftovers(leftovers_in(self.root, self.place.cache_dir))

    def _restore_ref(self, name: str, taken: set[str], head_of: Callable[[str], str | None]) -> None:
        """Only ever to a commit that is cached: a repair does not update a model."""
        records = sorted(self._records.values(), key=lambda record: -record.updated)
        recorded = [record.manifest.commit for record in records if name in record.revisions]
        unclaimed = [commit for commit in self.commits if commit not in taken] or self.commits
        commit = recorded[0] if recorded else unclaimed[0] if len(unclaimed) == 1 else None
        if not self.commits:
            _drop(disk.under(self.root, f"refs/{name}"))
        elif (commit := commit or head_of(name)) and commit in self.commits:
            write_ref(self.root, name, commit, self.root)
        else:
            repo, revision = (shell_word(word, disk.WINDOWS) for word in (str(self._repo), name))
            hint = f"to fetch what {name} is now: fetchsafe get {repo} --revision {revision}"
            raise NotFoundError(f"nothing tells which of the cached commits refs/{name} named", hint)

    def _saved_listing(self, subject: Subject, commit: str) -> Manifest | None:
        record = None
        try:
            if record := read_record(self._state, commit):
                self._records[commit], subject.selected = record, record.selected
        except NewerRecordError as error:
            self._add(f"{STATE_FOLDER}/records/{commit}.json", "newer-record", "unchecked", str(error))
        except OSError as error:
            self._add(f"{STATE_FOLDER}/records/{commit}.json", "unreadable", "unchecked", unreadable(error).detail)
        except ValueError as error:
            fix = partial(_drop, record_path(self._state, commit))
            self._add(f"{STATE_FOLDER}/records/{commit}.json", CORRUPT_LISTING, "damage", str(error), fix)
        ours = record.manifest if record and record.manifest.whole else None
        entries = None
        try:
            entries = hf_files.read_tree(self.root, commit)
        except ValueError as error:
            self.mark_listing_corrupt(commit, str(error), ours)
        except OSError:
            pass  # hf writes it for its owner alone
        if ours and entries is not None and not hf_files.same_files(entries, ours.entries):
            self.mark_listing_corrupt(commit, "it differs from the listing that the Hub gave", ours)
        if ours or entries is None:
            return ours or (record.manifest if record else None)
        self.from_hf_listing.add(commit)
        return Manifest(self._repo, commit, entries)

    def _add(
        self, path: str, kind: str, severity: Severity, detail: str, fix: Fix | None = None, size: int | None = None
    ) -> None:
        self.place.add(self.place.finding(path, kind, severity, detail, size), fix)


def _drop(path: str) -> None:
    gate.give_up(path, gate.is_bookkeeping)


def cache_at(path: str) -> str | None:
    """The cache that this folder is, or that it holds as `HF_HOME` does."""
    if not os.path.isdir(path):
        return None
    if _is_cache(path):
        return path
    hub = os.path.join(path, "hub")
    return hub if os.path.isdir(hub) and _is_cache(hub) and _holds_no_download(path) else None


def _is_cache(folder: str) -> bool:
    return any(is_cached_repo(repo_folder(folder, repo)) for repo in cached_repos(folder))


def _holds_no_download(hf_home: str) -> bool:
    """Beside `hub/`, where it would go unchecked."""
    if not all(name in _IN_HF_HOME or name.startswith(".") for name in disk.names_in(hf_home)):
        return False
    names = (name for name, _ in disk.walk(disk.long_path(hf_home), skip=lambda name: name == "hub"))
    return not any(role_of(name) in ("weights", "data") or _DOWNLOAD_NOTES.search(name) for name in names)


def cached_repos(cache_dir: str) -> list[RepoId]:
    repos = (RepoId.from_cache_folder(name) for name in disk.names_in(disk.long_path(cache_dir)))
    return [repo for repo in repos if repo and os.path.isdir(repo_folder(cache_dir, repo))]
