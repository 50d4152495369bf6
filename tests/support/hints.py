"""Holds every hint that a test provokes to one rule: each flag in it is one that its command takes."""

import os
import re
import shlex
from functools import cache

from fetchsafe.cli.parser import build

_OTHER_PROGRAMS = ("pip", "pipx", "uv", "hf", "git", "ollama", "llama-gguf-split")
_OF_LLAMA_CPP = ("--model", "--mmproj")


def words_of(command):
    """A suggested command, split as this system's shell does."""
    if os.name != "nt":
        return shlex.split(command)
    return [word.strip('"') for word in shlex.split(command, posix=False)]


@cache
def flags_by_command():
    return {
        name: set(re.findall(r"(?<![\w-])--[\w-]+", parser.format_help().partition("examples:")[0]))
        for name, parser in build()[1].items()
    }


def stray_flags(hint, command):
    """A flag is of the last command that the hint names before it, or else of `command`. None stands for any."""
    taken = flags_by_command()
    verbs, strays = "|".join(taken), []
    signs = rf"fetchsafe ({verbs})\b|the ({verbs}) command|: ({verbs}) it\b|\b({'|'.join(_OTHER_PROGRAMS)}) "
    for *named, flag in re.findall(rf"(?<!\S)'[^']*'|{signs}|(?<![^\s(])(--[a-z][\w-]*)", hint):
        command = next(filter(None, named), command)
        known = taken[command] if command in taken else set().union(*taken.values())
        if flag and command not in _OTHER_PROGRAMS and flag not in (*known, *_OF_LLAMA_CPP):
            strays.append(flag)
    return strays


def assert_hints_fit(arguments, output):
    __tracebackhide__ = True
    command = next((str(word) for word in arguments if str(word) in flags_by_command()), None)
    for hint in re.findall(r"^(?:fetchsafe: )?hint: (.*)", output, re.MULTILINE):
        assert not stray_flags(hint, command), f"{command} does not take {stray_flags(hint, command)}: {hint}"
