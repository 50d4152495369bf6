"""python -m tests.cluster.namespaces COMMAND…: runs it with loopback alone, where no process can outlive it.

Ray calls cloud metadata addresses and its makers even with its statistics off, so it is started nowhere else. Where
such namespaces cannot be made, the command runs as it is, and `why_not_isolated` tells it not to start Ray.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys

_OUTSIDE = "TEST_OUTER_NAMESPACES"
_KINDS = ("net", "pid", "mnt")
_UNSHARE = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_FLAGS, _UP = 0x8914, 1


def _namespaces():
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in _KINDS]


def why_not_isolated():
    """None inside namespaces that `main` has made."""
    outside = os.environ.get(_OUTSIDE)
    if not outside:
        return "Ray runs only under `python -m tests.cluster.namespaces`, on a Linux that lets it make namespaces"
    if set(outside.split()) & set(_namespaces()) or [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "the namespaces are not our own, or have more than loopback"
    return None


def _unshare():
    """The command that makes them here, if any does."""
    for user in ([], ["--map-root-user"]) if shutil.which("unshare") else ():
        if subprocess.run(["unshare", *user, *_UNSHARE, "true"], capture_output=True).returncode == 0:
            return ["unshare", *user, *_UNSHARE]
    return None


def _be_first_process(command):
    """Brings loopback up and collects orphans. When this returns, the kernel ends all that is left."""
    import fcntl

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
    child = subprocess.Popen(command)
    while (ended := os.wait())[0] != child.pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


def main(command):
    if os.getpid() == 1 and not why_not_isolated():
        return _be_first_process(command)
    if not (unshare := _unshare()):
        return subprocess.call(command)
    variables = os.environ | {_OUTSIDE: " ".join(_namespaces())}
    return subprocess.call([*unshare, sys.executable, __file__, *command], env=variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
