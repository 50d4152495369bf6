"""Invariant 2: what a command that exits 0 has vouched for is there and right. Each function yields (rule, detail)."""

import itertools
import stat

from tests.stateful.apps import APPS, called_for
from tests.stateful.disk import CACHED, RENAMED, TREE, cached, place_of
from tests.stateful.repos import COMMITS, CONFIG, commit_of, etag, has_its_stated_length, is_weights, owners
from tests.stateful.work import is_sound

_FOREIGN_PARTIALS = (".incomplete", ".downloadInProgress", ".part")


def false_successes(command, history):
    if command.verb == "update":  # it speaks of each model, whatever became of the others
        yield from _after_update(command)
    if command.result.code != 0:
        return
    if command.verb == "get" and not command.asked.dry_run:
        for download in command.report.get("downloads") or [command.report]:
            yield from _after_get(command, download)
    elif command.verb == "lock":
        yield from _after_lock(command)
    elif command.is_check:
        yield from _after_check(command, history)


def _differences(files, commit, names, where):
    for name in names:
        if name not in files:
            yield "a file is absent", f"{where}/{name}"
        elif files[name] != commit.files[name]:
            yield "a file is wrong", f"{where}/{name}"


def _after_get(command, download):
    asked, disk = command.asked, command.after
    repo = asked.names[0] if asked.names else download.get("repo")
    commit = commit_of(repo, download.get("commit"))
    if asked.lock:
        due = commit_of(repo, disk.pins()[repo]["commit"])
    elif command.api_answers or commit_of(repo, asked.revision):
        due = command.resolve(repo, asked.revision)
    else:
        due = commit  # only the Hub knows where a branch is now
    if not commit or commit is not due:
        yield "another commit was fetched", f"{download.get('commit')} of {repo}"
        return
    where = command.targets[0] if asked.local_dir else f"{cached(repo)}/snapshots/{commit.sha}"
    names = sorted({*command.selection(commit), *(file["path"] for file in download["files"])})
    yield from _differences(disk.below(where), commit, names, where)
    for path in (f"{where}/{name}" for name in names):
        if command.other_user and path in disk.files and not disk.files[path].mode & stat.S_IROTH:
            yield "a file cannot be read", path
    revision = disk.pins()[repo]["revision"] if asked.lock else asked.revision or "main"
    ref = f"{cached(repo)}/refs/{revision}"
    is_behind = not asked.local_dir and revision != commit.sha and disk.read(ref) != commit.sha.encode()
    if is_behind and not _has_to_stay(command, ref, commit):
        yield "a ref is bad", ref


def _has_to_stay(command, ref, commit):
    """Whether the ref is unchanged, and its snapshot has a file that the new one lacks or has yet to replace."""
    disk, snapshots, sha = command.after, f"{cached(commit.repo)}/snapshots", command.before.read(ref) or b""
    old = disk.below(f"{snapshots}/{sha.decode(errors='replace').strip()}").keys()
    absent = commit.files.keys() - disk.below(f"{snapshots}/{commit.sha}").keys()
    return disk.read(ref) == sha and bool(old & absent or (absent and old - commit.files.keys()))


def _after_update(command):
    """A model that is called updated has the branch's files in place of its own, and whole weights if it had any."""
    for model in command.report.get("models", ()):
        place, repo = place_of(command.relative(model["path"])), model["repo"]
        if model["state"] != "updated" or place in APPS:
            continue
        head, old, new = command.resolve(repo, model["revision"]), place, place
        if place in CACHED:
            ref = f"{place}/refs/{model['revision']}"
            shas = ((disk.read(ref) or b"").decode().strip() for disk in (command.before, command.after))
            old, new = (f"{place}/snapshots/{sha}" for sha in shas)
            if not new.endswith(head.sha):
                yield "a ref is bad", ref
        names = {name for commit in COMMITS[repo] for name in commit.files}
        held = {name for name, data in command.before.content(old).items() if name in names and owners(data) == {repo}}
        due = held & head.files.keys() | set(head.weights if any(map(is_weights, held - head.files.keys())) else ())
        yield from _differences(command.after.below(new), head, sorted(due), new)


def _after_lock(command):
    earlier, pins = command.before.pins(), command.after.pins()
    for repo in {*earlier, *command.asked.names} - pins.keys():
        yield "a repo is not in the lock", repo
    for repo, pin in pins.items():
        commit = commit_of(repo, pin["commit"])
        has_moved = pin["commit"] != earlier.get(repo, {}).get("commit")
        if not commit or (has_moved and command.api_answers and commit is not command.resolve(repo, pin["revision"])):
            yield "another commit was locked", repo
            continue
        right = {name: (len(data), etag(name, data)) for name, data in commit.files.items()}
        locked = {name: (file["size"], file["digest"].partition(":")[2]) for name, file in pin["files"].items()}
        if not (locked.items() <= right.items() if pin.get("selection") else locked == right):
            yield "the lock's files are wrong", repo


