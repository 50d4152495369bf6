"""Connects to a Ray cluster, which is never started here, and puts an actor on each of the chosen nodes."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fetchsafe.cluster.node import Node
from fetchsafe.core.errors import NetworkError, UsageError

_CONNECT_TIMEOUT = 10.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ADDRESS_HINT = "give --ray-address as HOST:PORT of the head node, or as auto on one of the cluster's nodes"


@dataclass(frozen=True)
class Member:
    """One node, and our actor on it."""

    id: str
    host: str
    object_store: int
    actor: Any


def on_node(node: str, *, or_elsewhere: bool = False) -> dict[str, Any]:
    """Ray's options for work that is bound by I/O, and must find room on a node whose CPUs are all spoken for."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=or_elsewhere)}


def checked_address(address: str | None) -> str:
    """The address of a running cluster. Ray would start one for `local`, and try a wrong address for minutes."""
    if ray.is_initialized():
        if address not in (None, "auto"):
            raise UsageError("this process is connected to a Ray cluster already", "leave out ray_address to use it")
        return "auto"
    if address == "auto" and (address := os.environ.get("RAY_ADDRESS") or "auto") == "auto":  # as Ray reads it
        return address
    try:
        parts = urlsplit("//" + (address or "").removeprefix("ray://"))
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (address and host and port):
        raise UsageError("name a Ray cluster that is running; fetchsafe starts none", _ADDRESS_HINT)
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT) as connection:
            if _is_web_server(connection):
                raise OSError("a web server does, such as Ray's dashboard")
    except (OSError, UnicodeError) as error:
        raise NetworkError(f"no Ray cluster answers at {host}:{port}: {error}", _ADDRESS_HINT) from None
    return address


def _is_web_server(connection: socket.socket) -> bool:
    """Ray speaks gRPC. Only an answer in HTTP/1 counts: with its TLS on, Ray hangs up."""
    with contextlib.suppress(OSError):
        connection.sendall(_HTTP2_GREETING)
        return connection.recv(16).startswith((b"HTTP/", b"<"))
    return False


@contextlib.contextmanager
def joined(address: str, resource: str | None) -> Iterator[list[Member]]:
    """`address` is from `checked_address`. A connection that the caller has made stays open."""
    with contextlib.ExitStack() as leaving:
        if not ray.is_initialized():
            leaving.callback(ray.shutdown)
            _connect(address)
        nodes = [
            node for node in ray.nodes() if node["Alive"] and (resource is None or node["Resources"].get(resource))
        ]
        if not nodes:
            raise UsageError(f"no live node has the resource {resource!r}", "see the cluster's resources: ray status")
        members, actors = [], ray.remote(Node)
        for node in nodes:
            actor = actors.options(**on_node(node["NodeID"])).remote()
            leaving.callback(ray.kill, actor)
            store = int(node["Resources"].get("object_store_memory", 0))
            members.append(Member(node["NodeID"], node["NodeManagerHostname"], store, actor))
        yield members


def _connect(address: str) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ImportError, RayError) as error:
        raise NetworkError(f"cannot join the Ray cluster: {error}", _ADDRESS_HINT) from None
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray sets its own
