"""A locale that is not UTF-8."""

import sys

import pytest

from tests.support.folders import assert_holds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names do not follow the locale"),
]

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
FILES = {"config.json": b"{}", "模型/notes.txt": "模型".encode()}
GET = "get", "org/model", "--local-dir", "out"


@pytest.mark.parametrize("command", [GET, ("get", "org/model"), ("verify", "out"), ("repair", "out"), ("audit",)])
def test_a_name_that_it_cannot_spell_gets_a_hint_that_works(hub, fetchsafe, tmp_path, command):
    hub.add_repo("org/model", FILES)
    assert fetchsafe(*GET).code == fetchsafe("get", "org/model").code == 0

    result = fetchsafe(*command, env=ASCII)

    assert result.code == 3 and "cannot spell the name" in result.stderr and "PYTHONUTF8=1" in result.stderr, result
    assert fetchsafe(*command, env=ASCII | {"PYTHONUTF8": "1"}).code == 0
    assert_holds(tmp_path / "out", FILES)
