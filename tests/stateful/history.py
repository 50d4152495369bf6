"""What the oracle remembers of earlier steps, because the files alone do not show it."""

from tests.stateful.disk import ASIDE, CACHED, FOLDERS, is_content, is_within
from tests.stateful.repos import commit_of, etag
from tests.stateful.work import is_sound


class History:
    """Each entry is dropped as soon as a step leaves it in doubt."""

    def __init__(self):
        self.origins = {}  # folder: the commit that was last downloaded whole, and that its notes do not contradict
        self.recorded = {}  # place: (commit, names) that the last `get` recorded as its selection
        self.unsettled = set()  # cached repos whose refs, listings or records may be wrong or unfinished
        self.adopted = set()  # protected bytes whose only copy has become a partial
        self.pinned = set()  # (cached repo, commit hash) that `get` fetched by that hash
        self.undoable = None  # the last get or repair that set anything aside
        self.last = None  # the last command

    def forget(self, place):
        """The place's notes are no longer to be relied on."""
        self.origins.pop(place, None)
        self.recorded.pop(place, None)
        self.unsettled.add(place)

    def unpin(self, place):
        """Only our record tells that a snapshot was fetched by its commit."""
        self.pinned = {each for each in self.pinned if each[0] != place}

    def downloaded(self, place, commit, lists_files=False):
        """Another tool has worked in a folder. `commit` is None unless it fetched all of it."""
        if place in FOLDERS:
            self.forget(place)
            if commit:
                self.origins[place] = commit
            if commit and lists_files:
                self.recorded[place] = commit, list(commit.files)

    def deleted(self, place, name):
        """Notes may rightly miss a file that an earlier repo left in a shared folder."""
        if place in self.origins and name not in self.origins[place].files:
            del self.origins[place]

    def learn(self, command):
        self.last = command
        if command.verb == "clean":
            self._learn_from_clean(command)
        for place in command.places if command.verb == "update" else ():
            if any(is_within(path, place) for path in command.changes):
                self.forget(place)
        if command.only_looks or command.verb not in ("get", "repair"):
            return
        if any(ASIDE in path for path in command.changes):
            self.undoable = None if command.asked.undo else command
        for place in command.places:
            if command.asked.undo:
                if any(is_within(path, place) for path in command.changes):
                    self.forget(place)
            elif command.verb == "get":
                self._learn_from_get(command, place)
            elif any(is_within(path, place) for path in command.changes):
                self._learn_from_repair(command, place)

    def _learn_from_clean(self, command):
        for place in CACHED:
            gone = [path for path in command.changes if is_within(path, f"{place}/snapshots")]
            gone = {path.split("/")[4] for path in gone if path.count("/") == 4} - command.after.snapshots(place).keys()
            if place in self.recorded and self.recorded[place][0].sha in gone:
                del self.recorded[place]
            if gone and command.result.code != 0:
                self.unsettled.add(place)

    def _learn_from_get(self, command, place):
        changes = [path for path in command.changes if is_within(path, place)]
        succeeded, was_settled = command.result.code == 0, place not in self.unsettled
        if not changes and not succeeded:
            return
        self.forget(place)
        if succeeded:
            commit = commit_of(command.report.get("repo"), command.report.get("commit"))
            if commit and command.asked.revision == commit.sha:
                self.pinned.add((place, commit.sha))
            if was_settled:
                self.unsettled.discard(place)
        elif any(path.endswith(".part") and path in command.after.files for path in changes):
            is_plain = command.api_answers and not command.asked.lock
            commit = command.resolve(command.asked.names[0], command.asked.revision) if is_plain else None
        else:
            commit = None
        if commit and CACHED.get(place, commit.repo) == commit.repo:
            names = command.selection(commit)
            self.recorded[place] = commit, names
            if succeeded and len(names) == len(commit.files):
                self.origins[place] = commit

    def _learn_from_repair(self, command, place):
        if place in FOLDERS and command.commits(place) != [self.origins.get(place)]:
            self.origins.pop(place, None)
        if command.asked.repo or command.asked.revision or command.asked.lock:
            self.recorded.pop(place, None)
        if command.result.code != 0:
            self.unsettled.add(place)
        elif not (command.asked.revision or command.asked.lock):
            self.unsettled.discard(place)

    def healthy_commit(self, disk, folder):
        """The commit of which the folder is a healthy, complete copy. The user's sound files may lie beside it."""
        commit = self.origins.get(folder)
        content = {
            name: data
            for name, data in disk.content(folder).items()
            if not (name.startswith("my-") and (data == b"" or is_sound(name, data)))
        }
        is_unfinished = any(name.endswith(".aria2") for name in disk.below(folder))
        return commit if commit and content == commit.files and not is_unfinished else None

    def is_healthy_in_cache(self, disk, place):
        snapshots = disk.snapshots(place)
        commits = [commit_of(CACHED[place], sha) for sha in snapshots]
        if place in self.unsettled or not commits or disk.below(f"{place}/.no_exist"):
            return False
        folders = {path.split("/")[4] for path in disk.entries if path.startswith(f"{place}/snapshots/")}
        if folders != snapshots.keys():
            return False  # a download was killed before its first file
        right = {etag(name, data): data for commit in commits for name, data in commit.files.items()}
        blobs = {
            name: data for name, data in disk.below(f"{place}/blobs").items() if is_content(f"{place}/blobs/{name}")
        }
        return (
            all(snapshots[commit.sha] == commit.files for commit in commits)
            and blobs == right
            and all(commit_of(CACHED[place], ref.decode()) for ref in disk.below(f"{place}/refs").values())
        )
