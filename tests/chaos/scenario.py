"""One seeded run: a few rounds of faults, kills and power cuts, then a healthy round that has to finish the job.

The seed decides the repo and what is done to it. Thread timing decides where exactly each fault lands.
"""

import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from mock_hub import MockHub, faults
from tests.chaos.children import Get
from tests.chaos.inspection import bad_in_cache, bad_in_folder, contents

KIB = 1024
HANG = 60

# Small leases make small files go through everything that large ones do.
_SMALL_SCALE = {"smallest_lease": 16 * KIB, "first_lease": 64 * KIB, "largest_lease": 128 * KIB, "small_body": 4 * KIB}
_SMALL_BATCHES = {"batch_size": 1, "api_silence": 1.0}
_SHORT_WAY = {"many_small_files": 1, "small_file": 256 * KIB}
_IMPATIENT = {
    "patience": 0.1,
    "longest_patience": 0.2,
    "outage_patience": 0.4,
    "api_patience": 0.5,
    "brief_patience": 0.25,
    "silence": 0.1,
    "left_out_for": 0.1,
}
_QUICK_TAKEOVER = {"unwritten_after": 0.1}

# A trickle that never ends is a slow link, which is rightly waited for.
_PASSING_FAULTS = [
    lambda rng: faults.trickle(20 * KIB),
    lambda rng: faults.stall(rng.random()),
    lambda rng: faults.status(429, retry_after=0),
]
# A server that does only this is healthy, so the last round may keep one.
_QUIRKS = [
    lambda rng: faults.late_body(rng.uniform(0.05, 0.5)),
    lambda rng: faults.bursts(rng.choice([32, 64, 100]) * KIB, rng.uniform(0.02, 0.4)),
]
_FILE_FAULTS = [
    lambda rng: faults.cut(rng.randrange(4 * KIB, 100 * KIB)),
    lambda rng: faults.cut(at=rng.random()),
    lambda rng: faults.reset(rng.random()),
    lambda rng: faults.hang_up(reset=rng.random() < 0.5),
    lambda rng: faults.end_early(rng.random(), chunked=rng.random() < 0.5),
    lambda rng: faults.short_body(rng.random()),
    lambda rng: faults.short_copy(rng.random()),
    lambda rng: faults.other_file(rng.randbytes(rng.randrange(300 * KIB))),
    lambda rng: faults.overlong(declared=rng.random() < 0.5),
    lambda rng: faults.endless(chunked=rng.random() < 0.5),
    lambda rng: faults.corrupt(rng.random()),
    lambda rng: faults.corrupt_randomly(rng.randrange(1000)),
    lambda rng: faults.garble(),
    lambda rng: faults.login_page(),
    lambda rng: faults.error_body(),
    lambda rng: faults.lfs_pointer(),
    lambda rng: faults.ignore_range(),
    lambda rng: faults.refuse_range(),
    lambda rng: faults.shift_range(rng.choice([-1000, 1000]), admit=rng.random() < 0.5),
    lambda rng: faults.range_from_zero(admit=rng.random() < 0.5),
    lambda rng: faults.range_to_end(),
    lambda rng: faults.cap_range(rng.randrange(8 * KIB, 64 * KIB)),
    lambda rng: faults.slice_as_200(content_range=rng.random() < 0.5),
    lambda rng: faults.gzip(ignore_range=rng.random() < 0.5),
    lambda rng: faults.strip_headers(),
    lambda rng: faults.strip_headers("Content-Range"),
    lambda rng: faults.silence(),
    lambda rng: faults.expire_urls(uses=rng.randint(1, 3)),
    lambda rng: faults.bind_range(always=rng.random() < 0.5),
    lambda rng: faults.status(rng.choice([403, 404, 408, 429, 500, 503])),
]
# Resolve stands in for the batch route, so the last round may keep any of these.
_BATCH_FAULTS = [
    lambda rng: (faults.status(rng.choice([401, 404, 413, 429, 500, 503])), "batch"),
    lambda rng: (faults.cut(rng.random()), "batch"),
    lambda rng: (faults.hang_up(), "batch"),
    lambda rng: (faults.silence(), "batch"),
    lambda rng: (faults.corrupt_randomly(rng.randrange(1000)), "batch"),
    lambda rng: (faults.refuse_objects(), "batch"),
    lambda rng: (faults.edit_objects(lambda objects: []), "batch"),
    lambda rng: (faults.edit_actions(expires_in=rng.choice([-1, 1])), "batch"),
    lambda rng: (faults.edit_actions(href=rng.choice([None, "/relative", "file:///x"])), "batch"),
    lambda rng: (faults.on_batch_urls(faults.garble()), "content"),
    lambda rng: (faults.on_batch_urls(faults.cdn_refusal(403)), "content"),
    lambda rng: (faults.on_batch_urls(faults.login_page()), "content"),
    lambda rng: (faults.on_batch_urls(faults.cut(rng.random())), "content"),
]
_LISTING_FAULTS = [
    lambda rng: faults.status(rng.choice([429, 500, 503])),
    lambda rng: faults.cut(rng.random()),
    lambda rng: faults.login_page(),
    lambda rng: faults.repeat_page(),
    lambda rng: faults.mask_digests(),
]


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    exits: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)
    """Kind, seed and detail."""

    def add(self, other):
        self.counts += other.counts
        self.exits += other.exits
        self.violations += other.violations


