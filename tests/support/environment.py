"""Keeps tests away from the user's cache, token, settings and network."""

import os
import site
import sys
import urllib.request
from functools import cache

from huggingface_hub import constants

REAL_HUB = "https://huggingface.co"

_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_FOREIGN_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "FETCHSAFE_", "XDG_")
_APP_PREFIXES = ("OLLAMA_", "LLAMA_", "MODELSCOPE_")
_TERMINAL_VARIABLES = ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "LINES", "TTY_COMPATIBLE", "TTY_INTERACTIVE")


def _is_network_setting(name):
    return name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", *_CA_VARIABLES)


_NETWORK_SETTINGS = {name: value for name, value in os.environ.items() if _is_network_setting(name)}
_USER_BASE = site.getuserbase()


def cache_in(home):
    return home / "hf" / "hub"


def isolate(patch, home, endpoint):
    for name in list(os.environ):
        if (
            name.startswith(_FOREIGN_PREFIXES + _APP_PREFIXES)
            or name in _TERMINAL_VARIABLES
            or _is_network_setting(name)
        ):
            patch.delenv(name)
    variables = {
        "HOME": home,
        "USERPROFILE": home,
        # Children must still find packages that were installed under the real home.
        "PYTHONUSERBASE": _USER_BASE,
        "XDG_CACHE_HOME": home / ".cache",
        "XDG_CONFIG_HOME": home / ".config",
        "XDG_DATA_HOME": home / ".local" / "share",
        "XDG_STATE_HOME": home / ".local" / "state",
        "WIN_PD_OVERRIDE_APPDATA": home / "AppData" / "Roaming",
        "WIN_PD_OVERRIDE_LOCAL_APPDATA": home / "AppData" / "Local",
        "LOCALAPPDATA": home / "AppData" / "Local",
        # Unset, it would let `--all` reach the models of the Linux service.
        "OLLAMA_MODELS": home / ".ollama" / "models",
        # Without these, ModelScope's client and ours would turn to the live service and to a cloud address.
        "MODELSCOPE_ENDPOINT": endpoint,
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "HF_HOME": home / "hf",
        "HF_HUB_CACHE": cache_in(home),
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_HUB_DISABLE_UPDATE_CHECK": 1,
    }
    for name, value in variables.items():
        patch.setenv(name, str(value))

    # huggingface_hub read the environment when it was imported.
    settings = {
        "HF_HOME": str(home / "hf"),
        "HF_HUB_CACHE": str(cache_in(home)),
        "HUGGINGFACE_HUB_CACHE": str(cache_in(home)),
        "HF_TOKEN_PATH": str(home / "hf" / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "hf" / "stored_tokens"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    _configure(patch, settings)
    point_at(patch, endpoint)


def _configure(patch, settings):
    """In old releases, each module has its own copy of the constants that it uses."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("huggingface_hub.")]
    for name, value in settings.items():
        for module in modules:
            if module is constants or name in vars(module):
                patch.setattr(module, name, value, raising=False)


def point_at(patch, endpoint):
    """Make this the endpoint of this process and of its children."""
    patch.setenv("HF_ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    _configure(patch, {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template})
    if hf_api := sys.modules.get("huggingface_hub.hf_api"):
        patch.setattr(hf_api.api, "endpoint", endpoint)


def restore_network(patch):
    for name, value in _NETWORK_SETTINGS.items():
        patch.setenv(name, value)
    point_at(patch, REAL_HUB)


@cache
def real_hub_problem():
    url = f"{REAL_HUB}/api/models/sentence-transformers/all-MiniLM-L6-v2/revision/main"
    try:
        urllib.request.build_opener().open(url, timeout=20).close()
    except OSError as error:
        return str(error)
    return None
