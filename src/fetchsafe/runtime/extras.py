"""Says what to install when a command needs an optional dependency."""

import importlib.util

from fetchsafe.core.errors import UsageError


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"this needs {module}, which is not installed", f'pip install "fetchsafe[{extra}]"')
