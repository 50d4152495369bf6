"""`serve --pull` under a lying origin, kills and eviction: python -m tests.chaos.serving --runs 20

Its clients check nothing, and join whatever they are sent. It exits 1 if one ends with wrong bytes, if the cache
holds a bad file or outgrows its limit, or if the server cannot deliver everything once the origin is well again.
"""

import argparse
import contextlib
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download

from mock_hub import MockHub, faults
from tests.support.builders import KIB, random_bytes

_NAMES = [f"part-{number}.bin" for number in range(8)]
_SIZE = 400 * KIB
_MAX_SIZE = 3 * _SIZE + 100 * KIB
_FOREIGN = ("HF_", "HUGGING", "TRANSFORMERS_", "FETCHSAFE_")
MUST_BE_ZERO = ("wrong bytes", "bad files", "over the limit", "undelivered", "crashes")


class _Server:
    """The command, started again and again on one port."""

    def __init__(self, folder, endpoint):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.cache, self.log = f"http://127.0.0.1:{port}", folder / "cache", folder / "log"
        flags = f"--pull --port={port} --max-size={_MAX_SIZE} --retry-for=0 --endpoint={endpoint}".split()
        self._argv = [sys.executable, "-m", "fetchsafe", "serve", *flags, "--cache-dir", self.cache]
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(_FOREIGN) or name.upper().endswith("_PROXY"))
        } | dict.fromkeys(("HOME", "USERPROFILE", "HF_HOME", "XDG_CONFIG_HOME"), str(folder))
        self._process = None

    def restart(self):
        self.kill()
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self._argv, env=self._env, stdout=subprocess.PIPE, stderr=log)
        assert self._process.stdout.readline(), self.log.read_text(encoding="utf-8")[-2000:]

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _whole(http, url):
    return http.get(url).raise_for_status().content


def _resumed(http, url):
    """As `wget -c` does, after giving up at the first piece of each answer."""
    data = b""
    for _ in range(40):
        with (
            contextlib.suppress(httpx.HTTPError),
            http.stream("GET", url, headers={"Range": f"bytes={len(data)}-"}) as part,
        ):
            data += next(part.raise_for_status().iter_bytes(_SIZE // 3 + 1))
        if len(data) >= _SIZE:
            return data
    raise httpx.ReadError("it gave up")


class _Run:
    def __init__(self, seed, folder, hub):
        self._seed, self._folder, self._hub = seed, folder, hub
        self._chance, self._is_over = random.Random(seed), threading.Event()
        self._server = _Server(folder, hub.url)
        first = {name: random_bytes(_SIZE, f"{seed}{name}") for name in _NAMES}
        changes = {name: random_bytes(_SIZE, f"{seed}{name}2") for name in _NAMES[:3]}
        repo = hub.add_repo("org/model", first)
        self._versions = {repo.head: first}
        repo.commit(changes)
        self._versions[repo.head] = first | changes

    def play(self, kills):
        server = self._server
        with contextlib.closing(self), ThreadPoolExecutor() as pool:
            server.restart()
            clients = [pool.submit(self._client, number) for number in range(6)]
            counts = Counter(runs=1, kills=kills)
            try:
                for _ in range(kills):
                    rules = self._lie()
                    time.sleep(self._chance.uniform(0.5, 2))
                    server.kill()
                    counts += self._inspect() + Counter({"lies": sum(rule.hits for rule in rules)})
                    self._hub.heal()
                    server.restart()
            finally:
                self._is_over.set()
            counts += sum((client.result() for client in clients), Counter()) + self._fetch_everything()
        log = server.log.read_text(encoding="utf-8")
        crashes = log.count("code=Internal") + log.count("Traceback")
        return counts + self._inspect() + Counter(evictions=log.count(" eviction "), crashes=crashes)

    def close(self):
        self._server.kill()

    def _lie(self):
        chance = self._chance
        lies = [
            faults.corrupt(chance.randrange(_SIZE)),
            faults.corrupt_randomly(chance.random()),
            faults.garble(),
            faults.other_file(random_bytes(_SIZE, "other")),
            faults.range_from_zero(admit=False),
            faults.cut(after=chance.random()),
            faults.end_early(after=chance.random()),
            faults.login_page(),
        ]
        return [self._hub.inject(lie, every=chance.randint(2, 6)) for lie in chance.sample(lies, 3)]

    def _client(self, number):
        chance, counts = random.Random(f"{self._seed} {number}"), Counter()
        with httpx.Client(base_url=self._server.url, timeout=60, trust_env=False, verify=False) as http:
            while not self._is_over.wait(0.05):
                commit, name = chance.choice(list(self._versions)), chance.choice(_NAMES)
                try:
                    if number == 0:
                        data = self._by_hf(commit, name)
                    else:
                        data = chance.choice([_whole, _resumed])(http, f"/org/model/resolve/{commit}/{name}")
                    counts["downloads" if data == self._versions[commit][name] else "wrong bytes"] += 1
                except (httpx.HTTPError, ConnectionError):
                    counts["failed downloads"] += 1
        return counts

    def _by_hf(self, commit, name):
        with tempfile.TemporaryDirectory(dir=self._folder) as cache:
            try:
                path = hf_hub_download(
                    "org/model", name, revision=commit, endpoint=self._server.url, cache_dir=cache, token=False
                )
            except Exception as error:  # each release has errors of its own
                raise ConnectionError from error
            return Path(path).read_bytes()

    def _fetch_everything(self):
        with httpx.Client(base_url=self._server.url, timeout=60, trust_env=False, verify=False) as http:
            wrong = [
                http.get(f"/org/model/resolve/{commit}/{name}").content != data
                for commit, files in self._versions.items()
                for name, data in files.items()
            ]
        return Counter(undelivered=sum(wrong))

    def _inspect(self):
        """Call while the server is down. A dangling link is a bad file."""
        links = self._server.cache.glob("*/snapshots/*/*")
        bad = [not path.exists() or path.read_bytes() != self._versions[path.parent.name][path.name] for path in links]
        size = sum(path.lstat().st_size for path in self._server.cache.rglob("*") if not path.is_dir())
        return Counter({"bad files": sum(bad), "over the limit": int(size > _MAX_SIZE)})


def run(seed, kills):
    """Counts what happened. Nothing of `MUST_BE_ZERO` may."""
    with tempfile.TemporaryDirectory() as folder, MockHub() as hub:
        return _Run(seed, Path(folder), hub).play(kills)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.serving", description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--kills", type=int, default=5, help="in each run")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the others count up from it")
    options = parser.parse_args()
    total = Counter()
    logging.disable(logging.WARNING)  # huggingface_hub tells of each retry
    for seed in range(options.seed, options.seed + options.runs):
        total += (counts := run(seed, options.kills))
        if broken := [kind for kind in MUST_BE_ZERO if counts[kind]]:
            print(f"seed {seed}: {', '.join(broken)}", file=sys.stderr)
    for name in ("runs", "kills", "lies", "evictions", "downloads", "failed downloads", *MUST_BE_ZERO):
        print(f"{name:<18} {total[name]}")
    return int(any(total[kind] for kind in MUST_BE_ZERO))


if __name__ == "__main__":
    sys.exit(main())
