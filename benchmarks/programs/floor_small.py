"""floor_small.py FOLDER BASE_URL NAMES_FILE: the least that a verified download of small files can do.

One event loop speaks h11 on 64 connections. Each file is hashed, written, synced and renamed, and gets a side file. It
has no resume, retries or records. It prints the digests.
"""

import asyncio
import hashlib
import os
import ssl
import sys
from collections.abc import Iterator
from urllib.parse import urlsplit

import h11

CONNECTIONS = 64


def store(folder: str, name: str, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()
    path, note = os.path.join(folder, name), os.path.join(folder, ".fetchsafe", name.replace("/", "_"))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".part", "wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
    os.rename(path + ".part", path)
    with open(note, "wb", buffering=0) as file:
        file.write(digest.encode())
    return digest


async def fetch(folder: str, base: str, names: Iterator[str], digests: dict[str, str], context: ssl.SSLContext) -> None:
    url = urlsplit(base)
    reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=context)
    parser = h11.Connection(h11.CLIENT)
    for name in names:
        request = h11.Request(method="GET", target=url.path + name, headers=[("Host", url.netloc)])
        writer.write(parser.send(request) + parser.send(h11.EndOfMessage()))
        data = b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await reader.read(1 << 16))
            elif isinstance(event, h11.Data):
                data += event.data
        parser.start_next_cycle()
        digests[name] = store(folder, name, data)
    writer.close()


async def main(folder: str, base: str, names_file: str) -> None:
    with open(names_file, encoding="utf-8") as file:
        digests = dict.fromkeys(file.read().split(), "")
    os.makedirs(os.path.join(folder, ".fetchsafe"))
    names, context = iter(list(digests)), ssl.create_default_context()
    await asyncio.gather(*(fetch(folder, base, names, digests, context) for _ in range(CONNECTIONS)))
    print(*digests.values(), sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
