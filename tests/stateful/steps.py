"""What can happen in a run. A step takes plain values and does nothing where it does not apply, so any can go."""

import base64
import hashlib
import os
import random
import shutil
import struct
import sys
import time
from fnmatch import fnmatchcase

from tests.stateful import apps, repos
from tests.stateful.apps import LM_STUDIO, OLLAMA
from tests.stateful.disk import CACHE, CACHED, FOLDERS, MINE, RENAMED, cached, place_of
from tests.stateful.repos import COMMITS, etag, is_weights, owners, tensor_span
from tests.stateful.work import is_no_ones_work
from tests.stateful.world import date_back
from tests.support.hfd import write_notes

_BLOCK = 4096
_PARTIAL_ENDINGS = {
    "hf": ".1a2b3c4d.incomplete",
    "hf 0.x": ".incomplete",
    "llama.cpp": ".downloadInProgress",
    "Rust hf-hub": ".part",
}


def fetchsafe(world, words, hub="up"):
    world.fetchsafe(words, hub)


def hint(world, hub="up"):
    if world.hint and "--help" not in world.hint:
        world.fetchsafe(world.hint, hub, is_hint=True)


def kill(world, words, die_at, elsewhere, at_once):
    """With `at_once`, the next command finds the dead process's claims still fresh."""
    world.fetchsafe(words, die_at=die_at, elsewhere=elsewhere)
    if not at_once:
        world.let_time_pass()


def write_during(world, path, words):
    """A program has the file open for writing while the command runs."""
    if sys.platform == "linux" and (world.root / path).is_file():
        with (world.root / path).open("r+b"):
            world.story.append(f"a program opens {path} for writing, until the next command ends")
            world.fetchsafe(words, being_written=path)


def share(world, path, words):
    """Makes a file private. Its owner runs the command, and then another user does, which only root can arrange."""
    if hasattr(os, "geteuid") and os.geteuid() == 0 and (world.root / path).is_file():
        (world.root / path).chmod(0o600)
        world.tell("edits", f"chmod 600 {path}")
        world.fetchsafe(words)
        world.fetchsafe(words, other_user=True)


def publish(world, repo):
    commit = COMMITS[repo][min(world.resolve(repo, None).number + 1, len(COMMITS[repo]) - 1)]
    world.programs.repos[repo].refs["main"] = commit.sha
    world.tell("new commits", f"main of {repo} moves to commit {commit.number}, {commit.sha[:8]}")


def renew(world, repo):
    """The branch moves on and is fetched again, which leaves an old revision in the cache."""
    if not world.disk.snapshots(cached(repo)):
        world.fetchsafe(["get", repo])
    publish(world, repo)
    world.fetchsafe(["get", repo])


def update(world, repo, words, hub="up"):
    """The branch moves on, and `update` follows it."""
    publish(world, repo)
    world.fetchsafe(words, hub)


def hf(world, release, repo, revision, folder, only=None):
    """The real huggingface_hub downloads into a folder or, with None, into the cache."""
    commit = world.resolve(repo, revision)
    places = {"local_dir": folder and world.root / folder, "cache_dir": world.root / CACHE}
    error = world.programs.hf(release, repo_id=repo, revision=revision, allow_patterns=only, **places)
    world.history.downloaded(folder, None if error or only else commit)
    what = f"{' '.join(only)} of " if only else ""
    ending = f", and fails: {error}" if error else ""
    world.tell("other downloads", f"{release} downloads {what}{_name(commit, revision)} to {folder or CACHE}{ending}")


