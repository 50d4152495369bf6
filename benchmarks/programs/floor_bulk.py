"""floor_bulk.py FOLDER URL…: the least that a verified download of large files can do.

A thread for each file reads into one buffer, writes, and hashes from that buffer; then it syncs and renames. It has no
resume, retries or records. It prints the digests.
"""

import hashlib
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.request import urlopen


def fetch(folder: str, url: str) -> str:
    path, hasher = os.path.join(folder, url.rpartition("/")[2]), hashlib.sha256()
    buffer = memoryview(mmap.mmap(-1, 1 << 20, access=mmap.ACCESS_COPY))  # page-aligned, which copies fastest
    with urlopen(url) as response, open(path + ".part", "wb") as file:
        while count := response.readinto(buffer):
            file.write(buffer[:count])
            hasher.update(buffer[:count])
        file.flush()
        os.fsync(file.fileno())
    os.rename(path + ".part", path)
    return hasher.hexdigest()


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    with ThreadPoolExecutor(len(sys.argv) - 2) as pool:
        print(*pool.map(partial(fetch, sys.argv[1]), sys.argv[2:]), sep="\n")
