"""Hashes a file before it is served, and again whenever its stat changes."""

import asyncio
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from fetchsafe.core.model import Digest, Entry
from fetchsafe.core.units import MIB
from fetchsafe.runtime.monitor import Stopped
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.hashing import hash_file

_SMALL = 32 * MIB
_THREADS = 4
_MOST_KEPT = 50_000


class Proofs:
    """Hashes each file once for as long as its stat stays the same.

    Small files have threads of their own, so that a config never waits behind weights.
    """

    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._known: OrderedDict[tuple[str, Stat, Digest], asyncio.Future[bool]] = OrderedDict()
        self._stopped = threading.Event()

    def of(self, path: str, stat: Stat, entry: Entry) -> "asyncio.Future[bool]":
        """Whether the file matches. All who ask share the future, so none may cancel it.

        The result holds only if the file still has this stat afterwards.
        """
        key = path, stat, entry.digest
        proof = self._known.pop(key, None)
        if proof is None or (proof.done() and proof.exception()):
            threads = self._small if entry.size <= _SMALL else self._large
            proof = asyncio.get_running_loop().run_in_executor(threads, self._matches, path, stat, entry)
        return self._keep(key, proof)

    def note(self, path: str, stat: Stat, entry: Entry) -> None:
        """A pull has just hashed this file, so it need not be read again."""
        if (key := (path, stat, entry.digest)) not in self._known:
            self._keep(key, asyncio.get_running_loop().create_future()).set_result(True)

    def close(self) -> None:
        self._stopped.set()
        for proof in self._known.values():
            proof.cancel()
        for threads in (self._small, self._large):
            threads.shutdown(wait=False, cancel_futures=True)

    def _keep(self, key: tuple[str, Stat, Digest], proof: "asyncio.Future[bool]") -> "asyncio.Future[bool]":
        self._known[key] = proof
        if len(self._known) > _MOST_KEPT:
            self._known.popitem(last=False)
        return proof

    def _matches(self, path: str, stat: Stat, entry: Entry) -> bool:
        if stat.size != entry.size:
            return False
        return hash_file(path, entry.digest, entry.size, self._check).result() == entry.digest.hex

    def _check(self, _: int) -> None:
        if self._stopped.is_set():
            raise Stopped
