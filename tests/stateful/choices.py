"""Picks each next step at random, with a look at the disk so that most steps have something to work on."""

from tests.stateful import steps
from tests.stateful.apps import APPS, LM_STUDIO, LM_STUDIO_HOME, OLLAMA
from tests.stateful.disk import ASIDE, CACHED, FOLDERS, LOCK, PLACES, TREE, place_of
from tests.stateful.repos import COMMITS, CONFIG, QUANTS, REPOS, SINGLE, TAG, is_weights, owners

# Each try at an unreachable Hub costs seconds.
_HUBS = {"up": 760, "limited": 70, "down": 60, "api limited": 60, "files limited": 48, "unreachable": 2}
# No selection splits a set of shards.
_SELECTIONS = ([CONFIG], ["--include", "*.json"], ["--include", "*.safetensors"], ["--exclude", "README.md"])
_WEIGHTS = {
    "get": 8,
    "hf": 6,
    "copy": 7,
    "duplicate": 2,
    "install": 14,
    "unlist": 1,
    "kill": 3,
    "abandon": 3,
    "publish": 2,
    "edit": 6,
    "train": 4,
    "add": 2,
    "damage": 8,
    "delete": 3,
    "swap": 3,
    "rename": 2,
    "mix": 2,
    "spoil_notes": 3,
    "hide": 0.5,
    "lose_links": 0.7,
    "remove": 5,
    "share": 0.4,
    "verify": 15,
    "audit": 5,
    "repair": 15,
    "undo": 2,
    "write_during": 1.5,
    "clean": 2,
    "free_space": 4,
    "renew": 5,
    "update": 7,
    "copy_through_links": 2,
    "lock": 2,
}
_HARM = ("edit", "train", "add", "damage", "delete", "swap", "rename", "mix", "spoil_notes", "kill")


