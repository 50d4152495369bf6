"""Reads the file that `get -i` takes: a list with a repo or a URL on each line, or a ComfyUI workflow."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import decode_user_text
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.roles import is_needed_to_load, role_of

LARGEST_LIST = 32 * MIB
_MOST_MODELS = 1000
_DEEPEST_MODEL = 16
_USE_OUTPUT = "if you trust it, give its URL to the get command, with --output"
_LINE_HINT = "write a repo or a URL on each line, and after a space its destination, if it has one"

_LINE = re.compile(r"""("[^"]*"|'[^']*'|\S+)(.*)""")
_AFTER_DESTINATION = re.compile(r"(?:^|\s)#|\t")
"""A comment, or a spreadsheet's further columns."""
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_QUOTED = re.compile(r"""["“]([^"”]*)["”]|'([^']*)'""")
_ARIA2_OPTION = re.compile(r"[a-z-]+=")


class ListItem(NamedTuple):
    """One thing to download."""

    source: str
    """A repo or a URL, as `get` takes it. It may hold a password, so no message shows it."""
    label: str = ""
    """Where it stands in its file, for messages. Empty for an argument."""
    destination: str | None = None
    """As it was written; `destination_of` checks it."""
    is_from_workflow: bool = False
    sha256: str | None = None
    """The digest that a workflow's author noted."""


class Listed(NamedTuple):
    """What one file asks for."""

    items: list[ListItem]
    without_url: list[str]
    """The models that a workflow loads, and gives no URL for."""


def read_list(data: bytes, name: str) -> Listed:
    """Raises UsageError if the file as a whole is unusable. A single item is checked only when it is used."""
    if len(data) > LARGEST_LIST:
        raise UsageError(f"{name} is over {LARGEST_LIST // MIB} MiB, which is too large for a list", "split it")
    text = _CODE_FENCE.sub("", decode_user_text(data))
    if "\0" in text:
        raise UsageError(f"{name} is not text", "give a list as plain text, or export the workflow as JSON")
    if text.lstrip().startswith(("{", "[")):
        return _read_workflow(text, name)
    if items := list(_read_lines(text, name)):
        return Listed(items, [])
    raise UsageError(f"{name} lists nothing", _LINE_HINT)


def _read_lines(text: str, name: str) -> Iterator[ListItem]:
    for number, whole_line in enumerate(text.splitlines(), 1):
        # Files that were joined have a byte order mark in the middle.
        line, label = whole_line.replace("\ufeff", "").strip(), f"{name}, line {number}"
        if _ARIA2_OPTION.match(line):  # without it, the URL above would be saved in the wrong place
            raise UsageError(f"{label}: aria2c's options, such as out= and dir=, are not read", _LINE_HINT)
        if not line.startswith("#") and (parts := _LINE.fullmatch(line)):
            rest = parts[2].strip()
            quoted = _QUOTED.match(rest)
            destination = (quoted[1] or quoted[2]) if quoted else _AFTER_DESTINATION.split(rest)[0].strip()
            yield ListItem(parts[1], label, destination or None)


def destination_of(item: ListItem) -> str | None:
    """The item's path below the download folder, with any `/` at its end. Raises UsageError if it may not be used."""
    if not item.is_from_workflow and re.search("[,;].", item.source.partition("?")[2]):
        raise UsageError("what follows the comma or semicolon would be taken for a part of the URL", _LINE_HINT)
    if item.destination is None:
        return None
    if item.is_from_workflow and not item.destination:
        raise UsageError("the workflow gives it no directory or no name", _USE_OUTPUT)
    written = item.destination.replace("\\", "/")
    if "://" in written or written.startswith("-"):
        raise UsageError("a second URL or a flag stands where the destination belongs", _LINE_HINT)
    parts = [part for part in written.split("/") if part not in ("", ".")]
    path = "/".join(parts)
    if written.startswith(("/", "~")) or (path and not is_safe(path)):
        hint = "write it as a path inside the folder, and name that folder with --local-dir"
        raise UsageError("its destination leaves the folder, or leads into git's, hf's or our own files", hint)
    if item.is_from_workflow and not _is_model_path(written):
        raise UsageError("a workflow may add only weights and their configs, under plain names", _USE_OUTPUT)
    return f"{path}/" if written.endswith("/") or not path else path


def _is_model_path(path: str) -> bool:
    """Anything else might be run as code. On Windows, a colon names a stream inside another file."""
    parts = path.split("/")
    is_plain = path.isprintable() and ":" not in path and not any(part.startswith(".") for part in parts)
    return is_plain and len(parts) <= _DEEPEST_MODEL and is_needed_to_load(path)


def _read_workflow(text: str, name: str) -> Listed:
    try:
        workflow = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}", "export the workflow from ComfyUI again") from None
    if not (isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list)):
        hint = "in ComfyUI, use Export and not Export (API), which has no URLs; a lock file goes after --lock"
        raise UsageError(f"{name} is JSON, but not a ComfyUI workflow", hint)
    nodes = list(_nodes_in(workflow))
    models = _list_at(workflow, "models") + [m for node in nodes for m in _list_at(node, "properties", "models")]
    items = list(dict.fromkeys(map(_model_item, models)))
    if len(items) > _MOST_MODELS:
        raise UsageError(f"{name} names over {_MOST_MODELS:,} models", "split the workflow")
    if not items:
        raise UsageError(f"{name} gives no model's URL", "write the URLs in a list, each with its folder after a space")
    return Listed(items, _without_url(nodes, items))


def _list_at(value: Any, *keys: str) -> list[Any]:
    """The list that the keys lead to, or an empty one if the JSON has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, list) else []


def _nodes_in(workflow: dict[str, Any]) -> Iterator[Any]:
    graphs = [workflow]
    for graph in graphs:
        yield from _list_at(graph, "nodes")
        graphs += _list_at(graph, "definitions", "subgraphs")


def _model_item(model: Any) -> ListItem:
    def field(key: str) -> str:
        value = model.get(key) if isinstance(model, dict) else None
        return value.strip() if isinstance(value, str) else ""

    path = f"{field('directory')}/{field('name')}" if field("directory") and field("name") else ""
    sha256 = field("hash").lower() if field("hash_type").lower() == "sha256" else None
    return ListItem(field("url"), (path or field("name"))[:200] or "a model with no name", path, True, sha256)


def _without_url(nodes: list[Any], items: list[ListItem]) -> list[str]:
    def base(path: str) -> str:
        return path.replace("\\", "/").rpartition("/")[2]

    values = (value for node in nodes for value in _list_at(node, "widgets_values") if isinstance(value, str))
    loaded = {base(value) for value in values if len(value) < 256 and value.isprintable()}
    given = {base(item.destination or "") for item in items}
    return sorted(name for name in loaded - given if role_of(name) == "weights")