def _after_check(command, history):
    if command.report.get("status") == "verified":
        if command.asked.quick:
            yield "nothing was hashed", "--quick says verified"
        if not sum(target["files"] for target in command.report["targets"]):
            yield "no file was checked", " ".join(command.targets)
    for place in command.places:
        if TREE in command.targets and set(command.after.content(place)) <= {"README.md", "my-notes.json"}:
            continue  # no model is there
        if command.asked.lock and place in CACHED and CACHED[place] not in command.after.pins():
            continue  # a lock asks only about its own repos
        if place in APPS:
            yield from _app(command, place)
            continue
        yield from _broken_files(command, place)
        if command.asked.quick:
            yield from _sizes(command, place)
        elif command.asked.lock:
            yield from _against_lock(command, place)
        elif place in CACHED:
            yield from _cached_repo(command, history, place)
        else:
            yield from _folder(command, history, place)


def _app(command, place):
    for name, right in called_for(command.after, place).items():
        data = command.after.read(f"{place}/{name}")
        if data is None:
            yield "a file is absent", f"{place}/{name}"
        elif data != right and not command.asked.quick:
            yield "a file is wrong", f"{place}/{name}"


def _broken_files(command, place):
    """Whichever repo they are from. An empty file that the repo lacks is a placeholder."""
    folders = [f"{place}/snapshots/{each.sha}" for each in _in_scope(command, place)] if place in CACHED else [place]
    for folder in folders:
        for name, data in command.after.content(folder).items():
            if data and (is_weights(name) or name == CONFIG) and not is_sound(name, data):
                yield "a broken file is there", f"{folder}/{name}"


def _lack_of_weights(command, place, files):
    """Only a recorded selection can say that a model which the user names was to have none."""
    has_record = command.before.below(f"{place}/.fetchsafe/records")
    if place in command.targets and not has_record and not any(map(is_weights, files)):
        yield "a model that was named has no weights", place


def _sizes(command, place):
    """--quick vouches for structure alone, and for no file that the repo lacks."""
    if place in CACHED:
        snapshots = command.after.snapshots(place)
        parts = [(snapshots.get(commit.sha, {}), commit.files) for commit in _in_scope(command, place)]
    else:
        files = command.after.content(place)
        parts = [(files, commit.files) for commit in command.commits(place)] or [(files, files)]
    for files, listed in parts:
        for name, data in files.items():
            if is_weights(name) and name in listed and not has_its_stated_length(data or b""):
                yield "weights have the wrong length", f"{place}: {name}"


def _against_lock(command, place):
    pins = command.after.pins()
    if place in CACHED:
        repos = {CACHED[place]}
    else:
        repos = {command.asked.repo} if command.asked.repo else {commit.repo for commit in command.commits(place)}
        if not repos:
            yield "it was not compared with the repo", place
    for repo in repos:
        if repo not in pins:
            yield "the repo is not in the lock", f"{place}: {repo}"
            continue
        commit = commit_of(repo, pins[repo]["commit"])
        where = f"{place}/snapshots/{commit.sha}" if place in CACHED else place
        files = command.after.below(where)
        moved = {name: data for name, data in commit.files.items() if data == files.get(RENAMED)}
        yield from _differences(moved | files, commit, pins[repo]["files"], where)


def _folder(command, history, place):
    """One commit of each repo that the report names must account for the files."""
    asked, files = command.asked, command.after.content(place)
    commits = [commit for commit in command.commits(place) if asked.repo in (None, commit.repo)]
    by_repo = {commit.repo: [each for each in commits if each.repo == commit.repo] for commit in commits}
    if not commits:
        yield "it was not compared with the repo", place
        return
    yield from _lack_of_weights(command, place, files)
    if asked.revision and command.api_answers:
        named = [command.resolve(repo, asked.revision) for repo in by_repo]
        if not set(named) & set(commits):
            yield "it was not compared with the revision", place
    choices = itertools.product(*by_repo.values())
    yield from min((list(_against_commits(command, history, place, files, choice)) for choice in choices), key=len)


def _against_commits(command, history, place, files, commits):
    if RENAMED in files:
        names = [name for commit in commits for name in commit.weights if commit.files[name] == files[RENAMED]]
        is_extra = any(each["path"] == RENAMED and each["kind"] == "extra" for each in command.report["findings"])
        if not (names or is_extra):
            yield "a renamed file is wrong", f"{place}/{RENAMED}"
        files = files if is_extra else dict.fromkeys(names, files[RENAMED]) | files
    right = {name for name, data in files.items() for commit in commits if data and commit.files.get(name) == data}
    if not right:
        yield "no file is the repo's", place
    right |= {name for name in files if _is_noted_for_another_repo(command, place, name, commits)}
    for name in sorted(files.keys() - right):
        if any(name in commit.files for commit in commits):
            yield "a file is wrong", f"{place}/{name}"
    weights = [files[name] for name in right if is_weights(name)]
    if weights and CONFIG in right and not any(owners(data) & owners(files[CONFIG]) for data in weights):
        yield "the config is another repo's than the weights", place
    for commit in commits:
        yield from _absences(command, history, place, files, commit)


