"""Reads GGUF quants from file names, and chooses one with all that it needs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import printable
from fetchsafe.core.units import human_size
from fetchsafe.names.shards import parse_shard

# Besides llama.cpp's own splits, large files are published cut into pieces to be joined with cat.
_ENDING = re.compile(r"\.gguf(?:[.-](?:part|split)[\w-]*|\.?[0-9]+|\.[a-z]{2})?$", re.I)
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD[-_])?(?:[IT]?Q[0-9](?:_[a-z0-9]{1,3}(?![a-z0-9]))*|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])", re.I
)
_PRECISION = re.compile(r"(?<![a-z0-9])(?:BF16|FP?16|FP?32)(?![a-z0-9])", re.I)
_NOT_A_MODEL = re.compile(r"(?i:mmproj|^imatrix|\.imatrix\.gguf$)|mtp-|eagle3-|dflash-|dspark-")
"""As in llama.cpp, a draft head's mark is in lower case: `Model-MTP-Q4_K_M` is a model that has the head built in."""
_BITS = re.compile(r"[-.][A-Za-z_]*([0-9]+)\w*$", re.ASCII)
_COMPANION_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")
_MOST_LISTED = 40


class _Gguf(NamedTuple):
    """What the splits of one file have in common."""

    family: str
    """The name without its quant: equal for all quants of one model."""
    quant: str
    stem: str


def is_gguf(path: str) -> bool:
    return ".gguf" in path.lower() and _ENDING.search(path) is not None


def is_model_gguf(path: str) -> bool:
    """Whether a GGUF file is a model, rather than a vision projector, a draft head or an importance matrix."""
    name = path.rpartition("/")[2]
    return is_gguf(name) and not _NOT_A_MODEL.search(name)


def is_quant_name(text: str) -> bool:
    return bool(_QUANT.fullmatch(text) or _PRECISION.fullmatch(text))


def family_and_quant(path: str) -> tuple[str, str]:
    """What a GGUF file is, however it is split: its name without the quant, and the quant."""
    return _describe(path)[:2]


