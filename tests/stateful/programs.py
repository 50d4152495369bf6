"""The mock Hub and the programs that talk to it. They outlive a run, since starting them takes longer than one."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mock_hub import MockHub, faults
from mock_hub.ollama import OllamaRegistry
from tests.stateful import apps, repos
from tests.support.process import WITNESS_PYTHON

# Read now: each test's environment is cleared of our variables.
OLD_HF_PYTHON = os.environ.get("FETCHSAFE_TEST_OLD_PYTHON")

_HOUR = 3600  # fetchsafe does not wait so long, and gives up at once
_OUTAGES = {
    "limited": (faults.status(429, retry_after=_HOUR), None),
    "down": (faults.status(503, retry_after=_HOUR), None),
    "api limited": (faults.status(429, retry_after=_HOUR), ("revision", "tree")),
    "files limited": (faults.status(429, retry_after=_HOUR), "content"),
    "unreachable": (faults.hang_up(reset=True), None),
}


@dataclass
class Result:
    """How a command ended. `code` is the exit code, or "killed", and `requests` are the paths that the Hub was sent."""

    code: object
    stdout: str
    stderr: str
    requests: tuple = ()

    @cached_property
    def json(self):
        """Empty if none was printed."""
        with contextlib.suppress(ValueError):
            return json.loads(self.stdout)
        return {}


class _Worker:
    """worker.py, started when first asked, and again if it has died."""

    def __init__(self, python, env):
        self._command = [python, str(Path(__file__).with_name("worker.py"))]
        self._env = env
        self._process = None

    def ask(self, name, **options):
        """The answer, or the exit code of a worker that died."""
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(self._command, env=self._env, encoding="ascii", **pipes)
        print(json.dumps([name, options], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        return json.loads(line) if line else self.close()

    def close(self):
        process, self._process = self._process, None
        if process:
            process.communicate()
        return process and process.returncode


class Programs:
    """`product` is a folder that holds the fetchsafe package, to be run in place of the installed one."""

    def __init__(self, product=None):
        self.scratch = new_folder()
        self.root = self.scratch / "run"  # the same for all runs, since a process learns the cache's place only once
        self.hub = MockHub().start()
        self.repos = repos.publish(self.hub)
        self.registry = OllamaRegistry().start()
        for quant in repos.QUANTS:
            blobs = list(repos.layers_of(quant).values())
            self.registry.add_model(repos.GGUF_REPO, apps.tag_of(quant), apps.ollama_manifest(quant), blobs)
        (self.scratch / ".lmstudio-home-pointer").write_bytes(os.fsencode(self.root / apps.LM_STUDIO_HOME))
        env = _environment(self.scratch) | dict.fromkeys(("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"), self.hub.url)
        stores = {"HF_HOME": "hf", "OLLAMA_MODELS": apps.OLLAMA, "LLAMA_CACHE": apps.LLAMA_CPP}
        ours = env | {name: str(self.root / place) for name, place in stores.items()}
        ours |= {"PYTHONPATH": os.path.abspath(product)} if product else {}
        self._workers = {
            "fetchsafe": _Worker(sys.executable, ours),
            "fetchsafe apart": _Worker(sys.executable, ours),
            "hf": _Worker(WITNESS_PYTHON, env),
            "hf 0.x": _Worker(OLD_HF_PYTHON or WITNESS_PYTHON, env),
        }

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for worker in self._workers.values():
            worker.close()
        self.hub.stop()
        self.registry.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def hf(self, release, **options):
        """None, or why `snapshot_download` failed."""
        answer = self._workers[release].ask("hf", **options)
        assert not isinstance(answer, int), f"{release} cannot be run"
        return answer

    def fetchsafe(self, words, hub="up", **apart):
        """`apart` holds the options of worker.fetchsafe_apart."""
        for name in ("stdout", "stderr"):
            (self.scratch / name).write_bytes(b"")
            (self.scratch / name).chmod(0o666)
        command = {"words": words, "cwd": self.root, "output": self.scratch}
        for server in (self.hub, self.registry):
            server.log.clear()
            if hub != "up":
                fault, route = _OUTAGES[hub]
                server.inject(fault, route=route)
        if apart:
            modules = self._workers["fetchsafe"].ask("loaded_modules")
            code = self._workers["fetchsafe apart"].ask("fetchsafe_apart", modules=modules, **apart, **command)
        else:
            code = self._workers["fetchsafe"].ask("fetchsafe", **command)
        self.hub.heal()
        self.registry.heal()
        requests = tuple(record.target for record in self.hub.log.requests() if record.origin != "cdn")
        printed = [(self.scratch / name).read_text(encoding="utf-8") for name in ("stdout", "stderr")]
        return Result("killed" if code in (9, -9) and "die_at" in apart else code, *printed, requests)


def new_folder():
    """In memory where that can be had, since a run is mostly syncs. Other users may enter it."""
    folder = Path(tempfile.mkdtemp(prefix="stateful-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
    folder.chmod(0o755)
    return folder.resolve()


def _environment(home):
    foreign = ("HF_", "HUGGING", "TRANSFORMERS_", "FETCHSAFE_", "XDG_", "MODELSCOPE_")
    kept = {k: v for k, v in os.environ.items() if not (k.startswith(foreign) or k.upper().endswith("_PROXY"))}
    places = dict.fromkeys(
        ("HOME", "USERPROFILE", "HF_HOME", "LOCALAPPDATA", "WIN_PD_OVERRIDE_LOCAL_APPDATA"), str(home)
    )
    off = ("XET", "TELEMETRY", "UPDATE_CHECK", "PROGRESS_BARS")
    return kept | places | {"PYTHONHASHSEED": "0"} | {f"HF_HUB_DISABLE_{name}": "1" for name in off}
