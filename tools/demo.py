"""Draws docs/demo.svg from real commands on a real model, in an 80-column terminal. POSIX only."""

import io
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

COLUMNS = 80
STEPS = [
    "fetchsafe get sentence-transformers/all-MiniLM-L6-v2 \\\n    --weights auto --local-dir model > /dev/null",
    "truncate -s 80M model/model.safetensors",
    "echo '<html><title>Sign in</title></html>' > model/tokenizer.json",
    "fetchsafe verify model",
    "fetchsafe repair model",
]
_ERASED = re.compile(r"\x1b\[\?25l.*\x1b\[2K", re.DOTALL)
_WEB_FONTS = re.compile(r"\s*@font-face \{.*?\}", re.DOTALL)


def on_screen(command: str, folder: str) -> str:
    """What the command leaves in the terminal, once its progress display has gone."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    variables = os.environ | {"PATH": path, "HF_HOME": folder, "COLUMNS": str(COLUMNS), "TERM": "xterm-256color"}
    screen, terminal = os.openpty()
    with subprocess.Popen(command, shell=True, cwd=folder, env=variables, stdout=terminal, stderr=terminal):
        os.close(terminal)
        output = b""
        try:
            while piece := os.read(screen, 65536):
                output += piece
        except OSError:
            pass  # Linux's way of saying that the other end has closed
    os.close(screen)
    return _ERASED.sub("", output.decode("utf-8")).replace("\r\n", "\n")


def main() -> None:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    with tempfile.TemporaryDirectory() as folder:
        for command in STEPS:
            console.print(Text(f"$ {command}", "bold"))
            if output := on_screen(command, folder).rstrip():
                console.print(Text.from_ansi(output))
    print(console.export_text(clear=False))
    picture = _WEB_FONTS.sub("", console.export_svg(title="fetchsafe", unique_id="demo"))
    (Path(__file__).parent.parent / "docs/demo.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    if sys.platform == "win32":
        sys.exit(__doc__)
    main()
