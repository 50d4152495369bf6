"""Says what to install when a command needs an optional dependency."""

import importlib.util
import os
import sys

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import shell_word

# What each tool leaves in an environment that it manages, and how it installs there again.
_INSTALLERS = {"pipx_metadata.json": "pipx install --force", "uv-receipt.toml": "uv tool install --force"}


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        hint = f'in your clone of fetchsafe, run: {_installer()} ".[{extra}]"'
        raise UsageError(f"this command needs {module}, which is not installed", hint)


def _installer() -> str:
    """The command that installs into this very environment."""
    for mark, command in _INSTALLERS.items():
        if os.path.exists(os.path.join(sys.prefix, mark)):
            return command
    python = shell_word(sys.executable, os.name == "nt")
    return f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
