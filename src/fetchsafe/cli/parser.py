"""The command line's grammar, and what follows from it: help, shell completion, and which flags a hint may name.

Each flag is defined once, so it means the same on every command.
"""

import argparse
import re
from functools import cache
from typing import Any, NoReturn

from fetchsafe.core.version import __version__
from fetchsafe.runtime import portable

_CHOICES = {"weights": ("auto", "safetensors", "pytorch", "onnx", "gguf"), "repo_type": ("model", "dataset", "space")}

_STAND_INS = {
    "--endpoint": ("HF_ENDPOINT",),
    "--offline": ("HF_HUB_OFFLINE",),
    "--token": ("--hf_token", "HF_TOKEN"),
    "--repo-type": ("--dataset",),
}
_QUOTED = r"""(?<!\S)(?:\$?'[^']*'(?:\\''[^']*')*|"[^"]*")"""
_FLAG = re.compile(rf"{_QUOTED}|(?<![^\s(])(--[a-z][\w-]*)")
_JOINT = re.compile(rf"{_QUOTED}|(; (?:or )?|,? or )")


class BadArguments(Exception):
    def __init__(self, message: str, program: str) -> None:
        super().__init__(message)
        self.program = program


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadArguments(message, self.prog)


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=26)
        self._action_max_length = 14  # before Python 3.13, argparse leaves too little room for the commands' names

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {action.metavar}" + ("..." if action.nargs in ("+", "*") else "")


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


def _value(name: str, text: str, **more: Any) -> dict[str, Any]:
    return {"metavar": name, "help": text, **more}


_FLAGS: dict[str, dict[str, Any]] = {
    "--revision": _value("REV", "branch, tag, commit or refs/pr/N (default: main)"),
    "--repo-type --type": _value("TYPE", "model (the default), dataset or space"),
    "--include": _value("GLOB", "only the files that match", nargs="+", action="extend"),
    "--exclude": _value("GLOB", "leave out the files that match", nargs="+", action="extend"),
    "--weights": _value("FORMAT", "one format: auto, safetensors, pytorch, onnx or gguf"),
    "--variant": _value("NAME", "one variant of the weights, such as fp16"),
    "--lock": _value("FILE", "the lock file to use"),
    "--repo": _value("REPO", "the repo that a folder came from, or a file's URL"),
    "--path": _value("MODEL", "the folder, file or cached repo, if the log lacks it"),
    "--input-file -i": _value("FILE", "a list of repos and URLs, or a ComfyUI workflow", action="append"),
    "--local-dir": _value("DIR", "save in this folder instead of the cache"),
    "--output": _value("PATH", "save a single file under this path"),
    "--cache-dir": _value("DIR", "the Hugging Face cache (default: the one hf uses)"),
    "--all": _switch("other apps' models too: Ollama's, LM Studio's and more"),
    "--quick": _switch("check only sizes and structure, not contents"),
    "--guess": {
        "action": "store_const",
        "const": True,
        "help": "look up folders' names on the Hub, to find their repos",
    },
    "--replace-changed": _switch("also replace files that are someone's work; keep a copy"),
    "--undo": _switch("put back what the last get or repair replaced"),
    "--update": _switch("lock each repo at its branch's latest commit"),
    "--check": _switch("change nothing, and fail if --update would move a pin"),
    "--outdated": _switch("ask the registries which models have new files"),
    "--force-download": _switch("fetch everything again"),
    "--dry-run": _switch("show what would be fetched, and change nothing"),
    "--set-aside": _switch("also remove the files that were set aside"),
    "--orphans": _switch("also remove cached files that no model uses"),
    "--old-revisions": _switch("remove cached snapshots that later ones have replaced"),
    "--duplicates": _switch("have identical files share their space, across apps"),
    "--hard-links": _switch("use hard links if need be: a write then changes all"),
    "--yes -y": _switch("do not ask first"),
    "--allow-broken-upstream": _switch("only warn if a file in the repo itself cannot load"),
    "--no-space-check": {
        "action": "store_false",
        "dest": "space_check",
        "help": "start even if the disk looks too small",
    },
    "--token": _value("TOKEN", "access token (default: HF_TOKEN, or your hf login)"),
    "--endpoint": _value("URL", "a server to trust in the Hub's place (HF_ENDPOINT)"),
    "--mirror": _value(
        "URL",
        "also fetch from this URL or folder; repeatable",
        action="append",
        dest="mirrors",
    ),
    "--offline": _switch("use no network (HF_HUB_OFFLINE)"),
    "--connections --max-workers": _value("N", "connections at once (default: adapts, up to 64)"),
    "--limit-rate": _value("RATE", "at most this many bytes a second, such as 5M"),
    "--retry-for": _value("TIME", "outlast an outage for 1h (default), 8h, 0, forever"),
    "--host": _value("HOST", "the address to listen on (default: 127.0.0.1)", default="127.0.0.1"),
    "--port": _value("N", "the port (default: 8090; 0 takes any that is free)", default=8090, type=int),
    "--key-file": _value("FILE", "a file with the keys that clients send as HF_TOKEN"),
    "--pull": _switch("fetch what the cache lacks when a client asks for it"),
    "--max-size": _value("SIZE", "remove pulled files to stay under this, such as 2TB"),
    "--allow": _value("PATTERN", "serve only these repos, such as 'org/*'", nargs="+", action="extend"),
    "--use-token-for": _value("PATTERN", "pull these repos with your token", nargs="+", action="extend"),
    "--open": _switch("let everyone who can connect read the whole cache"),
    "--tls-cert": _value("FILE", "a PEM certificate chain, to serve HTTPS"),
    "--tls-key": _value("FILE", "its private key, unless that is in the same file"),
    "--ray-address": _value("ADDRESS", "HOST:PORT of the Ray cluster's head node, or auto"),
    "--resource": _value("NAME", "only the nodes that have this Ray resource"),
    "--json": _switch("print one JSON document on stdout"),
    "--quiet -q": _switch("no progress and no summary"),
}
_BY_NAME = {names.split()[0]: names for names in _FLAGS}

