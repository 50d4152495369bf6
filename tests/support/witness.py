"""The official library as the witness interpreter has it: ours may have one as old as we declare."""

import atexit
import json
import os
import subprocess
from functools import cache

from tests.support.process import WITNESS_PYTHON

_SERVE = """
import json, sys, traceback
import huggingface_hub
from huggingface_hub import scan_cache_dir, snapshot_download
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

def is_valid_id(text):
    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True

def filtered(names, **patterns):
    return list(filter_repo_objects(names, **patterns))

def cache_warnings(cache):
    return [str(warning) for warning in scan_cache_dir(cache).warnings]

answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    name, args, options = json.loads(line)
    try:
        answer = [globals()[name](*args, **options), None]
    except Exception:
        answer = [None, traceback.format_exc()]
    # Wine's server spins for as long as a socket that the other side has closed stays open.
    getattr(huggingface_hub, "close_session", lambda: None)()
    print(json.dumps(answer), file=answers, flush=True)
"""


@cache
def _child():
    """One for all tests, since a property test asks hundreds of times. Its environment is that of the first."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([WITNESS_PYTHON, "-c", _SERVE], encoding="ascii", **pipes)
    atexit.register(child.communicate)
    return child


def _call(name, *args, **options):
    child = _child()
    print(json.dumps([name, args, options], default=str), file=child.stdin, flush=True)
    line = child.stdout.readline()
    assert line, f"{WITNESS_PYTHON} cannot run huggingface_hub"
    value, error = json.loads(line)
    assert error is None, error
    return value


def is_valid_id(text):
    return _call("is_valid_id", text)


def filtered(names, **patterns):
    return _call("filtered", names, **patterns)


def cache_warnings(cache):
    return set(_call("cache_warnings", cache))


def cached_snapshot(cache, repo_id, **options):
    return _call("snapshot_download", repo_id, cache_dir=cache, local_files_only=True, **options)


def download(hub, repo, folder, **options):
    """Into the test's cache, if `folder` is None."""
    places = {"local_dir": folder and folder.absolute(), "cache_dir": os.environ["HF_HUB_CACHE"]}
    _call("snapshot_download", repo.id, repo_type=repo.type, endpoint=hub.url, **places, **options)
