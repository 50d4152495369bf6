"""Every overwrite, adoption and removal passes the gate, and the gate wants a proof."""

import ast
import os
import sys
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.stores import disk, gate

SOURCE = Path(fetchsafe.__file__).parent
DESTRUCTIVE = {
    "os": {
        "unlink",
        "remove",
        "rename",
        "renames",
        "replace",
        "removedirs",
        "truncate",
        "ftruncate",
        "O_TRUNC",
        "system",
    },
    "shutil": {"move", "rmtree", "copy", "copy2", "copyfile", "copytree"},
}
DESTRUCTIVE_METHODS = {"unlink", "rename", "write_text", "write_bytes", "truncate"}
# Outside the gate, writing in place is for partials, journals and claims, which are new or have come through it.
ALLOWED = {
    "stores/gate.py": {"os.unlink", "os.rename", "os.replace", "shutil.move", "writable", ".truncate"},
    "stores/disk.py": {"os.ftruncate", "writable"},
    "stores/state/claims.py": {"writable"},
    "stores/state/partial.py": {"writable", ".truncate"},
}


def routes_in(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{a.name}" for a in node.names if a.name in DESTRUCTIVE.get(node.module, ()))
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            if node.attr in DESTRUCTIVE.get(owner, ()):
                yield f"{owner}.{node.attr}"
            elif node.attr in DESTRUCTIVE_METHODS:
                yield f".{node.attr}"
        elif isinstance(node, ast.Call):
            yield from (word.arg for word in node.keywords if word.arg == "writable")
            if ast.unparse(node.func).rpartition(".")[2] == "open" and ast.unparse(node.func) != "os.open":
                modes = [*node.args[-2:], *(word.value for word in node.keywords if word.arg == "mode")]
                if any(isinstance(m, ast.Constant) and str(m.value).strip("bt") in ("w", "w+", "r+") for m in modes):
                    yield "open for writing"


def test_only_the_gate_renames_removes_or_truncates():
    found = {
        path.relative_to(SOURCE).as_posix(): routes
        for path in SOURCE.rglob("*.py")
        if (routes := set(routes_in(path.read_bytes())))
    }
    assert found == ALLOWED


@pytest.mark.parametrize(
    "code",
    ["os.remove(p)", "from shutil import rmtree", "Path(p).unlink()", "open(p, 'wb')", "p.open(mode='r+b')"],
)
def test_the_source_search_finds_calls_that_bypass_the_gate(code):
    assert list(routes_in(code))


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"mine")
    return path


@pytest.mark.parametrize("proof", [None, gate.is_bookkeeping, gate.is_link, gate.is_own_partial, gate.can_be_adopted])
@pytest.mark.parametrize("how", [None, "replacement", "becomes"])
def test_without_a_proof_that_holds_nothing_happens(mine, tmp_path, proof, how):
    (tmp_path / "replacement").write_bytes(b"new")
    with pytest.raises(gate.Refused):
        gate.give_up(str(mine), proof, **{how: str(tmp_path / how)} if how else {})
    assert mine.read_bytes() == b"mine"


def test_a_proof_lapses_when_the_file_changes(mine, tmp_path):
    proof, aside = gate.Examined(disk.stat_of(str(mine)), "kept"), tmp_path / "aside"
    mine.write_bytes(b"edited")
    assert gate.give_up(str(mine), proof, aside=lambda: str(aside)) == str(aside)
    assert (mine.exists(), aside.read_bytes()) == (False, b"edited")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not tell writers from readers")
@pytest.mark.parametrize(("mode", "holds"), [("rb", True), ("ab", False), ("r+b", False)])
def test_a_file_with_a_writer_is_not_given_up(mine, mode, holds):
    os.utime(mine, (0, 0))
    with open(mine, mode):
        assert gate.can_be_adopted(str(mine)) == holds
        assert gate.Examined(disk.stat_of(str(mine)), "kept")(str(mine)) == holds
