"""The manual's examples run, its links lead somewhere, and its tables are complete."""

import re
import shlex
from pathlib import Path

import pytest

from fetchsafe.cli.parser import build
from tests.support.builders import random_bytes, sharded_model

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
EMPTY_GGUF = b"GGUF\x03" + bytes(19)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def commands_in(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("fetchsafe ")]


@pytest.fixture
def examples(hub):
    extras = {"tokenizer.json": "{}", "README.md": "A model.", "pytorch_model.bin": random_bytes(190_000)}
    repo = hub.add_repo("org/model", sharded_model() | extras)
    repo.tag("v1", repo.head)
    hub.add_repo("org/model-GGUF", {f"model-{quant}.gguf": EMPTY_GGUF for quant in ("Q4_K_M", "Q8_0")})
    hub.add_repo("org/data", {"train.csv": "a,b\n1,2\n", "README.md": "Data."}, type="dataset")


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_the_commands_succeed(examples, cli, page):
    for line in commands_in(page):
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, (line, result)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(examples, hub, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), {})
    assert hub.log.requests()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text_of(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in text_of(ROOT / "README.md")
    ] == []


def test_every_flag_is_in_the_manual():
    manual = "".join(map(text_of, PAGES))
    flags = {
        action.option_strings[0]
        for parser in build()[1].values()
        for action in parser._actions
        if action.option_strings
    }
    assert sorted(flag for flag in flags - {"-h"} if flag not in manual) == []


def test_every_finding_kind_in_the_source_is_in_the_manual():
    source = "".join(map(text_of, ROOT.glob("src/**/*.py")))
    kinds = set(re.findall(r'\b(?:Problem|Fault|denied|absent)\(\s*"([a-z-]+)"', source))
    assert len(kinds) > 30
    assert sorted(kind for kind in kinds if f"`{kind}`" not in text_of(ROOT / "docs/findings.md")) == []
