"""Under `run`, a program keeps its streams, signals and exit code, and a failure is explained."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from mock_hub import TOKEN, faults
from tests.support.builders import random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import write_files
from tests.support.process import wait_until

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(os.name == "nt", reason="signals")


def test_streams_arguments_and_the_exit_code_are_the_programs(fetchsafe, bare_python):
    source = "import sys; print(sys.stdin.read(), sys.argv[1:]); sys.exit(7)"
    for separator in (["--"], []):
        result = fetchsafe("run", *separator, bare_python, "-c", source, "--json", "--", "-q", stdin="in")
        assert (result.code, result.stdout, result.stderr) == (7, "in ['--json', '--', '-q']\n", "")


def test_a_program_that_cannot_start_gives_a_shells_exit_code(fetchsafe):
    result = fetchsafe("run", "--", "no-such-program", "--json")
    assert (result.code, result.stdout) == (127, "")
    assert result.stderr.startswith("error: cannot run no-such-program")
    assert fetchsafe("run").code == 2


def test_another_sitecustomize_still_runs(run, tmp_path):
    write_files(tmp_path / "own", {"sitecustomize.py": "MARK = 'mine'"})
    source = "import sitecustomize, sys; print(sitecustomize.MARK, any('startup' in path for path in sys.path))"
    result = run(source, env={"PYTHONPATH": tmp_path / "own"})
    assert (result.stdout, result.stderr) == ("mine False\n", "")


@posix
def test_only_the_user_can_reach_the_channel_and_it_is_removed(run):
    source = "import os; f = os.path.dirname(os.environ['FETCHSAFE_RUN_ADDRESS']); print(os.stat(f).st_mode & 0o777, f)"
    mode, folder = run(source).stdout.split()
    assert (int(mode), os.path.exists(folder)) == (0o700, False)


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_reaches_the_program(run, name):
    child = run.spawn(
        f"import signal as s, sys, time; s.signal(s.{name}, lambda *_: sys.exit(9)); print(flush=True); time.sleep(99)"
    )
    wait_until(lambda: child.stdout)
    child.process.send_signal(getattr(signal, name))
    assert child.wait().code == 9


@posix
def test_we_die_of_the_signal_that_the_program_died_of(run):
    assert run("import os; os.kill(os.getpid(), 9)").code == -9


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_kill_9_ends_the_program_too(run, tmp_path):
    child = run.spawn("import os, time; print(os.getpid(), flush=True); time.sleep(99)", env={"TMPDIR": tmp_path})
    wait_until(lambda: child.stdout)
    program = psutil.Process(int(child.stdout))
    child.kill()

    def has_ended():
        try:
            return program.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.fixture
def broken(tmp_path):
    files = sharded_model()
    return write_files(tmp_path / "local", files | {shard_name(2): files[shard_name(2)][:-50]})


def test_a_failure_is_traced_to_a_local_folder(run, broken):
    result = run("open('local/config.json').read(); raise SystemExit(5)")
    assert result.code == 5
    assert f"The files are damaged: {shard_name(2)}" in result.stderr


def test_a_file_that_only_compiled_code_opened_is_found(run, broken):
    result = run(f"import safetensors\ndef load(p): safetensors.safe_open(p, 'np')\nload('local/' + {shard_name(2)!r})")
    assert f"damaged: {shard_name(2)}, 50 B short. The cause is not memory" in result.stderr


def test_after_a_failure_intact_files_are_said_to_be_intact(run, hub):
    hub.add_repo("org/model", sharded_model())
    result = run("import huggingface_hub as hub; hub.snapshot_download('org/model'); 1 / 0")
    assert result.code == 1
    assert "The files are intact" in result.stderr.splitlines()[-2]


def test_nothing_is_said_after_ctrl_c_or_without_a_model(run, broken, tmp_path):
    write_files(tmp_path, {"config.json": "{}"})
    assert "fetchsafe" not in run("open('local/config.json').read(); raise KeyboardInterrupt").stderr
    assert "fetchsafe:" not in run("import json; json.load(open('config.json')); json.loads('')").stderr


def test_data_under_a_name_like_weights_is_no_model(run, tmp_path):
    write_files(tmp_path, {"train.bin": b"\1\0" + random_bytes(5000), "paths.pth": "/some/where\n"})
    assert "fetchsafe" not in run("open('train.bin', 'rb'); open('paths.pth'); 1 / 0").stderr


def test_a_program_that_took_only_a_config_is_not_told_to_fetch_weights(run, hub):
    hub.add_repo("org/model", sharded_model())
    result = run("import huggingface_hub as hub; hub.hf_hub_download('org/model', 'config.json'); 1 / 0")
    assert "The files that are here match the originals" in result.stderr
    assert "will not help" not in result.stderr
    assert "hint" not in result.stderr


def test_a_download_that_failed_is_not_called_intact(run, hub):
    hub.add_repo("org/model", {"a.safetensors": safetensors_bytes(), "b.bin": random_bytes(5000)})
    hub.inject(faults.garble(), file="b.bin", method="GET")
    source = """