def _is_noted_for_another_repo(command, place, name, commits):
    """Repos may share a folder, and a file belongs to the one that fetched it. --repo speaks for the weights."""
    data = command.after.read(f"{place}/{name}")
    if not owners(data) or owners(data) & {each.repo for each in commits} or (command.asked.repo and is_weights(name)):
        return False
    notes = [command.after.read(f"{place}/.cache/huggingface/download/{name}.metadata") or b""]
    notes += command.after.below(f"{place}/.fetchsafe/records").values()
    return any(etag(name, data).encode() in note for note in notes)


def _absences(command, history, place, files, commit):
    """A subset is a download too, so a file may be absent unless something shows that it was asked for."""
    recorded, names = history.recorded.get(place, (None, ()))
    absent = [name for name in commit.files if name not in files]
    has_weights = any(files.get(name) == commit.files[name] for name in commit.weights)
    for name in absent:
        if recorded is commit and name in names and not command.asked.revision:
            yield "a file that was to be fetched is absent", f"{place}: {name}"
        elif has_weights and is_weights(name):
            yield "a shard is absent", f"{place}: {name}"
    everything = command.after.below(place)
    has_record = any(name.startswith(".fetchsafe/records/") for name in everything)
    if not (has_record or any(map(is_weights, command.after.content(place)))):
        digests = [etag(name, commit.files[name]) for name in commit.weights]
        for name in everything:
            if name.endswith(_FOREIGN_PARTIALS) and ".fetchsafe/" not in name and any(d in name for d in digests):
                yield "the only weights are unfinished", f"{place}/{name}"


def _is_whole_cache(command, place):
    return place in CACHED and place not in command.targets


def _in_scope(command, place):
    """The commits of a cached repo that the command was about."""
    present = command.after.snapshots(place)
    if command.asked.lock:
        shas = {command.after.pins()[CACHED[place]]["commit"]}
    elif _is_whole_cache(command, place):
        shas = present
    else:
        revision = command.asked.revision or "main"
        named = (command.after.read(f"{place}/refs/{revision}") or revision.encode()).decode()
        shas = {commit.sha for commit in command.commits(place)} | ({named} & present.keys())
    return [commit for sha in sorted(shas) if (commit := commit_of(CACHED[place], sha))]


def _cached_repo(command, history, place):
    disk, commits = command.after, _in_scope(command, place)
    revision = command.asked.revision or "main"
    named = commit_of(CACHED[place], (disk.read(f"{place}/refs/{revision}") or revision.encode()).decode())
    begun = history.recorded.get(place, (None, ()))[0]
    if begun and begun not in commits and _is_whole_cache(command, place):
        yield from _absences(command, history, place, {}, begun)  # its snapshot has no file yet
    for commit in commits:
        where = f"{place}/snapshots/{commit.sha}"
        files = disk.below(where)
        listings = (f"{place}/trees/{commit.sha}.json", f"{place}/.fetchsafe/records/{commit.sha}.json")
        is_asked_for = not (_is_whole_cache(command, place) or command.asked.offline)
        wants_listing = is_asked_for or any(map(disk.read, listings))
        names = [name for name in files if name in commit.files]
        if not wants_listing:
            names = [name for name in names if not _leads_to_sound_blob(disk.files[f"{where}/{name}"])]
        yield from _differences(files, commit, names, where)
        if commit is named or len(commits) == 1:
            yield from _lack_of_weights(command, place, files)
        yield from _absences(command, history, place, files, commit)
        for name in sorted(files.keys() & disk.below(f"{place}/.no_exist/{commit.sha}").keys()):
            yield "a marker hides a file", f"{where}/{name}"
    head = commit_of(CACHED[place], (disk.read(f"{place}/refs/main") or b"").decode())
    # hf 0.x writes the ref for a download into a folder too, so only a blob that has lost its link shows a lack.
    linked = {entry.link.rpartition("/")[2] for path, entry in disk.files.items() if entry.link and place in path}
    loose = disk.below(f"{place}/blobs").keys() - linked
    has_blobs = head and any(etag(name, data) in loose for name, data in head.files.items())
    if has_blobs and not command.asked.revision and not disk.below(f"{place}/snapshots/{head.sha}"):
        yield "a ref has blobs and no snapshot", place
    if commits and not command.asked.revision:
        for name, data in disk.below(f"{place}/refs").items():
            if not commit_of(CACHED[place], data.decode()):
                yield "a ref is bad", f"{place}/refs/{name}"


def _leads_to_sound_blob(entry):
    if entry.link is None or entry.data is None:
        return False
    return entry.link.endswith((etag(CONFIG, entry.data), etag(".safetensors", entry.data)))
