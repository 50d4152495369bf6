"""The command line in this process, which is far quicker than a child."""

import json
import os
from dataclasses import dataclass

import pytest

from fetchsafe.cli.main import main
from tests.support.hints import assert_hints_fit


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(hub, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            code = leaving.code
        ran = Ran(code, *(text.replace(os.linesep, "\n") for text in capsys.readouterr()))
        assert_hints_fit(arguments, ran.stdout + ran.stderr)
        return ran

    return run
