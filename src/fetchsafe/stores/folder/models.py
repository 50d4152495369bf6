"""Where one model ends and the next begins, in a tree of folders that have no notes."""

import os

from fetchsafe.names.quants import is_gguf, is_quant_name
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk

MODEL_CONFIGS = ("config.json", "model_index.json", "modules.json", "adapter_config.json")


def has_model_config(folder: str) -> bool:
    return any(os.path.isfile(disk.under(folder, name)) for name in MODEL_CONFIGS)


def is_whole_folder_one_model(folder: str, *, has_notes: bool) -> bool:
    """Whether all that lies below a folder is part of its model. A config that was downloaded alone makes no model."""
    if not (has_notes and has_model_config(folder)):
        return has_model_config(folder)
    return any(role_of(name) == "weights" or name in MODEL_CONFIGS[1:] for name in disk.readable_names_in(folder))


def is_model(folder: str) -> bool:
    """A subfolder that is named for a quant is a part of its parent."""
    if has_model_config(folder):
        return True
    names = disk.readable_names_in(folder)
    if any(role_of(name) == "weights" for name in names):
        return not (is_quant_name(os.path.basename(folder)) and any(map(is_gguf, names)))
    quants = (disk.under(folder, name) for name in names if is_quant_name(name))
    return any(is_gguf(name) for quant in quants for name in disk.readable_names_in(quant))
