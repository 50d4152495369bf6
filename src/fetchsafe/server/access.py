"""Decides who may read which repos."""

import base64
import contextlib
import hashlib
import ipaddress
import re
import ssl
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import REPO_TYPES, RepoId
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import KIB, MIB
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.watching import Watched

_SHORTEST_KEY, _LONGEST_KEY = 16, 4 * KIB
_LARGEST_KEY_FILE = MIB
# Names are logged, so a key that is put in a name's place must not pass for one.
_NAME = re.compile(r"(?!hf_)[\w.@-]{1,31}")
_PATTERN = re.compile(rf"(?:({'|'.join(REPO_TYPES)})s/)?([\w.*?-]{{1,100}}(?:/[\w.*?-]{{1,100}})?)", re.ASCII)
# llama.cpp sends only tokens that look like the Hub's.
_PRINT_KEY = "python -c \"import secrets; print('hf_' + secrets.token_hex(20))\""
_NEW_KEY = f"check --key-file; this prints a new key, to save in a file: {_PRINT_KEY}"

Warn = Callable[[str, str], None]
"""Takes a message and a hint."""


class RepoPatterns:
    """Globs over repos' ids, in any case: `org/*` for repos of any type, and `datasets/org/*` for those of one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        """Raises ValueError."""
        matches = [_PATTERN.fullmatch(pattern.strip().lower()) for pattern in patterns]
        if not all(matches):
            raise ValueError("a pattern is like org/name, org/* or datasets/org/*")
        self._patterns = [(match[1], match[2]) for match in matches if match]

    def __contains__(self, repo: RepoId) -> bool:
        return any(kind in (None, repo.type) and fnmatchcase(repo.id.lower(), glob) for kind, glob in self._patterns)


EVERY_REPO = RepoPatterns(["*"])


class Caller(NamedTuple):
    """Whose key a request has, and the repos that the key opens."""

    name: str
    repos: RepoPatterns = EVERY_REPO


NOBODY = Caller("-")
CALLER = ContextVar("caller", default=NOBODY)
"""Who has sent the request that is being answered, or that began the pull."""
_Keys = dict[bytes, Caller]
"""By the key's hash, so that the time of a look-up tells nothing about any key."""


class Admission:
    """Admits clients that have a key. If there are no keys, it admits this machine, or with `is_open` everyone."""

    def __init__(
        self, host: str, key_file: str | None, warn: Warn, *, is_open: bool, allowed: RepoPatterns = EVERY_REPO
    ) -> None:
        if key_file and is_open:
            raise UsageError("--open lets everyone in, and --key-file only those with a key", "drop one of the two")
        if not (key_file or is_open or is_loopback(host)):
            message = f"at {host or 'every address'}, others could read the whole cache, gated and private repos too"
            raise UsageError(message, "add --key-file FILE, or --open if that is what you want")
        self._keys = Watched[_Keys](key_file, partial(_read_keys, key_file, warn)) if key_file else None
        self._is_open, self._allowed = is_open, allowed

    def admit(self, authorization: str, host_header: str) -> Caller:
        if self._keys:
            if caller := self._keys.current().get(_hash(_key_in(authorization))):
                return caller
            message = "Invalid credentials in Authorization header"  # huggingface_hub goes by these very words
            message = message if authorization else "this server needs its key, as HF_TOKEN"
            raise Refusal(401, "BadKey", message, headers={"WWW-Authenticate": 'Basic realm="fetchsafe"'})
        if not (self._is_open or is_loopback(_host_in(host_header))):
            # A web page can point its own name at 127.0.0.1.
            raise Refusal(403, "BadHost", "without --key-file or --open, this server answers only as localhost")
        return NOBODY

    def may_see(self, caller: Caller, repo: RepoId) -> bool:
        return repo in self._allowed and repo in caller.repos


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def tls_context(certificate: str, private_key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, private_key, password="")
    except OSError as error:
        hint = "give PEM files without a passphrase: the chain as --tls-cert, and its private key as --tls-key"
        raise UsageError(f"cannot load the certificate {certificate}: {error.strerror}", hint) from None
    return context


def _read_keys(path: str, warn: Warn, earlier: _Keys | None) -> _Keys:
    """A mistake stops the server from starting. Once it runs, a wrong line admits no one, and the others still hold."""
    try:
        with open(path, "rb") as file:
            keys, mistakes = _parse_keys(file.read(_LARGEST_KEY_FILE + 1))
        mistakes = [f"{path}: {mistake}" for mistake in mistakes]
    except OSError as error:
        keys, mistakes = {}, [f"cannot read the key file {path}: {error.strerror}"]
    if mistakes and earlier is None:
        raise UsageError(mistakes[0], _NEW_KEY)
    if mistakes:
        warn(mistakes[0], "correct the key file; meanwhile only its valid lines admit anyone")
    return keys


def _parse_keys(data: bytes) -> tuple[_Keys, list[str]]:
    """The valid keys, and the mistakes. No mistake quotes the file."""
    if len(data) > _LARGEST_KEY_FILE:
        return {}, ["it is larger than 1 MiB"]
    text, mistakes = decode_text(data), []
    keys: _Keys = {}
    is_one_word = len(text.split()) == 1  # which may begin with any sign
    for number, line in enumerate(text.splitlines(), 1):
        if words := (line if is_one_word else re.split(r"(?:^|\s)#", line)[0]).split():
            try:
                key, caller = _parse_line(words, number)
                if key in keys:
                    raise ValueError("an earlier line has the same key")
                keys[key] = caller
            except ValueError as error:
                mistakes.append(f"line {number}: {error}")
    return keys, mistakes if keys or mistakes else ["it holds no key"]


def _parse_line(words: list[str], number: int) -> tuple[bytes, Caller]:
    name, key, *patterns = words if words[1:] else [f"line-{number}", *words]
    if not _NAME.fullmatch(name) or (words[1:] and "*" in key):
        raise ValueError("write NAME KEY [PATTERN...], with a name of up to 31 letters that does not begin with hf_")
    if not (key.isascii() and key.isprintable() and _SHORTEST_KEY <= len(key) <= _LONGEST_KEY):
        raise ValueError(f"a key is one ASCII word, of {_SHORTEST_KEY} characters to 4 KiB")
    return _hash(key.encode("ascii")), Caller(name, RepoPatterns(patterns) if patterns else EVERY_REPO)


def _hash(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _key_in(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    with contextlib.suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
        if scheme.lower() == "bearer":
            return value.strip().encode("ascii")
    return b""


def _host_in(header: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