def quant_sizes(sizes: Mapping[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for path in filter(is_model_gguf, sizes):
        gguf = _describe(path)
        totals[gguf.quant or gguf.stem] += sizes[path]
    return totals


def sizes_by_name(totals: Mapping[str, int]) -> str:
    """`Q4_K_M (4.9 GB), Q8_0 (8.5 GB)`, smallest first."""
    names = sorted(totals, key=lambda name: (totals[name], name))
    listed = ", ".join(f"{printable(name)} ({human_size(totals[name])})" for name in names[:_MOST_LISTED])
    return listed + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")


def other_quants(sizes: Mapping[str, int], quant: str) -> tuple[set[str], list[str]]:
    """The GGUF files that `quant` does not need, and warnings. Raises UsageError if there is no such quant."""
    files: defaultdict[_Gguf, dict[str, int]] = defaultdict(dict)
    for path in filter(is_gguf, sizes):
        files[_describe(path)][path] = sizes[path]
    size_of = {gguf: sum(splits.values()) for gguf, splits in files.items()}
    models = [gguf for gguf, splits in files.items() if is_model_gguf(next(iter(splits)))]
    chosen = _matching(models, quant)
    if not chosen:
        raise _no_such_quant(sizes, quant)

    warnings = []
    if len(chosen) > 1:
        listed = sizes_by_name({gguf.stem: size_of[gguf] for gguf in chosen})
        warnings.append(f"{len(chosen)} models come as {printable(quant)}, and all are kept: {listed}")
    kept, left_out = _with_companions(chosen, files, size_of, sizes)
    if left_out:
        warnings.append(f"left out, as they do not come as {printable(quant)}: {sizes_by_name(left_out)}")
    return {path for gguf, splits in files.items() if gguf not in kept for path in splits}, warnings


def _with_companions(
    chosen: list[_Gguf], files: Mapping[_Gguf, Iterable[str]], size_of: dict[_Gguf, int], sizes: Mapping[str, int]
) -> tuple[set[_Gguf], dict[str, int]]:
    """The `chosen` models with the helper models that they need, and the sizes by name of the other models."""
    families = defaultdict(list)
    for gguf in files:
        families[gguf.family].append(gguf)
    projectors = {found for gguf in chosen if (found := _projector_for(min(files[gguf]), sizes))}
    kept = {*chosen, *map(_describe, projectors)}
    largest = max(size_of[gguf] for gguf in chosen)
    left_out = {}
    for family in families.keys() - {gguf.family for gguf in kept}:
        # A projector, a vocoder or a draft model is needed in some quant. A larger file is another model.
        best = _best_companion(families[family], chosen[0].quant, size_of)
        if size_of[best] < largest or not is_model_gguf(next(iter(files[best]))):
            kept.add(best)
        else:
            left_out[best.stem] = size_of[best]
    return kept, left_out


def _normal(quant: str) -> str:
    return re.sub(r"^FP(?=16|32)", "F", quant.strip().upper().replace("UD_", "UD-"))


def _last_label(text: str) -> re.Match[str] | None:
    """The last quant in a name, or else the last precision: `bf16-Q4_0` was quantised from BF16."""
    matches = list(_QUANT.finditer(text)) or list(_PRECISION.finditer(text))
    return matches[-1] if matches else None


def _without_ending(path: str) -> str:
    stem = _ENDING.sub("", path)
    shard = parse_shard(stem)
    return shard.unnumbered if shard and not shard.series.suffix else stem


def _describe(path: str) -> _Gguf:
    folder, _, stem = _without_ending(path).rpartition("/")
    label = _last_label(stem)
    family = stem[: label.start()] + stem[label.end() :] if label else stem
    label = label or _last_label(folder)
    return _Gguf(re.sub(r"[\W_]", "", family).lower(), _normal(label[0]) if label else "", stem)


def _matching(models: list[_Gguf], quant: str) -> list[_Gguf]:
    """The exact quant; failing that, its dynamic (UD-) form; failing that, a file's name or the end of one."""
    wanted = _normal(quant)
    ending = re.compile(rf"(?:^|[-.]){re.escape(_without_ending(quant.strip()))}$", re.I)
    return (
        [gguf for gguf in models if gguf.quant == wanted]
        or [gguf for gguf in models if gguf.quant == f"UD-{wanted}"]
        or [gguf for gguf in models if ending.search(gguf.stem)]
    )


def _projector_for(model: str, paths: Iterable[str]) -> str | None:
    """The projector that llama.cpp loads: in the model's folder or the nearest above, with the nearest bits."""
    projectors = (path for path in sorted(paths) if "mmproj" in path and path.endswith(".gguf"))
    in_reach = [path for path in projectors if model.startswith(path[: path.rfind("/") + 1])]
    return min(in_reach, key=lambda path: (-path.count("/"), abs(_bits(path) - _bits(model))), default=None)


def _bits(path: str) -> int:
    """The first number in the last word of the name: 4 for `IQ4_XS`, and 16 for `BF16`."""
    found = _BITS.search(_without_ending(path))
    return int(found[1]) if found else 0


def _best_companion(family: list[_Gguf], quant: str, size_of: Mapping[_Gguf, int]) -> _Gguf:
    order = (quant, *_COMPANION_PRECISIONS)
    return min(
        family, key=lambda gguf: (order.index(gguf.quant) if gguf.quant in order else len(order), -size_of[gguf])
    )


def _no_such_quant(sizes: Mapping[str, int], quant: str) -> UsageError:
    totals = quant_sizes(sizes)
    if not totals and any(map(is_gguf, sizes)):
        return UsageError(
            f"there is no model in {printable(quant)}: the GGUF files are projectors, draft heads or the like",
            "leave out the quant, and choose the files with --include",
        )
    if not totals:
        return UsageError(
            f"there is no quant {printable(quant)}, nor any GGUF model",
            "leave out the quant, or name a repo of GGUF files: their names usually end in -GGUF",
        )
    near = [name for name in sorted(totals) if _normal(quant) in name]
    example = "Q4_K_M" if "Q4_K_M" in (near or totals) else (near or sorted(totals))[0]
    return UsageError(
        f"there is no quant {printable(quant)}, only {sizes_by_name(totals)}",
        f"put one of those after the colon, such as :{printable(example)}",
    )