def run(seed):
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        return _Scenario(seed, scratch, stack).play()


class _Scenario:
    def __init__(self, seed, scratch, stack):
        self.seed, self.scratch, self.tally = seed, scratch, Tally()
        self.rng = rng = Random(seed)
        hub = stack.enter_context(MockHub(direct=rng.random() < 0.3, page_size=rng.choice([3, 1000])))
        self.hubs = [hub]
        if rng.random() < 0.3:
            self.hubs.append(stack.enter_context(MockHub(mirror_of=hub, direct=rng.random() < 0.5)))
        sizes = {
            "big.dat": rng.choice([900, 900, 900, 3000]) * KIB,
            "sub/mid.dat": 200 * KIB,
            "sub/small.dat": 5 * KIB,
            "notes.txt": 3 * KIB,
        }
        files = {name: rng.randbytes(rng.randrange(size // 3, size)) for name, size in sizes.items()}
        files |= {"twin.dat": files["sub/mid.dat"], "empty.txt": b""}
        self.repo = hub.add_repo("org/model", files, lfs=["*.dat"])
        self.versions = {self.repo.head: files}
        self.in_cache = rng.random() < 0.5
        self.batches = rng.random() < 0.5
        self.scale = _SMALL_SCALE | (_SMALL_BATCHES if self.batches else {})
        self.scale |= _SHORT_WAY if seed % 3 == 0 else {}
        self.root = scratch / "cache" / "models--org--model" if self.in_cache else scratch / "out"
        self.arguments = ["org/model", "--endpoint", hub.url, "--cache-dir", scratch / "cache"]
        self.arguments += [] if self.in_cache else ["--local-dir", self.root]
        self.arguments += [word for mirror in self.hubs[1:] for word in ("--mirror", mirror.url)]

    def play(self):
        rng = self.rng
        for _ in range(rng.randint(1, 3)):
            rules = [self._inject() for _ in range(rng.randint(1, 4))]
            children = [self._start_in_trouble() for _ in range(rng.choice([1, 1, 1, 2]))]
            exits = self._judge(children)
            self.tally.counts["faults struck"] += sum(rule.hits for rule in rules)
            for hub in self.hubs:
                hub.heal()
            if rng.random() < 0.4:
                self._cut_the_power()
            if rng.random() < 0.15:
                self._move_branch()
            elif 0 in exits:
                break
        if rng.random() < 0.3:
            self.hubs[0].inject(rng.choice(_QUIRKS)(rng))
        if self.batches and rng.random() < 0.5:
            self._inject_batch_fault(times=None)
        last = Get(self.scratch, *self.arguments, tuning=self.scale | _QUICK_TAKEOVER)
        if self._judge([last]) != [0] or last.json["commit"] != self.repo.head:
            self._violated("unfinished reruns", last.stderr)
        self.tally.counts["runs"] += 1
        self.tally.counts["batch calls"] += len(self.hubs[0].log.requests("batch"))
        return self.tally

    def _inject(self):
        rng, hub = self.rng, self.rng.choice(self.hubs)
        times, every = rng.choice([1, 2, 3, 8, None]), rng.choice([1, 1, 2, 3])
        if self.batches and rng.random() < 0.4:
            return self._inject_batch_fault(times)
        if rng.random() < 0.1:
            return hub.inject(rng.choice(_LISTING_FAULTS)(rng), route=["revision", "tree"], times=times, every=every)
        make = rng.choice(_FILE_FAULTS + 2 * _QUIRKS + (_PASSING_FAULTS if times in (1, 2) else []))
        file = rng.choice([None, None, "big.dat", "sub/*", "notes.txt"])
        return hub.inject(make(rng), route="content", file=file, times=times, every=every, skip=rng.randrange(3))

    def _inject_batch_fault(self, times):
        fault, route = self.rng.choice(_BATCH_FAULTS)(self.rng)
        return self.hubs[0].inject(fault, route=route, times=times)

    def _start_in_trouble(self):
        rng, fate = self.rng, self.rng.random()
        self.tally.counts["full disks"] += fate > 0.9
        return Get(
            self.scratch,
            *self.arguments,
            *("--connections", rng.choice([1, 4, 32])),
            env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"},
            tuning=self.scale | _IMPATIENT | _QUICK_TAKEOVER,
            die_at=rng.randrange(5, 110) if fate < 0.6 else None,
            disk_full_at=rng.randrange(60) if fate > 0.9 else None,
            flock=rng.choice([None, None, "no-op", "unsupported"]),
        )

    def _judge(self, children):
        exits = [child.wait(HANG) for child in children]
        self.tally.exits.update(map(str, exits))
        for child, code in zip(children, exits, strict=True):
            if code == "hung":
                self._violated("hangs", child.stderr)
            elif code == 0:
                report = child.json
                if report["status"] != "verified" or contents(report["path"]) != self.versions[report["commit"]]:
                    self._violated("false successes", child.stderr)
            elif code != "killed" and (code != 3 or child.json["error"]["kind"] == "internal"):
                self._violated("crashes", f"exit {code}: {child.stderr}")
        for name in (bad_in_cache if self.in_cache else bad_in_folder)(self.root, self.versions):
            self._violated("bad files", name)
        return exits

    def _cut_the_power(self):
        """What was not synced may be lost, zeroed or garbled."""
        rng = Random(self.rng.random())  # how many files there are depends on timing
        for path in sorted((self.root / ".fetchsafe" / "partial").glob("*")):
            data = path.read_bytes()
            start = rng.randint(0, len(data))
            end = rng.randint(start, len(data))
            holed, garbled = (data[:start] + fill(end - start) + data[end:] for fill in (bytes, rng.randbytes))
            left = rng.choice([data, data[:start], bytes(len(data)), holed, garbled, None])
            self.tally.counts["leftovers damaged"] += left != data
            if left is None:
                path.unlink()
            else:
                path.write_bytes(left)

    def _move_branch(self):
        files = dict(self.versions[self.repo.head])
        name = self.rng.choice(["big.dat", "notes.txt"])
        files[name] = self.rng.randbytes(len(files[name]))
        self.repo.commit({name: files[name]})
        self.versions[self.repo.head] = files

    def _violated(self, kind, detail):
        self.tally.violations.append((kind, self.seed, detail[-1000:]))
