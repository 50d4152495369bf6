"""Checks and reads a shard index, which is JSON whose `weight_map` gives each tensor's file."""

import json

from fetchsafe.formats import json_file
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.json_syntax import MAX_LOADED_BYTES, is_loadable
from fetchsafe.formats.problems import Stop, malformed, oddity, too_large
from fetchsafe.formats.reading import FileBytes
from fetchsafe.names.roles import base_name

_CHECKPOINT_MARKS = (".safetensors.", ".bin.")


def check(file: FileBytes, found: Inspection) -> None:
    json_file.check(file, found)
    if any(problem.kind != "oddity" for problem in found.problems):
        return
    if file.size > MAX_LOADED_BYTES or not is_loadable(text := b"".join(json_file.utf8_chunks(file))):
        raise Stop(too_large("an index with too many entries"))
    try:
        index = json.loads(text, parse_int=len)
    except (ValueError, RecursionError):
        return  # comments or JSON Lines, already noted
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        if any(mark in base_name(file.name) for mark in _CHECKPOINT_MARKS):
            raise Stop(malformed("a shard index without a weight_map"))
        found.format = "json"
        return
    if not all(isinstance(shard, str) for shard in weight_map.values()):
        raise Stop(oddity("a weight_map whose values are not all file names"))
    # The parser makes a new string for each mention of a shard.
    shards: dict[str, str] = {}
    for tensor, shard in weight_map.items():
        weight_map[tensor] = shards.setdefault(shard, shard)
    found.weight_map = weight_map
