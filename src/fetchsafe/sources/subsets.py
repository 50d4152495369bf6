"""Which part of a repo a selection can touch, and whether a partial listing covers it."""

import re
from collections.abc import Collection

from fetchsafe.names.selection import Selection
from fetchsafe.sources.protocols import Subset

_WILDCARD = re.compile(r"[*?\[]")


def subset_for(selection: Selection) -> Subset | None:
    """None where the choice depends on the whole repo: weights, quants, and patterns that may match anywhere."""
    if selection.dialect != "hf" or selection.weights or selection.variant or selection.quant:
        return None
    typed = (name.strip().replace("\\", "/").split("/") for name in selection.files)
    patterns = ["/".join(part for part in parts if part not in ("", ".")) for parts in typed]
    patterns += [re.sub("/$", "/*", pattern.replace("\\", "/")) for pattern in selection.include]
    names = {pattern for pattern in patterns if not _WILDCARD.search(pattern)}
    folders = {_WILDCARD.split(pattern)[0].rpartition("/")[0] for pattern in patterns if pattern not in names}
    # A name is first tried as it was typed, and that may be a file with a space or a backslash in its name.
    names |= {name for name in selection.files if name != name.strip() or "\\" in name}
    return Subset(frozenset(names), frozenset(folders)) if patterns and "" not in names | folders else None


def is_covered(subset: Subset | None, files: Collection[str], folders: Collection[str]) -> bool:
    """By a listing that has these files, and these folders in full."""
    if subset is None:
        return False
    prefixes = tuple(f"{folder}/" for folder in folders)
    unknown = [*subset.folders, *(name for name in subset.names if name not in files)]
    return all(f"{name}/".startswith(prefixes) for name in unknown)
