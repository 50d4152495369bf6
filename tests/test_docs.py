"""The manual's examples run, its links lead somewhere, and its tables are complete."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.cli.parser import build
from tests.support import witness
from tests.support.builders import random_bytes, sharded_model
from tests.support.process import Command

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])
EMPTY_GGUF = b"GGUF\x03" + bytes(19)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def commands_in(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("fetchsafe ")]


@pytest.fixture
def examples(hub, scope):
    extras = {"tokenizer.json": "{}", "README.md": "A model.", "pytorch_model.bin": random_bytes(190_000)}
    repo = hub.add_repo("org/model", sharded_model() | extras)
    repo.tag("v1", repo.head)
    scope.add_repo("org/model", sharded_model())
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


def test_what_snapshot_download_does_offline(examples, cli, cache):
    assert cli("get", "org/model", "--include", "*.json").code == 0
    with pytest.raises(AssertionError, match="IncompleteSnapshotError"):
        witness.cached_snapshot(cache, "org/model")
    folder = witness.cached_snapshot(cache, "org/model", allow_patterns="*.json")
    assert cli("get", "org/model").code == 0
    assert witness.cached_snapshot(cache, "org/model") == folder


LOAD_DATASETS = """
import datasets, sys
for name in sys.argv[1:]:
    try:
        print(len(datasets.load_dataset(name, split="train")))
    except (OSError, ValueError):
        print("fails")
"""


def test_what_load_dataset_does_offline(hub, tmp_path):
    if not importlib.util.find_spec("datasets"):
        pytest.skip("datasets is not installed")
    files = {f"{name}.csv": "a\n1\n" for name in ("train-0", "train-1", "test-0")}
    splits = "".join(f"  - {{split: {name}, path: '{name}-*'}}\n" for name in ("train", "test"))
    files["README.md"] = f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n"
    paths = []
    for name, left_out in (("whole", ()), ("part", ["train-1.csv"]), ("no-split", ["test-0.csv"])):
        hub.add_repo(f"org/{name}", files | {"README.md": files["README.md"] + name}, type="dataset")
        paths.append(fetchsafe.get(f"datasets/org/{name}", exclude=left_out).path)
    with Command([sys.executable, "-c", LOAD_DATASETS], tmp_path) as load:
        result = load("org/whole", *paths, env={"HF_HUB_OFFLINE": 1, "HF_UPDATE_DOWNLOAD_COUNTS": 0})
    assert result.stdout.split() == ["fails", "2", "1", "fails"], result


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), (path, anchor)


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_readme_lists_every_page_and_command(name):
    readme = text_of(ROOT / name)
    assert [command for command in build()[1] if f"`{command}`" not in readme] == []
    assert [page for page in ROOT.glob("docs/**/*.md") if page.relative_to(ROOT).as_posix() not in readme] == []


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
    assert sorted(kind for kind in kinds if f"`{kind}`" not in text_of(ROOT / "docs/output.md")) == []


def test_the_architecture_names_only_modules_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text_of(ROOT / "docs/architecture.md"))) - {"src/fetchsafe/"}
    paths = [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in ROOT.glob("[std]*/**/*")]
    paths += ["/tests/", "/docs/"]
    assert sorted(n for n in named if "NAME" not in n and not any(p.endswith(f"/{n}") for p in paths)) == []