class Chooser:
    """A step is (a function of steps.py, its arguments). Each run has its own leaning, so that rare mixtures occur."""

    def __init__(self, rng, world):
        self.rng = rng
        self.world = world
        self._cache_share = rng.choice((0, 0, 0.4, 1, 1))
        self._has_apps = rng.random() < 0.3
        # Harm piles up between the commands of a rough run.
        roughness = dict.fromkeys(_HARM, rng.choice((1, 1, 3)))
        self._weights = [w * roughness.get(name, 1) * rng.choice((0.3, 1, 1, 2)) for name, w in _WEIGHTS.items()]
        self._saw_hint = None
        self._saw_kill = None
        self._saw_repair = None
        self._saw_replacement = None
        self._focus = None
        self._has_space_to_free = False

    def next(self):
        world = self.world
        if world.last and world.last.replaced and world.last is not self._saw_replacement:
            self._saw_replacement = world.last
            if self._chance(0.4):
                return self._command(*self._undo_words(place_of(self.rng.choice(world.last.replaced))))
        if world.last and world.last.repairs_unhindered and world.last is not self._saw_repair:
            self._saw_repair = world.last
            if world.last.changes and self._chance(0.25):
                return steps.fetchsafe, {"words": world.last.words}
        if world.hint and world.last is not self._saw_hint:
            self._saw_hint = world.last
            if self._chance(0.6):
                return steps.hint, {"hub": self._hub() if self._chance(0.3) else "up"}
        self.disk = world.disk
        files_in = self.disk.below if self._chance(0.25) else self.disk.content
        self._filled = [place for place in PLACES if files_in(place)]
        # Chance alone would seldom look at a download just after it was killed.
        if world.last and world.last.result.code == "killed" and world.last is not self._saw_kill:
            self._saw_kill = world.last
            if self._chance(0.6) and (step := self.rng.choice((self._verify, self._audit, self._repair))()):
                return step
        # Nor would it free space before the next harm has made that impossible.
        has_space, self._has_space_to_free = self._has_space_to_free, False
        if has_space and self._focus in self._filled and self._chance(0.7):
            return self._command(*self._space_words(self._focus))
        while True:
            name = self.rng.choices(list(_WEIGHTS), self._weights)[0]
            if step := getattr(self, f"_{name}")():
                self._has_space_to_free = name in ("renew", "update", "copy_through_links", "duplicate")
                return step

    def _chance(self, share):
        return self.rng.random() < share

    def _hub(self):
        return self.rng.choices(list(_HUBS), list(_HUBS.values()))[0]

    def _command(self, *words):
        return steps.fetchsafe, {"words": list(words), "hub": self._hub()}

    def _flag(self, share, *words):
        return list(words) if self._chance(share) else []

    def _revision(self, repo):
        return self.rng.choice((None, None, None, None, TAG, self.rng.choice(COMMITS[repo]).sha))

    def _destination(self):
        """A repo, and a folder or None for the cache."""
        folder = None if self._chance(self._cache_share) else self.rng.choice(FOLDERS)
        repo = self._likely_repo(folder) if folder and self._chance(0.4) else self.rng.choice(REPOS)
        self._focus = folder or next(place for place in CACHED if CACHED[place] == repo)
        return repo, folder

    def _likely_repo(self, folder):
        found = sorted({repo for data in self.disk.content(folder).values() for repo in owners(data)}) or REPOS
        only = sorted(owners(self.disk.read(f"{folder}/README.md")))
        return self.rng.choice(only or ([name for name in REPOS if folder.replace("_", "/").endswith(name)] or found))

    def _place(self):
        """One that holds something, and often the one that the last step worked on."""
        if self._focus not in self._filled or self._chance(0.4):
            self._focus = self.rng.choice(self._filled) if self._filled else None
        return self._focus

    def _file(self):
        place = self._place()
        names = sorted(self.disk.content(place)) if place else []
        names = [name for name in names if place == OLLAMA or not name.startswith("blobs/")]
        return names and f"{place}/{self.rng.choices(names, [4 if is_weights(name) else 1 for name in names])[0]}"

    def _get_words(self):
        repo, folder = self._destination()
        words = ["get", repo]
        if repo in self.disk.pins() and self._chance(0.4):
            words += ["--lock", LOCK]
        else:
            words += self._flag(0.2, *self.rng.choice(_SELECTIONS))
            words += ["--revision", revision] if (revision := self._revision(repo)) else []
        return [*words, *(["--local-dir", folder] if folder else []), *self._flag(0.05, "--force-download")]

    def _get(self):
        words = self._get_words()
        flags = [] if "--force-download" in words else self._flag(0.05, "--offline")
        return self._command(*words, *flags, *self._flag(0.07, "--dry-run"))

    def _kill(self):
        makers = self._get_words, self._repair_words, self._undo_words, self._space_words
        words = self.rng.choices(makers, (6, 4, 1, 1))[0]()
        elsewhere = self._chance(0.4)
        options = {"elsewhere": elsewhere, "at_once": self._chance(0.25 if elsewhere else 0.5)}
        return words and (steps.kill, {"words": words, "die_at": self.rng.randrange(1, 70), **options})

    def _share(self):
        if (path := self._file()) and (place := place_of(path)) not in APPS:
            words = [CACHED[place]] if place in CACHED else [self._likely_repo(place), "--local-dir", place]
            return steps.share, {"path": path, "words": ["get", *words]}
        return None

    def _write_during(self):
        path = self._file()
        if not path or self._focus not in FOLDERS:
            return None
        return steps.write_during, {"path": path, "words": self._words_for("repair", self._focus)}

    def _hf(self):
        repo, folder = self._destination()
        only = self.rng.choice((None, None, None, None, [CONFIG], [CONFIG, "*.safetensors"]))
        release = self.rng.choice(("hf", "hf 0.x"))
        options = {"release": release, "repo": repo, "revision": self._revision(repo), "folder": folder, "only": only}
        return steps.hf, options

    def _copy(self):
        repo, folder = self._destination()
        options = {"repo": repo, "revision": self._revision(repo), "tool": self.rng.choice(("cp", "hfd", "git"))}
        return folder and (steps.copy, {"folder": folder, **options})

    def _duplicate(self):
        folder, to = self._place(), self.rng.choice(FOLDERS)
        if folder not in FOLDERS or to in self._filled:
            return None
        self._focus = to
        return steps.duplicate, {"folder": folder, "to": to}

    def _install(self):
        if not self._has_apps:
            return None
        self._focus = self.rng.choice(APPS)
        return steps.install, {"app": self._focus, "quant": self.rng.choice(list(QUANTS)), "linked": self._chance(0.4)}

    def _unlist(self):
        return OLLAMA in self._filled and (steps.unlist, {"quant": self.rng.choice(list(QUANTS))})

    def _abandon(self):
        repo, folder = self._destination()
        tool = self.rng.choice(("hf", "hf 0.x") if folder else ("hf", "hf 0.x", "llama.cpp", "Rust hf-hub"))
        finished = self.rng.choice(([CONFIG], [CONFIG], ["*.json"], ["*.json", "*00001?of*"], ["nothing"]))
        return steps.abandon, {"tool": tool, "repo": repo, "folder": folder, "finished": finished}

    def _publish(self):
        return steps.publish, {"repo": self.rng.choice(REPOS)}

    def _on_file(self, step, **options):
        path = self._file()
        return path and (step, {"path": path, **options})

    def _edit(self):
        how = self.rng.choices(("in place", "by rename", "by symlink", "by hard link"), (4, 3, 1, 1))[0]
        return self._on_file(steps.edit, how=how, **self._tuning())

    def _tuning(self):
        return {"tuning": self.rng.choices(list(steps.TUNINGS), (3, 3, 1, 1))[0], "seed": self.rng.randrange(10**6)}

    def _train(self):
        folder, shards = self._place(), self.rng.choice(((0, None), (0, None), (1, None), (-1, None), (0, 1)))
        return folder in FOLDERS and (steps.train, {"folder": folder, "shards": shards, **self._tuning()})

    def _add(self):
        name = self.rng.choice(("my-notes.json", "my-adapter.safetensors", SINGLE, CONFIG))
        folder = self._destination()[1]
        return folder and (steps.add, {"folder": folder, "name": name, "seed": self.rng.randrange(10**6)})

    def _damage(self):
        return self._on_file(steps.damage, how=self.rng.choice(["cut", "cut", *steps.DAMAGE]))

    def _delete(self):
        return self._on_file(steps.delete, blob=self._chance(0.3))

    def _hide(self):
        return self._on_file(steps.hide) if self._focus in CACHED else None

    def _lose_links(self):
        return self._focus in CACHED and (steps.lose_links, {"place": self._focus})

    def _mix(self):
        repo = self.rng.choice(REPOS)
        return self._on_file(steps.mix, repo=repo, number=self.rng.randrange(len(COMMITS[repo])))

    def _rename(self):
        return self._on_file(steps.rename)

    def _swap(self):
        if not (path := self._file()):
            return None
        folder = path.rpartition("/")[0]
        others = sorted(f"{folder}/{name}" for name in self.disk.content(folder) if f"{folder}/{name}" != path)
        alike = [other for other in others if other.rpartition(".")[2] == path.rpartition(".")[2]]
        return others and (steps.swap, {"path": path, "other": self.rng.choice(alike or others)})

    def _spoil_notes(self):
        place, how = self._place(), self.rng.choice(("deleted", "emptied", "garbled"))
        kinds = [kind for kind, glob in steps.NOTES.items() if place and any((self.world.root / place).glob(glob))]
        return kinds and (steps.spoil_notes, {"place": place, "which": self.rng.choice(kinds), "how": how})

    def _remove(self):
        return self._filled and (steps.remove, {"place": self.rng.choice(self._filled)})

    def _check_words(self, verb):
        place = self._place()
        return place and [*self._words_for(verb, place), *self._flag(0.3 if place in FOLDERS else 0, "--guess")]

    def _words_for(self, verb, place):
        if place in APPS:
            if self._chance(0.3):
                return ["repair" if verb == "repair" else "audit", "--all"]
            return [verb, f"{LM_STUDIO_HOME}/models" if place == LM_STUDIO and self._chance(0.5) else place]
        if place in CACHED:
            repo = CACHED[place]
            if self.disk.pins() and self._chance(0.15):
                return [verb, "--lock", LOCK]
            if verb == "repair" and self._chance(0.4):
                return [verb]
            return [verb, repo, *self._flag(0.1, "--revision", self._revision(repo) or "main")]
        if place.startswith(TREE) and self._chance(0.4):
            return [verb, TREE]
        others = [CACHED.get(other, other) for other in self._filled if other != place and other not in APPS]
        if others and self._chance(0.35):
            targets = [place, self.rng.choice(others)]
            self.rng.shuffle(targets)
            return [verb, *targets, *self._flag(0.1, "--repo", self.rng.choice(REPOS))]
        if self._chance(0.5):
            return [verb, place]
        repo = self._likely_repo(place) if self._chance(0.6) else self.rng.choice(REPOS)
        if repo in self.disk.pins() and self._chance(0.4):
            return [verb, place, "--repo", repo, "--lock", LOCK]
        # hf's notes name no repo, so offline nothing contradicts a wrong one that comes with the noted commit.
        origin = self.world.history.origins.get(place)
        right = (
            origin.sha if origin and (origin.repo == repo or self.disk.below(f"{place}/.fetchsafe/records")) else TAG
        )
        revision = self.rng.choice((self._revision(repo), right, "no-such-branch", None, None))
        return [verb, place, "--repo", repo, *(["--revision", revision] if revision else [])]

    def _verify(self):
        words = self._check_words("verify")
        return words and self._command(*words, *self._flag(0.1, "--quick"), *self._flag(0.1, "--offline"))

    def _repair_words(self):
        words = self._check_words("repair")
        return words and [*words, *self._flag(0.15, "--replace-changed"), *self._flag(0.15, "--yes")]

    def _undo_words(self, place=None):
        places = [each for each in PLACES if any(path.startswith(each + ASIDE) for path in self.world.disk.files)]
        if not (place := place or (places and self.rng.choice(places))):
            return None
        if place in CACHED or place in APPS:
            wider = [] if place in CACHED else ["--all"]
        else:
            wider = [TREE if place.startswith(TREE) else place]
        return ["repair", "--undo", *(wider if self._chance(0.3) else [CACHED.get(place, place)])]

    def _undo(self):
        words = self._undo_words()
        return words and self._command(*words, *self._flag(0.1, "--dry-run"))

    def _repair(self):
        words = self._repair_words()
        return words and self._command(*words, *self._flag(0.1, "--dry-run"), *self._flag(0.05, "--offline"))

    def _audit(self):
        has_cache = any(place in CACHED for place in self._filled)
        return has_cache and self._command("audit", *self._flag(0.1, "--quick"), *self._flag(0.15, "--offline"))

    def _clean(self):
        place = self._place()
        flags = self.rng.choice(([], ["--yes"], ["--yes"], ["--set-aside"], ["--set-aside", "--yes"]))
        if place == OLLAMA or (place in CACHED and self._chance(0.4)):
            flags = [*flags, "--orphans"]
        return place and self._command("clean", *([] if place in CACHED else [place]), *flags)

    def _space_words(self, place=None):
        if not (place := place or self._place()):
            return None
        duplicates = ["--duplicates", *self._flag(0.6, "--hard-links")]
        if place not in CACHED:
            return ["clean", *self._flag(0.4, place), *duplicates, *self._flag(0.8, "--yes")]
        old = ["--old-revisions", *self._flag(0.4 if self.disk.pins() else 0, "--lock", LOCK)]
        flags = self.rng.choice((old, old, duplicates, [*old, *duplicates]))
        return ["clean", *self._flag(0.3, place), *flags, *self._flag(0.8, "--yes")]

    def _free_space(self):
        words = self._space_words()
        return words and self._command(*words)

    def _update(self):
        if not (place := self._place()) or place in APPS:
            return place and self._command("update", "--all")
        words = ["update", *([place] if place in FOLDERS else self._flag(0.5, CACHED[place]))]
        words += self._flag(0.1, "--dry-run")
        return steps.update, {"repo": CACHED.get(place) or self._likely_repo(place), "words": words, "hub": self._hub()}

    def _renew(self):
        repo, folder = self._destination()
        return not folder and (steps.renew, {"repo": repo})

    def _copy_through_links(self):
        return self._focus in CACHED and (steps.copy_through_links, {"place": self._focus})

    def _lock(self):
        if self.disk.pins() and self._chance(0.3):
            return self._command("lock", "--update")
        repo = self.rng.choice(REPOS)
        flags = ["--revision", revision] if (revision := self._revision(repo)) else []
        return self._command("lock", repo, *flags, *self._flag(0.15, "--include", "*.json"))