import huggingface_hub as hub
try:
    [hub.hf_hub_download("org/model", name) for name in ("a.safetensors", "b.bin")]
except OSError:
    raise SystemExit("no model")"""
    result = run(source)
    assert "intact" not in result.stderr
    assert "b.bin. No damage was found in the other files" in result.stderr


@pytest.mark.parametrize("handling", ["raise", "pass"])
def test_a_file_that_the_program_failed_to_get_is_named(run, hub, any_python, handling):
    hub.add_repo("org/model", {"a.json": b"{}", "b.json": b"[]"})
    source = f"""
import contextlib, functools, huggingface_hub
fetch = functools.partial(huggingface_hub.hf_hub_download, "org/model")
fetch("a.json")
for offline in (False, True):
    with contextlib.suppress(Exception):
        fetch("optional.json", local_files_only=offline)
try:
    fetch("b.json", local_files_only=True)
except OSError:
    {handling}
1 / 0"""
    result = run(source, python=any_python)
    assert "A request for b.json of org/model failed" in result.stderr, result
    assert "intact" not in result.stderr, result


def test_the_check_asks_only_where_the_program_asked(run, hub, make_hub):
    own = make_hub()
    own.add_repo("org/secret", sharded_model(), private=True)
    source = "import huggingface_hub as hub; hub.hf_hub_download('org/secret', 'config.json', local_dir='m', {}); 1 / 0"
    assert "The files are intact" in run(source.format(f"endpoint={own.url!r}, token={TOKEN!r}")).stderr
    own.log.clear()
    assert "the program failed; checked" in run(source.format("local_files_only=True")).stderr
    assert not [*hub.log.requests(), *own.log.requests()]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it arrives twice")
def test_a_signal_to_the_whole_group_arrives_once(bare_python):
    """`run` is stopped until the program has taken each signal, so that a second one could not merge with it."""
    source = """
import signal as s
s.pthread_sigmask(s.SIG_BLOCK, both := {s.SIGUSR1, s.SIGWINCH})
print(flush=True)
for _ in range(6):
    print(s.sigwait(both).name, flush=True)"""
    command = [sys.executable, "-m", "fetchsafe", "run", "--", bare_python, "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as child:
        try:
            child.stdout.readline()
            wait_until(lambda: len(psutil.Process(child.pid).children()) == 2)
            for send in (os.killpg, os.kill, os.killpg):
                if send is os.killpg:
                    child.send_signal(signal.SIGSTOP)
                send(child.pid, signal.SIGUSR1)
                assert child.stdout.readline() == "SIGUSR1\n"
                child.send_signal(signal.SIGCONT)
                child.send_signal(signal.SIGWINCH)
                assert child.stdout.readline() == "SIGWINCH\n"
        finally:
            child.kill()


def test_run_warns_if_no_python_loaded_the_hooks(fetchsafe, bare_python):
    result = fetchsafe("run", "--", bare_python, "-E", "-c", "pass")
    assert (result.code, result.stderr.startswith("fetchsafe: no download was protected")) == (0, True)
