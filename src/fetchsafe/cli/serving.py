"""`fetchsafe serve`: checks its flags, says where it listens, and serves until it is stopped."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from fetchsafe.cli.parser import fitted_hint
from fetchsafe.cli.screen import Line, hint_line, show
from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import SCHEMA
from fetchsafe.core.units import parse_size
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.runtime.system import allow_many_open_files
from fetchsafe.server.access import EVERY_REPO, Admission, RepoPatterns, is_loopback, tls_context
from fetchsafe.server.activity import Activity
from fetchsafe.server.listening import Address, Pulling, listening
from fetchsafe.server.locks import Locks
from fetchsafe.stores import disk

_LARGEST_PORT = 65535
_SETTINGS = ("endpoint", "mirrors", "connections", "limit_rate", "retry_for")

Options = dict[str, Any]


def serve_until_stopped(options: Options, *, as_json: bool, quiet: bool) -> None:
    address, key_file = _address(options), _path(options, "key_file")
    allowed = _patterns(options, "allow") if options["allow"] else EVERY_REPO
    access = Admission(address.host, key_file, _warn, is_open=options["open"], allowed=allowed)
    settings = Settings.load(cache_dir=options["cache_dir"], **{name: options[name] for name in _SETTINGS})
    cache_dir, pulling = settings.cache_dir, _pulling(options, settings, address)
    locks = Locks(cache_dir, _path(options, "lock"), _warn)
    if pulling:
        _create(cache_dir)
    elif not os.path.isdir(cache_dir):
        raise NotFoundError(f"there is no cache at {cache_dir}", "check --cache-dir, or add --pull")
    allow_many_open_files()

    async def serve() -> None:
        stopped, activity = asyncio.Event(), Activity((lambda _: None) if quiet else _log, _warn)
        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(NotImplementedError):  # Windows raises KeyboardInterrupt instead
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with listening(cache_dir, address, access, locks, pulling, activity) as url:
            if key_file and not (address.tls or is_loopback(address.host)):
                _warn("keys and files cross the network unencrypted", "add --tls-cert and --tls-key")
            if not (pulling or any(map(RepoId.from_cache_folder, disk.readable_names_in(cache_dir)))):
                _warn(f"there is no repo in {cache_dir} yet", "check --cache-dir, which is HF_HOME's hub folder")
            if not quiet:
                line = Line(f"{cache_dir}; on a client, set HF_ENDPOINT to this URL:", "serving ", "bold green")
                show(sys.stderr, [line])
            document = {"schema": SCHEMA, "status": "serving", "findings": [], "hint": None, "url": url}
            print(json.dumps(document) if as_json else url, flush=True)
            await stopped.wait()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())


def _path(options: Options, name: str) -> str | None:
    return None if options[name] is None else absolute(options[name])


def _flag(name: str) -> str:
    return "--mirror" if name == "mirrors" else "--" + name.replace("_", "-")


def _patterns(options: Options, name: str) -> RepoPatterns:
    try:
        return RepoPatterns(options[name] or [])
    except ValueError as error:
        raise UsageError(f"{_flag(name)}: {error}", f"correct {_flag(name)}, with spaces between patterns") from None


def _address(options: Options) -> Address:
    certificate, private_key = _path(options, "tls_cert"), _path(options, "tls_key")
    if not 0 <= options["port"] <= _LARGEST_PORT:
        raise UsageError(f"--port must be from 0 to {_LARGEST_PORT}", "correct --port; 0 takes any that is free")
    if private_key and not certificate:
        raise UsageError("--tls-key is the private key of a certificate, and none is named", "add --tls-cert FILE")
    return Address(options["host"], options["port"], tls_context(certificate, private_key) if certificate else None)


def _pulling(options: Options, settings: Settings, address: Address) -> Pulling | None:
    if not options["pull"]:
        if idle := [name for name in ("max_size", "use_token_for", *_SETTINGS) if options[name] is not None]:
            raise UsageError(f"{_flag(idle[0])} is for a server that pulls", f"add --pull, or drop {_flag(idle[0])}")
        return None
    if settings.offline:
        raise UsageError("--pull needs the network, and the environment says offline", "unset HF_HUB_OFFLINE")
    if _is_own_address(settings.endpoint, address):
        raise UsageError("the endpoint is this server itself", "unset HF_ENDPOINT here: it is for the clients")
    if options["use_token_for"] and options["open"]:
        message = "with --open, --use-token-for would lend your token to everyone who can connect"
        raise UsageError(message, "use --key-file in place of --open")
    if options["use_token_for"] and not replace(settings, given_token=True).read_token():
        raise UsageError("--use-token-for needs a token, and there is none", "set HF_TOKEN, or run: hf auth login")
    try:
        max_size = None if options["max_size"] is None else parse_size(options["max_size"])
    except ValueError as error:
        raise UsageError(f"--max-size: {error}", "correct --max-size") from None
    return Pulling(settings, _patterns(options, "use_token_for"), max_size)


def _is_own_address(endpoint: str, address: Address) -> bool:
    url = urlsplit(endpoint)
    host, machine = url.hostname or "", socket.gethostname().lower()
    is_here = is_loopback(host) or host in (address.host.lower(), machine) or host.startswith(f"{machine}.")
    return is_here and url.port == address.port


def _create(cache_dir: str) -> None:
    try:
        os.makedirs(cache_dir, exist_ok=True)
    except OSError as error:
        raise disk.disk_error(error, cache_dir) from None


def _log(line: str) -> None:
    show(sys.stderr, [Line(line, verbatim=True)])


def _warn(message: str, hint: str) -> None:
    show(sys.stderr, [Line(message, "warning: ", "yellow"), *([hint_line(fitted_hint(hint, "serve"))] if hint else [])])
