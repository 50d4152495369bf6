"""Decides who may read the cache."""

import base64
import contextlib
import hmac
import ipaddress
import ssl
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import KIB
from fetchsafe.server.refusals import Refusal

_SHORTEST_KEY = 16
_LARGEST_KEY_FILE = 4 * KIB
# llama.cpp sends only tokens that look like the Hub's.
_PRINT_KEY = "python -c \"import secrets; print('hf_' + secrets.token_hex(20))\""
_NEW_KEY = f"check --key-file; this prints a new key, to save in a file: {_PRINT_KEY}"


@dataclass(frozen=True)
class Admission:
    """Admits clients that have the key. If there is none, it admits this machine, or with `is_open` everyone."""

    key: str | None = field(repr=False)
    is_open: bool

    @classmethod
    def choose(cls, host: str, key_file: str | None, *, is_open: bool) -> "Admission":
        if key_file and is_open:
            raise UsageError("--open lets everyone in, and --key-file only those with the key", "drop one of the two")
        if not (key_file or is_open or is_loopback(host)):
            message = f"at {host or 'every address'}, others could read the whole cache, gated and private repos too"
            raise UsageError(message, "add --key-file FILE, or --open if that is what you want")
        return cls(_read_key(key_file) if key_file else None, is_open)

    def require(self, authorization: str, host_header: str) -> None:
        if self.key:
            if not hmac.compare_digest(_key_in(authorization), self.key.encode("ascii")):
                message = "Invalid credentials in Authorization header"  # huggingface_hub goes by these very words
                message = message if authorization else "this server needs its key, as HF_TOKEN"
                raise Refusal(401, "BadKey", message, headers={"WWW-Authenticate": 'Basic realm="fetchsafe"'})
        elif not (self.is_open or is_loopback(_host_in(host_header))):
            # A web page can point its own name at 127.0.0.1.
            raise Refusal(403, "BadHost", "without --key-file or --open, this server answers only as localhost")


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


def _read_key(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_KEY_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read the key file {path}: {error.strerror}", _NEW_KEY) from None
    key = decode_text(data).strip()
    is_one_word = key.isascii() and key.isprintable() and " " not in key
    if not is_one_word or len(key) < _SHORTEST_KEY or len(data) > _LARGEST_KEY_FILE:
        raise UsageError(f"{path} must hold one ASCII word, of {_SHORTEST_KEY} characters to 4 KiB", _NEW_KEY)
    return key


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
