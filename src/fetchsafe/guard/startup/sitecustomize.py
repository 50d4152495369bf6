"""Python imports this at start-up under `fetchsafe run`. It sets the hooks, then gives way to any other of its name."""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    try:
        if sys.version_info >= (3, 8):  # noqa: UP036
            importlib.import_module("_fetchsafe_client").start()
    finally:
        sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
        ours = sys.modules.pop(__name__)
        try:
            importlib.import_module(__name__)
        except ImportError as error:
            sys.modules[__name__] = ours  # the import that is running looks for its module there
            if error.name != __name__:
                raise


_start()