_SELECT = "--revision --repo-type --include --exclude --weights --variant"
_ORIGIN = "--repo --revision --repo-type --guess"
_HUB = "--cache-dir --token --endpoint --offline"
_TRANSFER = "--mirror --connections --limit-rate --retry-for --no-space-check"

_EXIT_CODES = """\
exit codes:
  0 success                     3 could not finish, or could not check
  1 damaged files               4 a file in the repo itself cannot load
  2 wrong command or no match   130 interrupted"""
_PROGRAMS_EXIT_CODES = """\
exit codes:
  the program's own   126 it cannot be run   127 it is not found"""

# name: (usage, summary, flags, examples)
_COMMANDS = {
    "get": (
        "REPO [FILE... | REPO...]",
        "download, resume and verify a repo, and print where it is",
        f"--input-file {_SELECT} --local-dir --output --lock --force-download --dry-run --allow-broken-upstream "
        f"{_HUB} {_TRANSFER}",
        "get org/model --weights auto --local-dir model\nget org/model org/model-GGUF:Q4_K_M\n"
        "get https://huggingface.co/org/model/blob/main/config.json",
    ),
    "verify": (
        "TARGET...",
        "check a folder, a file, a folder of models or a cached repo",
        f"--quick --limit-rate {_ORIGIN} --lock {_HUB}",
        "verify ./model\nverify ./model --repo org/model\nverify --quick ./my-checkpoint\nverify org/model",
    ),
    "audit": (
        "[DIR]",
        "check the whole Hugging Face cache, or a folder of models",
        f"--all --quick --guess --limit-rate {_HUB}",
        "audit\naudit --all\naudit --quick --offline",
    ),
    "repair": (
        "[TARGET...]",
        "repair damaged files, in the whole cache if none are named",
        f"--all --dry-run --yes --replace-changed --undo {_ORIGIN} --lock {_HUB} {_TRANSFER}",
        "repair ./model\nrepair --dry-run\nrepair --all\nrepair --undo ./model",
    ),
    "list": (
        "[TARGET...]",
        "list the models on this machine, and running downloads",
        "--outdated --repo-type --cache-dir --token --endpoint",
        "list\nlist --outdated\nlist ./models --json",
    ),
    "update": (
        "[TARGET...]",
        "update models, those in the cache if none are named",
        f"--all --dry-run --yes --allow-broken-upstream --repo-type --cache-dir --token --endpoint {_TRANSFER}",
        "update --dry-run\nupdate org/model ./model\nupdate --all --yes",
    ),
    "explain": (
        "[LOG]",
        "say whether the files are why a model will not load",
        f"--path {_ORIGIN} {_HUB}",
        "explain error.log\nexplain --path ./model < error.log",
    ),
    "run": (
        "PROGRAM...",
        "run a program, and protect the downloads that it makes",
        "--mirror --connections --limit-rate --quiet",
        "run -- python train.py\nrun --limit-rate 20M -- vllm serve org/model",
    ),
    "lock": (
        "[REPO...]",
        "pin repos to exact versions, in fetchsafe.lock",
        f"--update --dry-run --check --lock {_SELECT} {_HUB}",
        "lock org/model --weights auto\nlock --update\nlock --check",
    ),
    "clean": (
        "[DIR]",
        "list what takes space for nothing, and offer to free it",
        f"--yes --set-aside --orphans --old-revisions --duplicates --hard-links {_HUB}",
        "clean\nclean --orphans\nclean --old-revisions --lock fetchsafe.lock\nclean --duplicates\n"
        "clean ./model --set-aside --yes",
    ),
    "serve": (
        "",
        "share the cache as a Hub that sends only verified files",
        "--cache-dir --host --port --key-file --open --tls-cert --tls-key --allow --lock --pull --max-size "
        "--use-token-for --endpoint --mirror --connections --limit-rate --retry-for",
        "serve\nserve --pull --max-size 2TB --host 0.0.0.0 --key-file keys\nserve --lock fetchsafe.lock",
    ),
    "fleet": (
        "[REPO...]",
        "put a verified copy of a repo on every node of a Ray cluster",
        # No --token: Ray keeps the command line of each job, and shows it.
        f"--ray-address --resource {_SELECT} --local-dir --lock --allow-broken-upstream "
        "--cache-dir --endpoint --offline --no-space-check",
        "fleet org/model --ray-address auto\nfleet --lock fetchsafe.lock --ray-address head:6379 --resource GPU",
    ),
    "hfd": (
        "REPO",
        "download with the options of hfd.sh",
        "--revision --local-dir --weights --variant --mirror --limit-rate --retry-for --allow-broken-upstream "
        "--no-space-check",
        "hfd org/model --exclude '*.bin' '*.h5' -x 8\nhfd org/data --dataset",
    ),
    "completion": (
        "SHELL",
        "print a script for shell completion",
        "",
        "completion bash > fetchsafe.bash",
    ),
}

