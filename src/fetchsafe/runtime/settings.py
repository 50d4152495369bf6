"""One command's settings: arguments first, then the environment, then the config file, then the defaults."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from fetchsafe.core.errors import AccessError, UsageError
from fetchsafe.core.text import decode_user_text
from fetchsafe.core.units import KIB, parse_duration, parse_rate
from fetchsafe.names.reference import scope_mirror
from fetchsafe.runtime.monitor import Pacer
from fetchsafe.runtime.tuning import TUNING, Tuning

HUB = "https://huggingface.co"
DEFAULT_CONNECTIONS = 64
MOST_CONNECTIONS = 128
LARGEST_CONFIG = 64 * KIB

_CONFIG_VERSION = 1
_DEFAULT_TIMEOUT = 10.0
_OTHER_SPELLINGS = {"mirror": "mirrors", "rate": "limit_rate", "max_workers": "connections"}
_CONFIG_HINT = (
    "correct the file; its keys are endpoint, mirrors, limit_rate, connections, retry_for, guess, folders and lfs_batch"
)

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    """One command's settings, with the defaults filled in."""

    endpoint: str
    mirrors: tuple[str, ...]
    connections: int
    limit_rate: int
    offline: bool
    api_timeout: float
    read_timeout: float
    given_cache_dir: str | None
    given_token: str | bool | None = field(repr=False)
    connections_per_file: int = 0
    """The most connections for one file. 0 is no limit."""
    folders: tuple[str, ...] = ()
    """The user's further model folders, which `--all` searches."""
    mirror_folders: tuple[str, ...] = ()
    """The mirrors that are folders. `mirrors` has the others."""
    retry_for: float | None = None
    """How many seconds to wait out an outage. None is the default: an hour, once bytes have arrived."""
    guess: bool = False
    """Whether a check may send names that it has guessed, from folders and headers, to the endpoint."""
    lfs_batch: bool = True
    """Whether the URLs of many LFS files are asked for in batches."""
    pacer: Pacer | None = field(default=None, compare=False)
    """Keeps `limit_rate` for several downloads together. Without it, each has the rate to itself."""
    tuning: Tuning = field(default_factory=TUNING.get)

    @classmethod
    def load(
        cls,
        endpoint: str | None = None,
        token: str | bool | None = None,
        offline: bool = False,
        cache_dir: StrPath | None = None,
        mirrors: str | Sequence[str] | None = None,
        connections: int | None = None,
        limit_rate: int | str | None = None,
        *,
        retry_for: float | str | None = None,
        guess: bool | None = None,
    ) -> "Settings":
        """Combine the arguments with the environment and the config file. Raises UsageError."""
        values: dict[str, Any] = {"endpoint": HUB, "mirrors": (), "connections": DEFAULT_CONNECTIONS, "limit_rate": 0}
        values |= read_config()
        values.pop("version", None)
        values |= _checked_arguments(
            endpoint=endpoint,
            mirrors=mirrors,
            connections=connections,
            limit_rate=limit_rate,
            retry_for=retry_for,
            guess=guess,
        )
        values["mirror_folders"] = tuple(filter(os.path.isabs, values["mirrors"]))
        values["mirrors"] = tuple(mirror for mirror in values["mirrors"] if not os.path.isabs(mirror))
        return cls(
            **values,
            offline=offline or _env_offline(),
            api_timeout=_env_seconds("HF_HUB_ETAG_TIMEOUT"),
            read_timeout=_env_seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
            given_cache_dir=None if cache_dir is None else absolute(cache_dir),
            given_token=token,
        )

    @property
    def has_slow_api(self) -> bool:
        """Whether the user has raised HF_HUB_ETAG_TIMEOUT, as for a proxy that fetches before it answers."""
        return self.api_timeout > _DEFAULT_TIMEOUT

    @cached_property
    def cache_dir(self) -> str:
        return self.given_cache_dir or default_cache_dir()

    def read_token(self) -> str | None:
        """The token to send, or None. It is read afresh each time, since a token can expire. This may block."""
        given = self.given_token
        if given is False or (given is None and env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            return None
        token = (given if isinstance(given, str) else _saved_token() or "").strip().lstrip("\ufeff")
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise AccessError("the token holds characters that no token has", "copy it again, or run: hf auth login")
        return token or None


def _checked_arguments(**given: object) -> dict[str, Any]:
    """The arguments that are not None, checked and converted. HF_ENDPOINT stands in for an absent `endpoint`."""
    labels = {name: "--" + name.replace("_", "-") for name in given} | {"mirrors": "--mirror"}
    if given["endpoint"] is None and os.environ.get("HF_ENDPOINT", "").strip():
        given["endpoint"], labels["endpoint"] = os.environ["HF_ENDPOINT"], "HF_ENDPOINT"
    values = {}
    for name, value in given.items():
        try:
            if value is not None:
                values[name] = CHECKS[name](value)
        except ValueError as error:
            raise UsageError(f"{labels[name]}: {error}", f"correct {labels[name]}") from None
    return values


def absolute(path: StrPath) -> str:
    if "\0" in os.fspath(path) or not os.fspath(path):
        raise UsageError(f"{os.fspath(path)!r} is not a path", "name a file or folder")
    return os.path.abspath(os.path.expanduser(path))


def default_cache_dir() -> str:
    from huggingface_hub import constants

    return absolute(constants.HF_HUB_CACHE)


def env_flag(name: str) -> bool:
    return os.environ.get(name, "").strip().upper() in ("1", "ON", "YES", "TRUE")


def _env_offline() -> bool:
    """Whether the environment says offline. As in hf, HF_HUB_OFFLINE decides if set, and else TRANSFORMERS_OFFLINE."""
    return env_flag("HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")


def _env_seconds(name: str) -> float:
    """A timeout from an environment variable. As in hf, 0 means the default."""
    text = os.environ.get(name, "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise UsageError(f"{name} is {text!r}, not a whole number of seconds", f"correct or unset {name}")
    return float(text) or _DEFAULT_TIMEOUT


def _saved_token() -> str | None:
    # Importing `get_token` takes longer than a rerun with nothing to do, so it is skipped where HF_TOKEN is set, and
    # where no token can exist.
    if not os.environ.get("HF_OIDC_RESOURCE"):
        if token := os.environ.get("HF_TOKEN", "").strip():
            return token
        from huggingface_hub import constants

        elsewhere = os.environ.get("HUGGING_FACE_HUB_TOKEN") or os.path.lexists(constants.HF_TOKEN_PATH)
        if not (elsewhere or any(name.startswith("COLAB_") for name in os.environ)):
            return None
    from huggingface_hub import get_token

    try:
        return get_token()
    except Exception as error:  # an unreadable file or a failed OIDC exchange; the text may quote a secret
        raise AccessError(
            f"huggingface_hub could not supply the token ({type(error).__name__})", "hf auth login"
        ) from None


def config_path() -> Path:
    named = os.environ.get("FETCHSAFE_CONFIG")
    return Path(named).expanduser() if named else platformdirs.user_config_path("fetchsafe", False) / "config.toml"


def read_config() -> dict[str, Any]:
    """The config file's settings, checked and converted. Raises UsageError."""
    path, values = config_path(), {}
    for key, value in _read_toml(path).items():
        name = key.strip().replace("-", "_")
        name = _OTHER_SPELLINGS.get(name, name)
        if name not in CHECKS:
            import difflib  # only an error needs it

            near = difflib.get_close_matches(name.lower(), CHECKS, 1)
            raise UsageError(f"{path}: unknown key {key!r}", f"did you mean {near[0]}?" if near else _CONFIG_HINT)
        if name in values:
            raise UsageError(f"{path}: {name} is set twice, once as {key!r}", _CONFIG_HINT)
        try:
            values[name] = CHECKS[name](value)
        except ValueError as error:
            raise UsageError(f"{path}: {key}: {error}", _CONFIG_HINT) from None
    return values


def _read_toml(path: Path) -> dict[str, Any]:
    """The config file's table. An absent file is an empty one, unless FETCHSAFE_CONFIG names it."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG + 1)
    except OSError as error:
        if os.path.exists(path) or os.environ.get("FETCHSAFE_CONFIG"):
            raise UsageError(f"cannot read {path}: {error.strerror}", "correct or remove the config file") from None
        return {}
    if len(data) > LARGEST_CONFIG:
        raise UsageError(f"{path} is larger than {LARGEST_CONFIG // KIB} KiB", _CONFIG_HINT)

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(decode_user_text(data).replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " "))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}", _CONFIG_HINT) from None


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
    """A mirror's URL, or its folder as a full path. A full path may be absent, like a disk that is not plugged in."""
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
    """A rate limit in bytes a second. 0 is no limit."""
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
    if value != _CONFIG_VERSION:
        raise ValueError(f"this fetchsafe reads version {_CONFIG_VERSION}, not {value!r}")
    return _CONFIG_VERSION


# For each setting, the function that converts a value, and raises ValueError for a wrong one.
CHECKS: dict[str, Callable[[object], Any]] = {
    "version": _checked_version,
    "endpoint": checked_url,
    "mirrors": checked_urls,
    "limit_rate": checked_rate,
    "connections": checked_connections,
    "folders": _checked_folders,
    "retry_for": _checked_duration,
    "guess": _checked_switch,
    "lfs_batch": _checked_switch,
}
