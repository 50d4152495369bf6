"""One command's settings: arguments first, then the environment, then the config file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fetchsafe.core.errors import AccessError, UsageError
from fetchsafe.runtime.config import CHECKS, read_config
from fetchsafe.runtime.tuning import TUNING, Tuning

HUB = "https://huggingface.co"
DEFAULT_CONNECTIONS = 64
_DEFAULT_TIMEOUT = 10.0

StrPath = str | os.PathLike[str]


def env_flag(name: str) -> bool:
    return os.environ.get(name, "").strip().upper() in ("1", "ON", "YES", "TRUE")


def _env_offline() -> bool:
    """As in hf, the first of the two that is set decides, so `HF_HUB_OFFLINE=0` overrides the other."""
    return env_flag("HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")


def _env_seconds(name: str) -> float:
    """As in hf, 0 means the default."""
    text = os.environ.get(name, "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise UsageError(f"{name} is {text!r}, not a whole number of seconds", f"correct or unset {name}")
    return float(text) or _DEFAULT_TIMEOUT


def absolute(path: StrPath) -> str:
    if "\0" in os.fspath(path) or not os.fspath(path):
        raise UsageError(f"{os.fspath(path)!r} is not a path", "name a file or folder")
    return os.path.abspath(os.path.expanduser(path))


@dataclass(frozen=True)
class Settings:
    """What one command was told, with the defaults filled in."""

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
    """0 is no cap."""
    folders: tuple[str, ...] = ()
    """Where the user keeps further models."""
    mirror_folders: tuple[str, ...] = ()
    """The mirrors that are folders. `mirrors` has the others."""
    retry_for: float | None = None
    """How many seconds to wait out an outage. None is the default: an hour, once bytes have arrived."""
    guess: bool = False
    """Whether a check may send names that it has guessed, from folders and headers, to the endpoint."""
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
        values: dict[str, Any] = {"endpoint": HUB, "mirrors": (), "connections": DEFAULT_CONNECTIONS, "limit_rate": 0}
        values |= read_config()
        values.pop("version", None)
        given: dict[str, object] = {"endpoint": endpoint, "mirrors": mirrors, "connections": connections}
        given |= {"limit_rate": limit_rate, "retry_for": retry_for, "guess": guess}
        labels = {name: "--" + name.replace("_", "-") for name in given} | {"mirrors": "--mirror"}
        if endpoint is None and os.environ.get("HF_ENDPOINT", "").strip():
            given["endpoint"], labels["endpoint"] = os.environ["HF_ENDPOINT"], "HF_ENDPOINT"
        for name, value in given.items():
            try:
                if value is not None:
                    values[name] = CHECKS[name](value)
            except ValueError as error:
                raise UsageError(f"{labels[name]}: {error}", f"correct {labels[name]}") from None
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
        """The user has raised HF_HUB_ETAG_TIMEOUT, as for a proxy that fetches before it answers."""
        return self.api_timeout > _DEFAULT_TIMEOUT

    @cached_property
    def cache_dir(self) -> str:
        if self.given_cache_dir:
            return self.given_cache_dir
        from huggingface_hub import constants

        return absolute(constants.HF_HUB_CACHE)

    def read_token(self) -> str | None:
        """Asks afresh each time, since a login or an OIDC token expires. It may block."""
        given = self.given_token
        if given is False or (given is None and env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            return None
        token = (given if isinstance(given, str) else _saved_token() or "").strip().lstrip("\ufeff")
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise AccessError("the token holds characters that no token has", "copy it again, or run: hf auth login")
        return token or None


def _saved_token() -> str | None:
    # Importing `get_token` takes longer than a rerun with nothing to do, so the two plainest cases go without it.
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
