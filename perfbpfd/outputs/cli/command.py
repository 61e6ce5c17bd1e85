"""The command after `--`, which `profile` runs."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from perfbpfd.base.errors import HostError
from perfbpfd.kernel import ptrace

if TYPE_CHECKING:
    from perfbpfd.outputs.cli.command_cgroup import CommandCgroup

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_EXIT_NOT_RUN = 127
# In seconds. /proc gives a process's CPU time in two parts, each rounded down to a hundredth.
_CPU_TIME_ERROR = 0.03


def _given_environment() -> dict[bytes, bytes]:
    """The environment with which this process began. Python adds LC_CTYPE to its own under the C locale."""
    entries = (entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def _wait_and_exec(arguments: Sequence[str], go: int, failure: int) -> NoReturn:
    """In the child: run the program once a byte arrives at `go`. If that fails, write the reason to `failure`."""
    try:
        for number in signal.valid_signals():
            if number in _IGNORED_BY_PYTHON or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        if os.read(go, 1):
            os.execvpe(arguments[0], list(arguments), _given_environment())
    except OSError as error:
        os.write(failure, str(error.strerror).encode())
    finally:
        os._exit(_EXIT_NOT_RUN)


class Command:
    """A child that runs a program at `start`, with this process's terminal, descriptors and environment.

    Make it before any probe runs, since probes start threads and raise this process's limits.
    With a cgroup, the child joins that after its `exec`, so nothing that it did as a copy of perfbpfd counts.
    """

    def __init__(self, arguments: Sequence[str], cgroup: CommandCgroup | None) -> None:
        self.name = arguments[0]
        self._cgroup = cgroup
        self._status: int | None = None
        # It or a child has run in another cgroup, where it does not count. `systemd-run --scope` moves itself.
        self.has_left_cgroup = False
        # The CPU time that it had used when it joined the cgroup, once it has.
        self._cpu_seconds_at_joining: float | None = None
        (go, self._go), (self._failure, failure) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(self._go)
            _wait_and_exec(arguments, go, failure)
        # If this signal were ignored, the kernel would not keep the child's status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(go)
        os.close(failure)
        self._has_started = False

    def start(self) -> None:
        """Raises HostError if the program cannot be run, or not in its cgroup."""
        try:
            if self._cgroup:
                self._start_in(self._cgroup)
            else:
                os.write(self._go, b"!")
        except OSError as error:
            remedy = "run perfbpfd where it may use ptrace, outside any tracer; or give --all to count every process"
            raise HostError(f"cannot follow {self.name} from its start: {error.strerror}", remedy) from None
        self._has_started = True
        if reason := os.read(self._failure, 1024):
            raise HostError(f"cannot run {self.name}: {reason.decode()}")

    def _start_in(self, cgroup: CommandCgroup) -> None:
        ptrace.seize(self._pid)
        os.write(self._go, b"!")
        if ptrace.wait_for_exec(self._pid):
            cgroup.add(self._pid)
            times = psutil.Process(self._pid).cpu_times()
            self._cpu_seconds_at_joining = times.user + times.system
            ptrace.detach(self._pid)

    def status(self) -> int | None:
        """Its exit status, or the negative number of the signal that has ended it. None while it runs."""
        has_joined = self._cpu_seconds_at_joining is not None
        if self._status is None and self._cgroup and has_joined and not self._cgroup.has(self._pid):
            self.has_left_cgroup = True
        self._reap(os.WNOHANG)
        return self._status

    def _reap(self, options: int) -> None:
        while self._status is None:
            pid, status, usage = os.wait4(self._pid, options)
            if not pid:
                return
            if not os.WIFSTOPPED(status):
                self._status = os.waitstatus_to_exitcode(status)
                self.has_left_cgroup |= self._has_run_elsewhere(usage.ru_utime + usage.ru_stime)

    def _has_run_elsewhere(self, cpu_seconds: float) -> bool:
        """Whether the cgroup lacks some of this CPU time, which is the command's and that of its reaped children."""
        if self._cgroup is None or self._cpu_seconds_at_joining is None:
            return False
        return cpu_seconds - self._cpu_seconds_at_joining > self._cgroup.cpu_seconds() + _CPU_TIME_ERROR

    def stop(self) -> None:
        """If it still runs, ask it and its children to end, and wait for it until the user presses Ctrl-C."""
        if self.status() is not None:
            return
        # It may have children even if `start` was interrupted.
        terminated = self._cgroup.terminate_all() if self._cgroup else set()
        if not self._has_started:
            os.kill(self._pid, signal.SIGKILL)
        elif self._pid not in terminated:
            os.kill(self._pid, signal.SIGTERM)
        with contextlib.suppress(KeyboardInterrupt):
            self._reap(0)

    def close(self) -> None:
        self.stop()
        os.close(self._go)
        os.close(self._failure)
