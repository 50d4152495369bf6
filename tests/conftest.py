"""Fixtures for every test. tests/support/ holds what they are made of."""

import os
import socket
import sys
import traceback
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.download.rig")

from mock_hub import MockHub  # noqa: E402
from tests.support import environment, proxies, systems  # noqa: E402
from tests.support.cli import cli  # noqa: E402, F401
from tests.support.modelscope import modelscope, scope  # noqa: E402, F401
from tests.support.process import Command, find_script  # noqa: E402

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    # Busy machines are slow, and the environment's isolation need not be renewed for each example.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


# A test that uses one of these starts a new Python, or waits on another program.
SLOW_FIXTURES = {"fetchsafe", "hf", "http_proxy", "socks_proxy"}
PRIVILEGE_NOT_HELD = 1314


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_hub" in item.fixturenames:
            item.add_marker(pytest.mark.network)
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if "trio" in item.name.partition("[")[2]:
            item.add_marker(systems.not_under_wine("trio needs a Winsock call that Wine lacks"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that Windows refuses a symlink of its own. A refusal that escapes from fetchsafe is a failure."""
    try:
        return (yield)
    except OSError as error:
        calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if getattr(error, "winerror", None) == PRIVILEGE_NOT_HELD and "symlink_to" in calls:
            pytest.skip("symlinks cannot be made here")
        raise


@pytest.fixture(scope="session")
def dead_endpoint():
    """A loopback URL that refuses connections."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
        # Holding the port keeps other servers off it, but macOS then drops connections instead of refusing them.
        if sys.platform == "darwin":
            placeholder.close()
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, dead_endpoint):
    """An empty home folder, and an environment that knows nothing of the user's own."""
    folder = tmp_path_factory.mktemp("home")
    # Not the `monkeypatch` fixture: a test that calls its `undo` must stay isolated.
    with pytest.MonkeyPatch.context() as patch:
        environment.isolate(patch, folder, dead_endpoint)
        yield folder


@pytest.fixture
def cache(home):
    """Where the Hugging Face cache is. It does not exist yet."""
    return environment.cache_in(home)


@pytest.fixture
def folder(tmp_path):
    """Where a download goes. It does not exist yet."""
    return tmp_path / "model"


@pytest.fixture
def make_hub():
    """Starts another hub; takes the options of MockHub."""
    with ExitStack() as running:
        yield lambda **options: running.enter_context(MockHub(**options))


@pytest.fixture
def hub(request, home, make_hub):
    """A hub over HTTP, which is HF_ENDPOINT in this process and its children."""
    started = make_hub()
    with pytest.MonkeyPatch.context() as patch:
        if "real_hub" not in request.fixturenames:
            environment.point_at(patch, started.url)
        yield started


@pytest.fixture
def tls_hub(make_hub):
    """A hub over HTTPS with a private CA. Pass `env=tls_hub.env` to use and trust it."""
    return make_hub(tls=True)


@pytest.fixture
def real_hub(home):
    """Makes huggingface.co the endpoint, or skips the test. The cache stays isolated, and no token is sent."""
    with pytest.MonkeyPatch.context() as patch:
        environment.restore_network(patch)
        if problem := environment.real_hub_problem():
            pytest.skip(f"huggingface.co cannot be reached: {problem}")
        yield os.environ["HF_ENDPOINT"]


@pytest.fixture
def fetchsafe(hub, tmp_path):
    """Runs `python -m fetchsafe` against `hub`, in `tmp_path`. `fetchsafe.spawn(...)` does not wait."""
    with Command([sys.executable, "-m", "fetchsafe"], tmp_path) as command:
        yield command


@pytest.fixture
def hf(hub, tmp_path):
    """Runs the official client, as `fetchsafe` runs ours."""
    with Command([find_script("hf")], tmp_path) as command:
        yield command


@pytest.fixture
def http_proxy(tmp_path_factory):
    with proxies.tinyproxy(tmp_path_factory.mktemp("proxy")) as proxy:
        yield proxy


@pytest.fixture
def socks_proxy(tmp_path_factory):
    with proxies.microsocks(tmp_path_factory.mktemp("proxy")) as proxy:
        yield proxy
