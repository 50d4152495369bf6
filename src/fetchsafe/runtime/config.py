"""Reads the user's config file, whose values the environment and the flags override."""

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import decode_user_text
from fetchsafe.core.units import KIB, parse_duration, parse_rate
from fetchsafe.names.reference import scope_mirror

MOST_CONNECTIONS = 128
LARGEST_CONFIG = 64 * KIB
_VERSION = 1


def checked_url(value: object) -> str:
    """A base URL without its trailing slash. The error leaves the value out, since it may hold a password."""
    text = value.strip().rstrip("/") if isinstance(value, str) else ""
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and "," not in parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not text.isprintable() or any(sign in text for sign in " ?#"):
        raise ValueError("not a URL such as https://hf-mirror.com")
    return text


def _checked_mirror(value: object) -> str:
    """A URL, or a folder as a full path. One that is given in full may be absent, as a disk that is not plugged in."""
    try:
        if isinstance(value, str) and (address := scope_mirror(value)):
            return address
    except UsageError as error:
        raise ValueError(error.message) from None
    path = os.path.expanduser(value) if isinstance(value, str | Path) else ""
    if "://" not in path and "\0" not in path and (os.path.isabs(path) or os.path.isdir(path)):
        return os.path.abspath(path)
    try:
        return checked_url(value)
    except ValueError as error:
        named = "" if not path or set(path) & set(":@?=#") else f"{path} is "  # a URL may hold a secret
        raise ValueError(f"{named}{error}, nor a folder") from None


def checked_urls(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_checked_mirror(url) for url in (value if isinstance(value, list | tuple) else [value])))


def checked_connections(value: object) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise ValueError(f"{value!r} is not a whole number of at least 1")
    return min(int(text), MOST_CONNECTIONS)


def checked_rate(value: object) -> int:
    """Bytes a second; 0 is no limit."""
    return 0 if str(value).strip() == "0" else parse_rate(str(value))


def _checked_duration(value: object) -> float:
    return math.inf if value == math.inf else parse_duration(str(value))


def _checked_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false")
    return value


def _checked_folders(value: object) -> tuple[str, ...]:
    folders = [os.path.expanduser(str(each).strip()) for each in (value if isinstance(value, list) else [value])]
    if wrong := [folder for folder in folders if not os.path.isabs(folder) or "\0" in folder]:
        raise ValueError(f"{wrong[0]!r} is not a full path, such as ~/models")
    return tuple(map(os.path.normpath, folders))


def _checked_version(value: object) -> int:
    if value != _VERSION:
        raise ValueError(f"this fetchsafe reads version {_VERSION}, not {value!r}")
    return _VERSION


CHECKS: dict[str, Callable[[object], Any]] = {
    "version": _checked_version,
    "endpoint": checked_url,
    "mirrors": checked_urls,
    "limit_rate": checked_rate,
    "connections": checked_connections,
    "folders": _checked_folders,
    "retry_for": _checked_duration,
    "guess": _checked_switch,
}
_OTHER_SPELLINGS = {"mirror": "mirrors", "rate": "limit_rate", "max_workers": "connections"}


def config_path() -> Path:
    named = os.environ.get("FETCHSAFE_CONFIG")
    return Path(named).expanduser() if named else platformdirs.user_config_path("fetchsafe", False) / "config.toml"


def read_config() -> dict[str, Any]:
    path = config_path()
    hint = "correct the file; its keys are endpoint, mirrors, limit_rate, connections, retry_for, guess and folders"
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG + 1)
    except OSError as error:
        if os.path.exists(path) or os.environ.get("FETCHSAFE_CONFIG"):
            raise UsageError(f"cannot read {path}: {error.strerror}", "correct or remove the config file") from None
        return {}
    if len(data) > LARGEST_CONFIG:
        raise UsageError(f"{path} is larger than {LARGEST_CONFIG // KIB} KiB", hint)

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table = tomllib.loads(decode_user_text(data).replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " "))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}", hint) from None

    values = {}
    for key, value in table.items():
        name = key.strip().replace("-", "_")
        name = _OTHER_SPELLINGS.get(name, name)
        if name not in CHECKS:
            import difflib  # only an error needs it

            near = difflib.get_close_matches(name.lower(), CHECKS, 1)
            raise UsageError(f"{path}: unknown key {key!r}", f"did you mean {near[0]}?" if near else hint)
        if name in values:
            raise UsageError(f"{path}: {name} is set twice, once as {key!r}", hint)
        try:
            values[name] = CHECKS[name](value)
        except ValueError as error:
            raise UsageError(f"{path}: {key}: {error}", hint) from None
    return values
