"""Which weights transformers takes, of several in one folder."""

from collections.abc import Callable

SHADOWING = "shadowing"
SHADOWING_DETAIL = "not among the repo's files, yet transformers loads it in place of the repo's weights"

_BY_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def loaded_in_place_of(name: str, is_here: Callable[[str], bool]) -> str | None:
    return next(filter(is_here, _rivals(name)[0]), None)


def hidden_by(name: str, is_here: Callable[[str], bool]) -> list[str]:
    """If `name` is the file that gets loaded, those that are passed over for it."""
    return [] if loaded_in_place_of(name, is_here) else list(filter(is_here, _rivals(name)[1]))


def _rivals(name: str) -> tuple[list[str], list[str]]:
    """The names that are tried before this one, and those that are tried after it."""
    folder, slash, base = name.rpartition("/")
    if base not in _BY_PREFERENCE:
        return [], []
    names, rank = [folder + slash + other for other in _BY_PREFERENCE], _BY_PREFERENCE.index(base)
    return names[:rank], names[rank + 1 :]
