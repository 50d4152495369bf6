"""LM Studio's models as a kind of store: plain folders named `org/name`, below a folder that the user may choose."""

import contextlib
import os

from fetchsafe.core.model import RepoId
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import KIB, MIB
from fetchsafe.names.reference import is_repo_id
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.json_files import load_json
from fetchsafe.stores.store import StoreKind


def _usual_places(settings: Settings) -> list[str]:
    user = os.path.expanduser("~")
    homes = [os.path.join(user, ".lmstudio"), os.path.join(user, ".cache", "lm-studio")]
    with contextlib.suppress(OSError, ValueError):
        pointer = disk.read_small(os.path.join(user, ".lmstudio-home-pointer"), 4 * KIB)
        homes.insert(0, decode_text(pointer or b"").strip().strip('"'))
    homes = [home for home in homes if _is_absolute(home)]
    places = (place for home in homes for place in (_chosen_in_app(home), os.path.join(home, "models")))
    return [os.path.normpath(place) for place in places if _is_absolute(place)]


def _chosen_in_app(home: str) -> str:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return str(load_json(os.path.join(home, "settings.json"), MIB)["downloadsFolder"])
    return ""


def _is_absolute(path: str) -> bool:
    return os.path.isabs(path) and "\0" not in path


def _repo_at(names: list[str]) -> RepoId | None:
    return RepoId("/".join(names)) if len(names) == 2 and is_repo_id("/".join(names)) else None


KIND = StoreKind(_usual_places, repo_at=_repo_at, app="LM Studio")
