"""sha256.py FILE…: hash files on all cores and do nothing else, which is the floor for any check."""

import hashlib
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def digest(path: str) -> str:
    hasher = hashlib.sha256()
    buffer = memoryview(mmap.mmap(-1, 1 << 20, access=mmap.ACCESS_COPY))  # page-aligned, which copies fastest
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
    return hasher.hexdigest()


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        print(*pool.map(digest, sys.argv[1:]), sep="\n")