_POSITIONALS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "get": [
        ("repo", _value("REPO", "org/name, org/name:QUANT, hf://... or a URL", nargs="?")),
        ("files", _value("FILE", "only these files or folders; or further repos", nargs="*")),
    ],
    "verify": [("target", _value("TARGET", "a folder, a file or a cached repo's id", nargs="*"))],
    "repair": [("target", _value("TARGET", "a folder, a file or a cached repo's id", nargs="*"))],
    "list": [("target", _value("TARGET", "a folder, a file or a cached repo's id", nargs="*"))],
    "update": [("target", _value("TARGET", "a folder, a file or a cached repo's id", nargs="*"))],
    "audit": [("folder", _value("DIR", "a folder to check instead of the cache", nargs="?"))],
    "explain": [("log", _value("LOG", "a file with the error (default: standard input)", nargs="?"))],
    "run": [("program", _value("PROGRAM", "the program and its arguments", nargs=argparse.REMAINDER))],
    "lock": [("repos", _value("REPO", "org/name, org/name:QUANT, hf://... or a URL", nargs="*"))],
    "fleet": [("repos", _value("REPO", "org/name, org/name:QUANT, hf://... or a URL", nargs="*"))],
    "clean": [
        ("folder", _value("DIR", "a download folder or Ollama's (default: the cache)", nargs="?")),
        ("--lock", _value("FILE", "keep the old revisions that it pins; repeatable", action="append")),
    ],
    "hfd": [
        ("repo", _value("REPO", "saved in ./NAME unless --local-dir is given")),
        ("--include", _value("PATTERN", "only the files with this anywhere in their path", nargs="*", action="extend")),
        (
            "--exclude",
            _value("PATTERN", "leave out such files, even if --include has them", nargs="*", action="extend"),
        ),
        ("--dataset", _switch("the repo is a dataset")),
        ("--hf_token", _value("TOKEN", "access token (default: HF_TOKEN, or your hf login)")),
        ("--hf_username", _value("NAME", "ignored: the token is enough")),
        ("--tool", _value("TOOL", "aria2c or wget; ignored, since neither is needed", choices=["aria2c", "wget"])),
        ("-x", _value("N", "the most connections to one file")),
        ("-j", _value("N", "at most j times x connections (x defaults to 4)")),
    ],
    "completion": [("shell", _value("SHELL", "bash, zsh or powershell", choices=["bash", "zsh", "powershell"]))],
}


