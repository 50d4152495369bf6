"""Fits a hint to the command that prints it. Commands share their errors, and differ in their flags."""

import re
from functools import cache

from fetchsafe.cli.parser import build

_STAND_INS = {
    "--endpoint": ("HF_ENDPOINT",),
    "--offline": ("HF_HUB_OFFLINE",),
    "--token": ("--hf_token", "HF_TOKEN"),
    "--repo-type": ("--dataset",),
}
_QUOTED = r"""(?<!\S)(?:\$?'[^']*'(?:\\''[^']*')*|"[^"]*")"""
_FLAG = re.compile(rf"{_QUOTED}|(?<![^\s(])(--[a-z][\w-]*)")
_JOINT = re.compile(rf"{_QUOTED}|(; (?:or )?|,? or )")


def fitted_hint(hint: str, command: str) -> str:
    """A flag that `command` lacks gives way to what does its job there. Failing that, its advice is left out."""
    taken = _flags_by_command()
    if command not in taken:
        return hint
    foreign = set().union(*taken.values()) - taken[command]
    verbs = "|".join(taken)
    # From here on, the flags are those of the command that the hint names.
    named = re.search(rf"\bfetchsafe (?:{verbs})\b|\bthe (?:{verbs}) command\b", hint)
    own, rest = (hint[: named.start()], hint[named.start() :]) if named else (hint, "")

    def stand_in(found: re.Match[str]) -> str:
        others = _STAND_INS.get(found[1], ()) if found[1] in foreign else ()
        return next((other for other in others if other not in foreign), found[0])

    own = re.sub(r"\b(HF_\w+) (?:and|or) \1\b", r"\1", _FLAG.sub(stand_in, own))
    kept, is_dropping = "", False
    for joint, advice in _alternatives(own):
        is_foreign = not foreign.isdisjoint(_FLAG.findall(advice))
        begins_clause = not joint or joint.startswith(";")
        # Without its first words, the rest of a clause makes no sense.
        is_dropping = is_foreign if begins_clause else is_dropping
        if not (is_foreign or is_dropping):
            kept += joint + advice if kept else advice
    return kept + rest or f"fetchsafe {command} --help"


@cache
def _flags_by_command() -> dict[str, set[str]]:
    return {name: set(parser._option_string_actions) for name, parser in build()[1].items()}


def _alternatives(hint: str) -> list[tuple[str, str]]:
    """Each with the words that join it to the one before."""
    parts, joint, start = [], "", 0
    for found in _JOINT.finditer(hint):
        if found[1]:
            parts.append((joint, hint[start : found.start()]))
            joint, start = found[1], found.end()
    return [*parts, (joint, hint[start:])]
