"""`fetchsafe serve`: checks its flags, says where it listens, and serves until it is stopped."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from typing import Any

from fetchsafe.cli.screen import Line, hint_line, show
from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import SCHEMA
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.runtime.system import require_extra
from fetchsafe.server.access import Admission, is_loopback, tls_context
from fetchsafe.stores import disk

_LARGEST_PORT = 65535


def serve_until_stopped(options: dict[str, Any], *, as_json: bool, quiet: bool) -> None:
    require_extra("serve", "aiohttp")
    from fetchsafe.server.listening import listening

    host, port = options["host"], options["port"]
    key_file, certificate, private_key = (
        None if options[name] is None else absolute(options[name]) for name in ("key_file", "tls_cert", "tls_key")
    )
    if not 0 <= port <= _LARGEST_PORT:
        raise UsageError(f"--port must be from 0 to {_LARGEST_PORT}", "correct --port; 0 takes any that is free")
    if private_key and not certificate:
        raise UsageError("--tls-key is the private key of a certificate, and none is named", "add --tls-cert FILE")
    access = Admission.choose(host, key_file, is_open=options["open"])
    tls = tls_context(certificate, private_key) if certificate else None
    cache_dir = Settings.load(cache_dir=options["cache_dir"]).cache_dir
    if not os.path.isdir(cache_dir):
        raise NotFoundError(f"there is no cache at {cache_dir}", "check --cache-dir, or download something first")

    async def serve() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(NotImplementedError):  # Windows raises KeyboardInterrupt instead
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with listening(cache_dir, host, port, access, tls, _warn) as url:
            if key_file and not (tls or is_loopback(host)):
                _warn("the key and the files cross the network unencrypted", "add --tls-cert and --tls-key")
            if not any(map(RepoId.from_cache_folder, disk.readable_names_in(cache_dir))):
                _warn(f"there is no repo in {cache_dir} yet", "check --cache-dir, which is HF_HOME's hub folder")
            if not quiet:
                show(
                    sys.stderr,
                    [Line(f"{cache_dir}; on a client, set HF_ENDPOINT to this URL:", "serving ", "bold green")],
                )
            document = {"schema": SCHEMA, "status": "serving", "findings": [], "hint": None, "url": url}
            print(json.dumps(document) if as_json else url, flush=True)
            await stopped.wait()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())


def _warn(message: str, hint: str) -> None:
    show(sys.stderr, [Line(message, "warning: ", "yellow"), hint_line(hint)])