def build() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(
        prog="fetchsafe",
        usage="fetchsafe COMMAND [options]",
        description="Resumable, verified downloads of Hugging Face repos.",
        epilog=_epilog("get org/model\nverify ./model\naudit\nget --help"),
        formatter_class=_Help,
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", prog="fetchsafe")
    commands = {}
    for name, (usage, summary, flags, examples) in _COMMANDS.items():
        is_wrapper = name == "run"  # the words after its options, stdout and the exit code are another program's
        words = ["[options] --", usage] if is_wrapper else [usage, "[options]"]
        commands[name] = command = subparsers.add_parser(
            name,
            help=summary,
            usage=" ".join(filter(None, ["fetchsafe", name, *words])),
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_epilog(examples, _PROGRAMS_EXIT_CODES if is_wrapper else _EXIT_CODES),
            formatter_class=_Help,
            allow_abbrev=False,
        )
        for argument, options in _POSITIONALS.get(name, []):
            command.add_argument(argument, **options)
        for flag in [*flags.split(), "--json", "--quiet"] if flags and not is_wrapper else flags.split():
            command.add_argument(*_BY_NAME[flag].split(), **_FLAGS[_BY_NAME[flag]])
    for each in (parser, commands["get"]):
        each.add_argument("--version", action="version", version=f"fetchsafe {__version__}", help="print the version")
    return parser, commands


def _epilog(examples: str, exit_codes: str = _EXIT_CODES) -> str:
    return "examples:\n" + "".join(f"  fetchsafe {line}\n" for line in examples.splitlines()) + "\n" + exit_codes


def finish_for_shell(command: Parser, options: dict[str, Any]) -> None:
    """Do to the parsed `options` what a POSIX shell has done already, and cmd or PowerShell has not."""
    for action in command._actions:
        if not (value := options.get(action.dest)):
            continue
        if action.metavar in ("GLOB", "PATTERN"):
            options[action.dest] = [portable.unquoted(pattern) for pattern in value]
        elif action.metavar == "TARGET":
            options[action.dest] = [path for word in value for path in portable.matching_paths(word)]
        elif action.metavar in ("DIR", "LOG") and isinstance(value, str) and not action.option_strings:
            options[action.dest], *others = portable.matching_paths(value)
            if others:
                command.error(f"{value} matches several paths, and one is needed")


def completion_script(parser: argparse.ArgumentParser, commands: list[argparse.ArgumentParser], shell: str) -> str:
    import shtab

    completers = {"DIR": shtab.DIRECTORY, "TARGET": shtab.FILE, "LOG": shtab.FILE, "MODEL": shtab.FILE}
    for action in (action for command in commands for action in command._actions):
        action.choices = _CHOICES.get(action.dest, action.choices)
        if completer := shtab.FILE if action.dest in ("lock", "input_file") else completers.get(str(action.metavar)):
            vars(action)["complete"] = completer
    return str(shtab.complete(parser, shell))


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
