"""Makes the files that are served, and compares downloads with them."""

import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.measure import RunFailed
from mock_hub import Repo

KIB, MIB, GIB = 2**10, 2**20, 2**30
REPO_ID = "bench/repo"

_BOOKKEEPING = (".fetchsafe/", ".cache/huggingface/")
_SPARSE_STRIDE = 64 * MIB


def write_safetensors(path: Path, size: int, seed: str, *, sparse: bool = False) -> None:
    """A valid file of `size` bytes, so that format checks do their real work."""
    header_size = 248
    length = size - 8 - header_size
    header = json.dumps({"weight": {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}})
    generator = random.Random(seed)
    with path.open("wb") as file:
        file.write(header_size.to_bytes(8, "little") + header.ljust(header_size).encode())
        # A sparse file still gets islands of data, so that misplaced bytes show.
        for offset in range(file.tell(), size, _SPARSE_STRIDE if sparse else MIB):
            file.seek(offset)
            file.write(generator.randbytes(min(MIB, size - offset)))
        file.truncate(size)


def files_in(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: paths[name] for name in sorted(paths) if not name.startswith(_BOOKKEEPING)}


@dataclass
class Source:
    folder: Path

    def add_weights(self, count: int, size: int, *, stem: str = "part", sparse: bool = False) -> list[str]:
        names = [f"{stem}-{number}.safetensors" for number in range(count)]
        for name in names:
            write_safetensors(self.folder / name, size, name, sparse=sparse)
        return names

    def add_small_files(self, count: int, size: int) -> None:
        generator = random.Random(0)
        for number in range(count):
            path = self.folder / "data" / f"{number // 1000:03d}" / f"{number:06d}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(generator.randbytes(size // 2).hex(), encoding="ascii")

    @cached_property
    def files(self) -> dict[str, Path]:
        return files_in(self.folder)

    @cached_property
    def repo(self) -> Repo:
        repo = Repo(REPO_ID)
        repo.commit(self.files)
        return repo

    def check_copy(self, folder: Path, only: list[str] | None = None) -> None:
        found = files_in(folder)
        if odd := found.keys() ^ set(only or self.files):
            raise RunFailed(f"{len(odd)} files are missing or extra, such as {min(odd)}")
        for name, path in found.items():
            if not _same_bytes(path, self.files[name]):
                raise RunFailed(f"{name} differs from the source")


def _same_bytes(first: Path, second: Path) -> bool:
    with first.open("rb") as one, second.open("rb") as other:
        while chunk := one.read(MIB):
            if chunk != other.read(MIB):
                return False
        return not other.read(1)
