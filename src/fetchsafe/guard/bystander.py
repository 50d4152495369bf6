"""Tells a signal that went to our whole process group or job from one that went to us alone. For Linux."""

import contextlib
import re
import subprocess
import time

_LOOKS, _GAP = 10, 0.01  # systemd and Slurm signal a job's processes one after another


class Bystander:
    """An idle process beside the program. It inherits our blocked signals, so any that it is sent stay pending."""

    def __init__(self) -> None:
        self._process = _idle_process()

    def has_received(self, number: int) -> bool:
        """Since the last time that this was true. False if that cannot be told."""
        for _ in range(_LOOKS if self._process else 0):
            if self._pending() >> (number - 1) & 1:
                fresh = _idle_process()
                self.close()
                self._process = fresh
                return True
            time.sleep(_GAP)
        return False

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _pending(self) -> int:
        assert self._process
        with contextlib.suppress(OSError), open(f"/proc/{self._process.pid}/status", "rb") as status:
            if found := re.search(rb"^ShdPnd:\s*([0-9a-f]+)", status.read(), re.MULTILINE):
                return int(found[1], 16)
        return 0


def _idle_process() -> "subprocess.Popen[bytes] | None":
    """It ends with us, when its input closes. Under our own name, it would share a `pkill fetchsafe`."""
    with contextlib.suppress(OSError):
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return None
