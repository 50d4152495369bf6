"""Shell completion, generated from the parser."""

import argparse

import shtab

_COMPLETES_TO = {"DIR": shtab.DIRECTORY, "TARGET": shtab.FILE, "LOG": shtab.FILE, "MODEL": shtab.FILE}
_CHOICES = {"weights": ("auto", "safetensors", "pytorch", "onnx", "gguf"), "repo_type": ("model", "dataset", "space")}


def completion_script(parser: argparse.ArgumentParser, commands: list[argparse.ArgumentParser], shell: str) -> str:
    for action in (action for command in commands for action in command._actions):
        action.choices = _CHOICES.get(action.dest, action.choices)
        if completer := shtab.FILE if action.dest == "lock" else _COMPLETES_TO.get(str(action.metavar)):
            vars(action)["complete"] = completer
    return str(shtab.complete(parser, shell))