def copy(world, repo, revision, folder, tool="cp"):
    """`tool` is "cp", which leaves no notes, "hfd" or "git"."""
    commit, target = world.resolve(repo, revision), world.root / folder
    had_notes = any(target.glob(".*"))
    for name, data in commit.files.items():
        _replace(target / name, data)
        if had_notes:
            _date_later(target / name)
    hub = world.programs.hub
    if tool == "hfd":
        write_notes(target, hub, world.programs.repos[repo], commit.files, revision=revision or "main")
    elif tool == "git":
        _replace(target / ".git/config", f'[remote "origin"]\n\turl = {hub.url}/{repo}\n'.encode())
        _replace(target / ".git/HEAD", f"{commit.sha if revision else 'ref: refs/heads/main'}\n".encode())
        _replace(target / ".git/refs/heads/main", f"{world.resolve(repo, None).sha}\n".encode())
    world.history.downloaded(folder, None if had_notes else commit, lists_files=tool != "cp")
    world.tell("other downloads", f"{tool} puts {_name(commit, revision)} in {folder}")


def duplicate(world, folder, to):
    """`cp -rL`, with the notes, as one does before training."""
    source, history = world.root / folder, world.history
    if source.is_dir() and not (world.root / to).exists():
        shutil.copytree(source, world.root / to, copy_function=_copy_if_there)
        history.downloaded(to, history.origins.get(folder))
        world.tell("edits", f"the user copies {folder} to {to}")


def _copy_if_there(source, target):
    if os.path.exists(source):
        shutil.copy2(source, target)


def install(world, app, quant, linked=False):
    """Another app fetches a model. With `linked`, LM Studio is given a link to Ollama's blob."""
    registry = world.programs.registry.host
    if app == OLLAMA and os.name == "nt":
        return  # the registry's port is part of a folder's name
    blob = world.root / OLLAMA / apps.blob_name(repos.QUANTS[quant])
    linked = linked and app == LM_STUDIO and blob.exists()
    for name, data in (apps.files_of(app, quant) | apps.notes_of(app, quant, registry)).items():
        file = world.root / app / name
        _replace(file, data)
        if linked:
            _link(file, blob)
        else:
            date_back(file)  # a young blob counts as a running download
    world.tell("other downloads", f"{app} gets {quant}{', as a link to the blob of Ollama' if linked else ''}")


def unlist(world, quant):
    """A manifest of Ollama's goes, and its blobs stay."""
    for manifest in (world.root / OLLAMA).glob(f"manifests/*/*/*/{apps.tag_of(quant)}"):
        manifest.unlink()
        world.tell("edits", f"Ollama's manifest of {quant} is removed")


