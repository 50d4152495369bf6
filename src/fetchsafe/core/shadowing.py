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


def hidden_by(name: str, is_here: Callable[[str], bool]) -> list[str]:
    """If `name` is the file that gets loaded, those that are passed over for it."""
    folder, slash, base = name.rpartition("/")
    rivals = (folder + slash + other for other in _BY_PREFERENCE) if base in _BY_PREFERENCE else ()
    here = list(filter(is_here, rivals))
    return here[1:] if here[:1] == [name] else []


def hides_shards(name: str, is_here: Callable[[str], bool]) -> bool:
    return f"{name}.index.json" in hidden_by(name, is_here)
