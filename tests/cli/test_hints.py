"""Every flag in a hint is one that its command takes. The `cli` and `fetchsafe` fixtures check what they print."""

import ast
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.cli.parser import fitted_hint
from tests.support.hints import flags_by_command, stray_flags


def texts_with_flags():
    """Every sentence of the source that holds a flag, with X for what is filled in."""
    for path in Path(fetchsafe.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            if isinstance(node, ast.JoinedStr | ast.Constant) and id(node) not in skipped and path.name != "parser.py":
                parts = node.values if isinstance(node, ast.JoinedStr) else [node]
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "X" for part in parts)
                if " --" in f" {text}" and " " in text:
                    yield text


@pytest.fixture(scope="module")
def texts():
    found = sorted(set(texts_with_flags()))
    assert len(found) > 50
    return found


def test_the_rule_notices_a_stray_flag():
    assert stray_flags("add --dry-run, or run fetchsafe verify x --mirror y --quick", "hfd") == [
        "--dry-run",
        "--mirror",
    ]


def test_the_source_names_only_flags_that_exist_and_that_a_named_command_takes(texts):
    assert {text: strays for text in texts if (strays := stray_flags(text, None))} == {}


@pytest.mark.parametrize("command", flags_by_command())
def test_whichever_error_a_command_meets_its_hint_fits(texts, command):
    fitted = [fitted_hint(text, command) for text in texts]
    assert {hint: strays for hint in fitted if (strays := stray_flags(hint, command))} == {}
    assert [text for text in texts if not stray_flags(text, command) and text not in fitted] == []


@pytest.mark.parametrize(
    ("hint", "command", "fitted"),
    [
        ("check the name and --repo-type", "hfd", "check the name and --dataset"),
        ("check --endpoint and HF_ENDPOINT", "hfd", "check HF_ENDPOINT"),
        ("make it readable; --force-download sets it aside", "hfd", "make it readable"),
        ("see your plan, or use --mirror", "lock", "see your plan"),
        ("use another disk, or leave it out with --exclude 'a; b or c'", "repair", "use another disk"),
        ("did you mean 'a --lock b'?", "hfd", "did you mean 'a --lock b'?"),
        ("try --mirror", "lock", "fetchsafe lock --help"),
    ],
)
def test_advice_that_cannot_be_followed_is_translated_or_left_out(hint, command, fitted):
    assert fitted_hint(hint, command) == fitted


def test_hfd_is_told_its_own_flags(cli):
    assert "--dataset" in cli("hfd", "org/absent").stderr