def abandon(world, tool, repo, folder, finished):
    """Another tool is killed in the last weight file, having fetched what the globs in `finished` match."""
    commit, place = world.resolve(repo, None), world.root / cached(repo)
    name = commit.weights[-1]
    data, digest = commit.files[name], etag(name, commit.files[name])
    if tool.startswith("hf"):
        hf(world, tool, repo, None, folder, finished)
    else:
        _replace(place / "refs/main", commit.sha.encode())
        (place / "snapshots" / commit.sha).mkdir(parents=True, exist_ok=True)
        for each in commit.files:
            if any(fnmatchcase(each, glob) for glob in finished):
                _put_in_cache(place, commit, each, leave_lock=tool == "Rust hf-hub")
    if folder:
        short = base64.urlsafe_b64encode(hashlib.sha1(f"{name}.metadata".encode()).digest()).decode()
        partial = world.root / folder / ".cache/huggingface/download" / f"{short}.{digest}{_PARTIAL_ENDINGS[tool]}"
    else:
        partial = place / "blobs" / f"{digest}{_PARTIAL_ENDINGS[tool]}"
    if folder or not (place / "blobs" / digest).exists():
        _replace(partial, data[: len(data) // 2])
        date_back(partial)
    world.tell("other tools killed", f"{tool} is killed in {name} of {repo}, with {' '.join(finished)} fetched")


def _put_in_cache(place, commit, name, leave_lock):
    digest = etag(name, commit.files[name])
    if not (place / "blobs" / digest).exists():
        _replace(place / "blobs" / digest, commit.files[name])
    if leave_lock:
        (place / "blobs" / f"{digest}.lock").touch()
    _link(place / "snapshots" / commit.sha / name, f"../../blobs/{digest}")


def _rewritten(old, start, rng):
    return old[:start] + rng.randbytes(max(len(old) - start, 0))


TUNINGS = {
    "whole": lambda old, rng: _rewritten(old, tensor_span(old)[0], rng),
    "last layers": lambda old, rng: _rewritten(old, len(old) - len(old) // 40, rng),
    # These two cannot be told from damage, so they may be mended, but not lost.
    "a few numbers": lambda old, rng: _rewritten(old, len(old) - 64, rng),
    "pruned": lambda old, rng: old[:-300] + bytes(200) + old[-100:],
}


def train(world, folder, shards, tuning, seed):
    """A trainer saves over a model. `shards` are the bounds of a slice of its weight files."""
    names = sorted(filter(is_weights, world.disk.content(folder)))
    for number, name in enumerate(names[slice(*shards)]):
        edit(world, f"{folder}/{name}", "by rename", seed + number, tuning)


def edit(world, path, how, seed, tuning="whole"):
    """The user changes a file: in place (in a cache, through the link), by rename, or by linking to their own."""
    file, spaces = world.root / path, b" " * (1 + seed % 50)
    old = file.read_bytes() if file.is_file() else b""
    if not old or is_no_ones_work(old):
        return
    if tensor_span(old):
        new, what = TUNINGS[tuning](old, random.Random(seed)), f"fine-tunes ({tuning})"
    else:
        new, what = old + spaces + b"\n" if seed % 2 else old.replace(b"\n", spaces + b"\n", 1), "edits"
    file.with_name(f"{file.name}.aria2").unlink(missing_ok=True)
    if how == "in place":
        file.write_bytes(new)
    elif how == "by rename":
        _replace(file, new)
    else:
        own = world.root / MINE / f"{seed}-{file.name}"
        _replace(own, new)
        file.unlink()
        if how == "by symlink":
            file.symlink_to(os.path.relpath(own, file.parent))
        else:
            os.link(own, file)
    _date_later(file)
    world.tell("edits", f"the user {what} {path}, {how}")


def add(world, folder, name, seed):
    """The user saves a file of their own, which may have a name that repos use."""
    weights = COMMITS["acme/alpha"][0].files[repos.SINGLE]
    data = weights[:-8000] + random.Random(seed).randbytes(8000) if is_weights(name) else b'{"run": %d}\n' % seed
    _replace(world.root / folder / name, data)
    _date_later(world.root / folder / name)
    world.tell("edits", f"the user saves their own {folder}/{name}")


def _holed(data):
    return data[:_BLOCK] + bytes(len(data[_BLOCK : 2 * _BLOCK])) + data[2 * _BLOCK :]


def _flipped(data):
    return data[:-3] + bytes([data[-3] ^ 0x10 or 1]) + data[-2:]


DAMAGE = {
    "cut": lambda data: data[: len(data) * 2 // 3],
    "emptied": lambda data: b"",
    "holed": _holed,
    "holed by aria2c": _holed,
    "zeroed": lambda data: bytes(len(data)),
    "flipped": _flipped,
    "flipped, keeping its date": _flipped,
    "lengthened": lambda data: data + b"more bytes",
    "a pointer": repos.pointer_to,
    "a web page": lambda data: repos.PAGE,
    "an error body": lambda data: repos.ERROR,
}


def damage(world, path, how):
    file = world.root / path
    old = file.read_bytes() if file.is_file() else b""
    needs_whole_weights = how in ("a pointer", "holed by aria2c")
    if len(old) < 4 or is_no_ones_work(old) or (needs_whole_weights and not (owners(old) and is_weights(path))):
        return
    was = file.stat()
    if how.endswith("its date"):
        time.sleep(0.02)  # the change time must move, or `get` may rightly trust its earlier hash
    file.write_bytes(DAMAGE[how](old))
    if how.endswith("its date"):
        os.utime(file, ns=(was.st_atime_ns, was.st_mtime_ns))
    else:
        _date_later(file)
    if how == "holed by aria2c" and place_of(path) in FOLDERS:
        control = struct.pack(">HIIIQQIBI", 1, 0, 0, _BLOCK, len(old), 0, 1, 0b10110000, 0)
        file.with_name(f"{file.name}.aria2").write_bytes(control)
    world.tell("damage", f"{path} is {how}")


def delete(world, path, blob):
    """With `blob`, what a link in the cache leads to is deleted, and the link stays."""
    file = world.root / path
    if file.is_file():
        (file.resolve() if blob else file).unlink()
        world.history.deleted(place_of(path), file.name)
        world.tell("damage", f"{'the target of ' if blob else ''}{path} is deleted")


def rename(world, path):
    place = place_of(path)
    if place in FOLDERS and is_weights(path) and (world.root / path).is_file():
        os.replace(world.root / path, world.root / place / RENAMED)
        world.history.forget(place)
        world.tell("edits", f"the user renames {path} to {RENAMED}")


def swap(world, path, other):
    first, second = world.root / path, world.root / other
    if first != second and first.is_file() and second.is_file():
        spare = first.rename(first.with_name("spare"))
        second.rename(first)
        spare.rename(second)
        world.tell("damage", f"{path} and {second.name} are swapped")


def mix(world, path, repo, number):
    """A file is overwritten by its namesake from some commit."""
    file, commit = world.root / path, COMMITS[repo][number]
    if file.is_file() and file.name in commit.files:
        file.write_bytes(commit.files[file.name])
        _date_later(file)
        world.tell("damage", f"{path} is overwritten with that of {_name(commit, commit.sha)}")


NOTES = {
    "ref": "refs/main",
    "listing": "**/trees/*.json",
    "record": ".fetchsafe/records/*.json",
    "stamps": ".fetchsafe/stamps.jsonl",
    "hf's note": ".cache/huggingface/download/*.metadata",
    "partial": ".fetchsafe/partial/*.part",
}


def spoil_notes(world, place, which, how):
    """`how` is "deleted", "emptied", or "garbled", which for a ref is the newline that `echo` leaves."""
    files = sorted((world.root / place).glob(NOTES[which]))
    for file in files:
        data = file.read_bytes()
        garbled = data + b"\n" if which == "ref" else data[: len(data) // 2] + b"?"
        file.unlink() if how == "deleted" else file.write_bytes(garbled if how == "garbled" else b"")
    if files:
        world.history.forget(place)
        world.history.unpin(place)
        world.tell("damage", f"each {which} in {place} is {how}")


def hide(world, path):
    """A `.no_exist` marker for a file in a snapshot."""
    if place_of(path) in CACHED and (world.root / path).is_file():
        _replace(world.root / path.replace("/snapshots/", "/.no_exist/"), b"")
        world.tell("damage", f"a marker hides {path}")


def lose_links(world, place):
    """As when a cache is copied by a program that skips links."""
    if links := [path for path in (world.root / place).glob("snapshots/*/*") if path.is_symlink()]:
        for link in links:
            link.unlink()
        world.history.forget(place)
        world.tell("damage", f"the links in {place} are lost")


def copy_through_links(world, place):
    """As `cp -rL` leaves a cache."""
    if links := [path for path in (world.root / place).glob("snapshots/*/*") if path.is_symlink() and path.exists()]:
        for link in links:
            _replace(link, link.read_bytes())
        world.tell("edits", f"the links in {place} become copies")


def remove(world, place):
    if (world.root / place).exists():
        shutil.rmtree(world.root / place)
        world.history.forget(place)
        world.history.unsettled.discard(place)
        world.history.unpin(place)
        world.tell("edits", f"the user removes {place}")


def _name(commit, revision):
    return f"{commit.repo} at {(revision or 'main')[:8]} (commit {commit.number})"


def _replace(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(data)


def _link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _date_later(path):
    """hf overlooks a change made within a second of its note, which would make a run depend on the machine's speed."""
    os.utime(path, (time.time() + 2,) * 2)
