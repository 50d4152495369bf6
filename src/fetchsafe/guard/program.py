"""Starts a program and waits for it, so that signals and the exit code pass as if we were not in between."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from fetchsafe.runtime import portable

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH", "SIGBREAK")
_STOPPING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")
_PR_SET_PDEATHSIG = 1
_LOOKS, _GAP = 10, 0.01  # systemd and Slurm signal a job's processes one after another


def _numbers(names: Sequence[str]) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


class Program:
    """A running program. Start it before any thread, and from the main one. Raises OSError if it cannot start."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.was_told_to_stop = False
        self._signals = {number for number in _numbers(_PASSED_ON) if signal.getsignal(number) != signal.SIG_IGN}
        if sys.platform == "linux":
            import ctypes

            prctl = ctypes.CDLL(None).prctl
            # Blocked in every thread, they wait for `wait`, which can tell who sent them.
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._signals, signal.SIGCHLD})

            def prepare() -> None:
                prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # kill -9 is the one signal that cannot be passed on
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

            try:
                self._child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
            except OSError:
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                raise
            self._bystander = Bystander()
        else:
            found = shutil.which(command[0]) or command[0]  # Windows would not find a .bat or a .cmd
            self._child = subprocess.Popen([found, *command[1:]], env=environment, close_fds=False)

    def wait(self) -> int:
        """The exit code, or minus the signal that ended it. Signals to our whole group reach it without us."""
        if sys.platform == "linux":
            awaited = {*self._signals, signal.SIGCHLD}
            while True:
                has_ended = self._child.poll() is not None
                if received := signal.sigtimedwait(awaited, 0 if has_ended else 1):
                    if received.si_signo != signal.SIGCHLD:
                        self._pass_on(
                            received.si_signo,
                            is_delivered=self._program_has_received(received.si_signo, received.si_code > 0),
                        )
                elif has_ended:
                    self._bystander.close()
                    signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                    return self._child.returncode
        else:
            earlier = {number: signal.signal(number, self._on_signal) for number in self._signals}
            try:
                return self._child.wait()
            finally:
                for number, handler in earlier.items():
                    signal.signal(number, handler)

    if sys.platform == "linux":

        def _program_has_received(self, number: int, is_from_kernel: bool) -> bool:
            """Whether the program was sent this signal too. To many programs, a second one means: stop at once."""
            is_to_all = self._bystander.has_received(number)
            if is_from_kernel:  # a hang-up goes to the session's leader alone, which may be us
                return not (number == signal.SIGHUP and os.getsid(0) == os.getpid())
            with contextlib.suppress(OSError):
                return is_to_all and os.getpgid(self._child.pid) == os.getpgrp()
            return False

    def _on_signal(self, number: int, _: object) -> None:
        is_from_keys = number in _numbers(("SIGINT", "SIGQUIT", "SIGWINCH"))
        self._pass_on(number, is_delivered=sys.platform == "win32" or (is_from_keys and _is_in_foreground()))

    def _pass_on(self, number: int, *, is_delivered: bool) -> None:
        self.was_told_to_stop |= number in _numbers(_STOPPING)
        if number in self._signals and not is_delivered:
            self._child.send_signal(number)


def _is_in_foreground() -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def end_like(code: int) -> int:
    """Dies of the signal that the program died of, since a shell tells that from an exit code."""
    if code < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        return 128 - code
    return portable.exit_status(code)


class Bystander:
    """Tells a signal that went to our whole process group or job from one that went to us alone. For Linux.

    It is an idle process beside the program. It inherits our blocked signals, so any that it is sent stay pending.
    """

    def __init__(self) -> None:
        self._process = _idle_process()

    def has_received(self, number: int) -> bool:
        """Whether the signal has arrived since this last returned True. False if that cannot be told."""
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
    """Start `cat`, which ends when we do. A process with our name would also get signals sent to us by name."""
    with contextlib.suppress(OSError):
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return None
