"""Messages and help, as an 80-column terminal shows them. FETCHSAFE_TEST_REWRITE=1 rewrites snapshots/."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from fetchsafe import api
from fetchsafe.cli import reports, screen
from fetchsafe.cli.parser import build
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.report import Fleet, NodeResult
from fetchsafe.runtime import system
from mock_hub import faults
from tests.support import ollama
from tests.support.builders import MIB, random_bytes, shard_name, sharded_model
from tests.support.folders import write_files
from tests.support.origins import flip, overwrite

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the snapshots have POSIX paths and quoting")

SNAPSHOTS = Path(__file__).with_name("snapshots")
REWRITE = os.environ.get("FETCHSAFE_TEST_REWRITE")  # read before the tests isolate the environment
WIDTH = 80
FILES = sharded_model()
ONE, TWO, THREE = (shard_name(number) for number in (1, 2, 3))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 65900\n"
# Only a command or a path may be wider than the terminal: broken in two, it could not be pasted.
COMMAND = re.compile(r"(hint:)? +fetchsafe |set aside: | +/\S+$")


class Terminal:
    """Runs command lines, and keeps what they show."""

    def __init__(self, cli, steady, snapshot):
        self._cli, self._steady, self._snapshot = cli, steady, snapshot
        self._shown = []

    def __call__(self, line):
        ran = self._cli(*shlex.split(line))
        output = self._steady(ran.stderr + ran.stdout)
        assert [row for row in output.splitlines() if len(row) > WIDTH and not COMMAND.match(row)] == []
        self._shown.append(f"$ fetchsafe {self._steady(line)}\n{output}[exit {ran.code}]\n")

    def compare(self):
        shown = "\n".join(self._shown)
        if REWRITE:
            self._snapshot.write_text(shown, encoding="utf-8")
        assert shown == self._snapshot.read_text(encoding="utf-8")


@pytest.fixture
def terminal(request, cli, hub, home, tmp_path, monkeypatch):
    def steady(text):
        """Without what differs from run to run."""
        text = text.replace(str(tmp_path), "/data").replace(str(home), "/home/me").replace(sys.executable, "python")
        text = re.sub(r"127\.0\.0\.1:\d+", "server", text)
        text = re.sub(r"\.fetchsafe/aside/\.cache/huggingface/[\w-]+", "ASIDE", text)
        return re.sub(r"\b[0-9a-f]{40}\b|\b[0-9a-f]{64}\b|\b[0-9a-f]{8}\b", "0123abcd", text)

    printable = screen.printable
    monkeypatch.setattr(screen, "printable", lambda text: printable(steady(text)))  # before lines are wrapped
    monkeypatch.setattr(screen, "is_terminal", lambda _: True)
    monkeypatch.setattr(reports, "human_duration", lambda _: "0.1 s")
    monkeypatch.setenv("COLUMNS", str(WIDTH))
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    hub.add_repo("org/model", FILES)
    name = request.node.name.removeprefix("test_terminal_matches_snapshot_")
    return Terminal(cli, steady, SNAPSHOTS / f"{name}.txt")


def test_terminal_matches_snapshot_help(terminal):
    terminal("--help")
    for name in build()[1]:
        terminal(f"{name} --help")
    terminal.compare()


def test_terminal_matches_snapshot_lists(terminal, hub, tmp_path):
    hub.add_repo("org/other", {"a.txt": "a", "b.txt": "bb"})
    lines = ["org/model", "hf://org/other/a.txt notes/", "https://example.invalid/x.bin", "org/absent"]
    write_files(tmp_path, {"list.txt": "\n".join(lines), "clash.txt": "hf://org/other/a.txt x\nhf://org/other/b.txt x"})
    terminal("get org/model org/other --local-dir both --dry-run")
    terminal("get org/model org/other --local-dir both")
    terminal("get -i list.txt --local-dir models")
    terminal("get -i clash.txt")
    terminal.compare()


def test_terminal_matches_snapshot_mistakes(terminal, hub):
    hub.add_repo("org/gated", FILES, gated=True)
    for line in (
        "org/model",
        "get",
        "get org/model org/other",
        "get org/model config.json Qwen/Qwen2.5-7B",
        "get org/model onnx/model.onnx",
        "get org/model confg.json",
        "get org/model --include *.gguf",
        "get org/model:Q4_K_M",
        "get org/model --weights onnx",
        "get org/model --revision v9",
        "get org/model --limit-rate fast",
        "get org/model --offline",
        "get org/absent",
        "get org/gated",
        "get --lock absent.lock",
        "verify",
        "verify absent",
        "repair --repo org/model",
        "lock",
        "explain absent.log",
        "run",
    ):
        terminal(line)
    terminal.compare()


def test_terminal_matches_snapshot_download(terminal, hub, folder):
    terminal("get org/model --local-dir model --dry-run")
    terminal("get org/model --local-dir model")
    (folder / ONE).write_bytes(FILES[ONE][:30_000])
    (folder / "config.json").write_text('{"mine": true}')
    terminal("get org/model --local-dir model --dry-run")
    hub.add_repo("org/broken", {"model.safetensors": FILES[ONE][:-100]})
    terminal("get org/broken")
    terminal("verify org/broken")
    terminal.compare()


def test_terminal_matches_snapshot_damage(terminal, folder):
    write_files(folder, FILES | {ONE: FILES[ONE][:30_000], TWO: POINTER, "extra.safetensors": FILES[ONE]})
    flip(folder / THREE)
    terminal("verify model")
    terminal("verify model --repo org/model")
    terminal("repair model --repo org/model --dry-run")
    Path("error.log").write_text("SafetensorError: incomplete metadata, file not fully covered", encoding="utf-8")
    terminal("explain error.log --path model --repo org/model")
    flip(folder / THREE)
    terminal("repair model --repo org/model")
    terminal("verify model")
    terminal("verify model --quick")
    terminal("explain error.log --path model")
    terminal.compare()


def test_terminal_matches_snapshot_four_changed_bytes(terminal, hub, cli, folder):
    hub.add_repo("org/data", {"data.dat": random_bytes(3 * MIB)})
    cli("get", "org/data", "--local-dir", folder)
    overwrite(folder / "data.dat", MIB + 5, b"four")
    terminal("verify model")
    terminal.compare()


def test_terminal_matches_snapshot_not_checked(terminal, hub, folder):
    write_files(folder, FILES)
    terminal("verify model")
    terminal("verify model --repo org/model --offline")
    hub.add_repo("org/other", {"config.json": FILES["config.json"]})
    write_files(folder.parent, {"mine.safetensors": FILES[ONE]})
    terminal("verify mine.safetensors --repo org/other")
    terminal.compare()


def test_terminal_matches_snapshot_cache(terminal, cli, cache):
    terminal("audit")
    (cache / ".locks").mkdir(parents=True)
    (cache / "version.txt").write_text("1")
    terminal("audit")
    terminal(f"audit {cache}")
    terminal("clean")
    cli("get", "org/model")
    terminal("audit")
    repo = cache / "models--org--model"
    write_files(repo / "blobs", {"a" * 64: b"unused"})
    os.utime(repo / "blobs" / ("a" * 64), (0, 0))
    terminal("clean --orphans")
    next(repo.glob(f"snapshots/*/{ONE}")).resolve().unlink()
    terminal("audit")
    terminal.compare()


def test_terminal_matches_snapshot_other_registries(terminal, scope, cli, home, folder):
    scope.add_repo("org/model", FILES)
    cli("get", "modelscope://org/model", "--local-dir", folder)
    (folder / ONE).write_bytes(FILES[ONE] + b"more")
    flip(folder / TWO)
    terminal("verify model")
    root, weights = home / ".ollama" / "models", ollama.gguf()
    ollama.install(root, "registry.ollama.ai/library/tiny/latest", ollama.layers_of(weights))
    flip(ollama.blob_path(root, weights))
    terminal("audit --all --offline")
    terminal.compare()


def test_terminal_matches_snapshot_air_gap(terminal, tmp_path):
    write_files(tmp_path / "usb", {name: data for name, data in FILES.items() if name != TWO})
    terminal("get org/model --offline --mirror ./usb")
    terminal("lock org/model")
    terminal("get --lock fetchsafe.lock --offline --mirror ./usb")
    terminal.compare()


def test_terminal_matches_snapshot_run(terminal, cache, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    Path("load.py").write_text("import huggingface_hub as h; h.snapshot_download('org/model')", encoding="utf-8")
    terminal("run -- python load.py")
    next(cache.glob(f"*/snapshots/*/{ONE}")).resolve().write_bytes(FILES[ONE][:30_000])
    terminal("run -- python load.py")
    terminal.compare()


def test_terminal_matches_snapshot_fleet(terminal, monkeypatch):
    repo = ("sentence-transformers/all-MiniLM-L6-v2", "model", "c" * 40)
    rows = [
        NodeResult("a" * 8, "gpu-node-01", *repo, "verified", "/data/model", 91_600_000, 60_000_000),
        NodeResult("b" * 8, "gpu-node-02", *repo, "incomplete", None, 500, 0, "node-lost", "Ray lost this node"),
    ]

    def fleet(**_):
        error = FetchsafeError("1 node is not verified", "run the same command again")
        error.report = Fleet(nodes=rows, bytes_from_origin=91_600_000)
        raise error

    monkeypatch.setattr(api, "fleet", fleet)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    terminal(f"fleet {repo[0]}")
    terminal.compare()


def test_terminal_matches_snapshot_a_listed_folder_is_absent(terminal, tmp_path, monkeypatch):
    write_files(tmp_path, {"config.toml": f"folders = ['{tmp_path}/disk']".encode()})
    monkeypatch.setenv("FETCHSAFE_CONFIG", str(tmp_path / "config.toml"))
    terminal("audit --all")
    terminal.compare()


def test_terminal_matches_snapshot_extras(terminal, tmp_path, monkeypatch):
    find_spec = system.importlib.util.find_spec
    absent = {"aiohttp": None, "pip": True}
    monkeypatch.setattr(
        system.importlib.util, "find_spec", lambda name: absent[name] if name in absent else find_spec(name)
    )
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "python")
    terminal("serve")
    absent["pip"] = None
    terminal("serve")
    for mark in ("uv-receipt.toml", "pipx_metadata.json"):
        (tmp_path / mark).touch()
        terminal("serve")
    terminal.compare()


@pytest.mark.parametrize("kind", ["gated", "private"])
def test_a_mirror_that_wants_a_token_does_not_say_that_none_was_given(cli, hub, make_hub, monkeypatch, kind):
    hub.add_repo("org/model", FILES)
    mirror = make_hub()
    mirror.add_repo("org/model", FILES, **{kind: True})
    cli("lock", "org/model")
    hub.inject(faults.status(404))
    ran = cli("get", "--lock", "fetchsafe.lock", "--mirror", mirror.url, "--token", "hf_mine")
    assert "a mirror is never sent" in ran.stderr and "no token was given" not in ran.stderr


def test_terminal_matches_snapshot_list_and_update(terminal, hub):
    repos = {name: hub.add_repo(f"org/{name}", FILES) for name in ("edited", "gone", "moved", "pinned")}
    api.get("org/model")
    api.get("org/edited", local_dir="edited")
    api.get("org/gone")
    api.get("org/moved", weights="auto")
    api.get("org/pinned", revision=repos["pinned"].head)
    api.lock("org/moved")
    write_files("edited", {"config.json": "{}"})
    for repo in repos.values():
        repo.commit({ONE: sharded_model(seed=1)[ONE], "generation_config.json": "{}"})
    hub.delete_repo(repos["gone"])
    for line in ("list", "list --outdated", "update --dry-run", "update edited", "update org/moved", "lock --check"):
        terminal(line)
    terminal.compare()
