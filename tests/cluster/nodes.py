"""Real Ray nodes on loopback, each with a home and a cache of its own. The benchmarks use them too."""

import contextlib
import os
import tempfile
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.cluster.namespaces import why_not_isolated
from tests.support import environment
from tests.support.builders import MIB

# A dead node is noticed in seconds. One that is merely slow still has the default time to answer.
_QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
# Starting a worker costs more than all that a test does with it.
_KEEP_WORKERS = {"num_workers_soft_limit": 4}
# By default they give way to every other process, and a busy machine starves them.
_FAIR_SHARE = {"worker_niceness": 0}


class _UsageSink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def keep_from_asking_clouds(home):
    """With this file in its home, Ray does not ask the metadata addresses which cloud it is on."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="ascii")


@dataclass
class Node:
    id: str
    home: Path
    handle: object


class Nodes:
    def __init__(self, cluster, folder, object_store):
        self._cluster, self.folder, self._object_store = cluster, folder, object_store
        self.live = []

    @property
    def address(self):
        return self._cluster.address

    def add(self, **resources):
        home = Path(tempfile.mkdtemp(prefix="node-", dir=self.folder))
        keep_from_asking_clouds(home)
        head = {"_system_config": _QUICK_TO_NOTICE | _KEEP_WORKERS | _FAIR_SHARE} if not self.live else {}
        with pytest.MonkeyPatch.context() as patch:
            environment.isolate(patch, home, "http://127.0.0.1:1")
            sizes = {"num_cpus": 1, "object_store_memory": self._object_store}
            handle = self._cluster.add_node(resources=resources, include_dashboard=False, **sizes, **head)
        self.live.append(Node(handle.node_id, home, handle))
        return self.live[-1]

    def kill(self, node):
        self.live.remove(node)
        self._cluster.remove_node(node.handle, allow_graceful=False)


@contextlib.contextmanager
def ray_nodes(object_store=100 * MIB):
    """An empty cluster. While it is open, this process and its children have the settings that keep Ray quiet."""
    if reason := why_not_isolated():
        raise RuntimeError(reason)
    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(HTTPServer(("127.0.0.1", 0), _UsageSink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        # Not under pytest's folder: the paths of Ray's sockets must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        keep_from_asking_clouds(folder)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        patch.setenv("HOME", str(folder))
        patch.setenv("RAY_TMPDIR", str(folder))
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())  # or the head would keep one in its own home
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{sink.server_port}")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        stack.callback(cluster.shutdown)
        yield Nodes(cluster, folder, object_store)
