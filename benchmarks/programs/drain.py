"""drain.py URL…: read all the URLs at once and keep nothing. The server can go at least this fast."""

import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen


def drain(url: str) -> int:
    buffer = bytearray(1 << 20)
    total = 0
    with urlopen(url) as response:
        while count := response.readinto(buffer):
            total += count
    return total


if __name__ == "__main__":
    with ThreadPoolExecutor(len(sys.argv) - 1) as pool:
        print(sum(pool.map(drain, sys.argv[1:])))
