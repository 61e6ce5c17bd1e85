"""The daemon's side of a child process: starting it, talking to it, and finding out how it ended."""

from __future__ import annotations

import contextlib
import enum
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from perfbpfd.base.children.connection import Connection
from perfbpfd.base.errors import Stopped

_SECONDS_BETWEEN_CHECKS, _LONGEST_PAUSE = 0.2, 3600
# A child that hangs in the kernel for longer is left for Python to collect later.
_SECONDS_TO_EXIT = 2
_PIPE_BYTES = 1 << 16
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS)


def python_command(statements: str) -> list[str]:
    """The command that runs these statements with this process's modules, and nothing from its environment."""
    folders = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
    options = ["-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
    return [sys.executable, *options, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {statements}", *folders]


class Ending(enum.Enum):
    """How a child has ended."""

    EXITED = enum.auto()
    # From outside, or by the kernel for want of memory. That says nothing about what it was working on.
    KILLED = enum.auto()
    OUT_OF_CPU_TIME = enum.auto()
    # By a fault of its own, or by sending what is no message.
    CRASHED = enum.auto()
    STALLED = enum.auto()


class ChildEnded(Exception):
    """A child has ended. The text follows the child's name in a sentence: "was killed by SIGKILL"."""

    def __init__(self, how: Ending, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.how = how
        # The exit status, or minus the signal. None if the daemon has ended it.
        self.status = status


def _diagnose(status: int) -> ChildEnded:
    if status >= 0:
        return ChildEnded(Ending.EXITED, f"ended with status {status}", status)
    if -status in (signal.SIGPROF, signal.SIGXCPU):
        return ChildEnded(Ending.OUT_OF_CPU_TIME, "ran out of CPU time", status)
    if -status == signal.SIGALRM:
        return ChildEnded(Ending.STALLED, "ran out of time", status)
    name = {known.value: known.name for known in signal.Signals}.get(-status, f"signal {-status}")
    return ChildEnded(Ending.CRASHED if -status in _FAULTS else Ending.KILLED, f"was killed by {name}", status)


class Child(Connection):
    """A child process, and the daemon's end of the socket that is its standard input and output.

    The daemon trusts nothing that a child sends. When a message is wrong, too large or late, the child is killed and
    the call raises ChildEnded, as it does when the child has died. Once `cancelled` is set, calls raise Stopped.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        patience: float,
        most_idle_seconds: float = math.inf,
        most_bytes: int = 64 << 20,
        cancelled: threading.Event | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Start it, or raise OSError. Each message may take `patience` seconds, and have `most_bytes`.

        A child that is waited for and neither uses nor wants a CPU for `most_idle_seconds` has stalled.
        Its standard error is read while a message is awaited. That goes to `on_stderr`, or else is kept in `stderr`.
        """
        self.stderr = bytearray()
        self._patience, self._most_bytes = patience, most_bytes
        self._most_idle_seconds = most_idle_seconds
        self._cancelled = cancelled or threading.Event()
        self._on_stderr = on_stderr or self._keep_stderr
        # For POLLIN and POLLOUT: how much longer the message that is on its way may keep the daemon waiting.
        self._seconds_left: dict[int, float] = {}
        self._ended: ChildEnded | None = None
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            super().__init__(undo.enter_context(ours))
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                bufsize=0,
                env=env,
                cwd=cwd,
                pass_fds=pass_fds,
                # So that a Ctrl-C meant for the daemon is not taken for a failure of the child.
                start_new_session=True,
            )
            undo.pop_all()
        assert self.process.stderr
        self._stderr_pipe = self.process.stderr
        os.set_blocking(self._stderr_pipe.fileno(), False)
        ours.setblocking(False)

    def _keep_stderr(self, piece: bytes) -> None:
        self.stderr += piece[: self._most_bytes - len(self.stderr)]

    def _read_stderr(self) -> None:
        piece = None if self._stderr_pipe.closed else self._stderr_pipe.read(_PIPE_BYTES)
        if piece:
            self._on_stderr(piece)
        elif piece is not None:
            self._stderr_pipe.close()

    def _cpu_time(self) -> int:
        """The nanoseconds for which the child's threads have run."""
        with contextlib.suppress(OSError):  # it has been collected
            # This is the id that clock_getcpuclockid(3) gives.
            return time.clock_gettime_ns(~self.process.pid << 3 | 2)
        return 0

    def _waits_for_a_cpu(self) -> bool:
        """Whether one of the child's threads is runnable, so that only the host's load holds it back."""
        with contextlib.suppress(OSError):  # it has ended
            statuses = Path(f"/proc/{self.process.pid}/task").glob("*/status")
            return any(b"\nState:\tR" in status.read_bytes() for status in statuses)
        return False

    def _wait(self, event: int) -> None:
        cpu_time, idle_seconds = 0, 0.0
        while not self._cancelled.is_set():
            poller = select.poll()
            poller.register(self.socket, event)
            if event == select.POLLIN and not self._stderr_pipe.closed:
                poller.register(self._stderr_pipe, event)
            has_deadline = self._seconds_left[event] < math.inf
            pause = _SECONDS_BETWEEN_CHECKS if has_deadline else min(self._most_idle_seconds / 2, _LONGEST_PAUSE)
            began, ready = time.monotonic(), dict(poller.poll(pause * 1000))
            if ready.keys() - {self.socket.fileno()}:
                self._read_stderr()
            # A time for which the daemon itself was stopped does not count against the child.
            waited = min(time.monotonic() - began, pause)
            self._seconds_left[event] -= waited
            if self._seconds_left[event] < 0:
                raise TimeoutError(f"did not answer within {self._patience:g} s")
            if self.socket.fileno() in ready:
                return
            before, cpu_time = cpu_time, self._cpu_time()
            idle_seconds = idle_seconds + waited if cpu_time == before else 0
            # It may have had its turn and gone back to sleep while its threads were looked at.
            if idle_seconds >= self._most_idle_seconds and not self._waits_for_a_cpu() and self._cpu_time() == cpu_time:
                raise TimeoutError(f"did nothing for {self._most_idle_seconds:g} s")
        raise ConnectionAbortedError

    def _read_piece(self, most: int) -> bytes:
        """The kernel drops any descriptors that come with it."""
        self._wait(select.POLLIN)
        self._seconds_left[select.POLLIN] = min(self._seconds_left[select.POLLIN], self._patience)
        return self.socket.recv(most)

    def _read_sizes(self) -> tuple[int, ...]:
        sizes = super()._read_sizes()
        if sum(sizes) > self._most_bytes:
            raise ValueError(f"more than {self._most_bytes} bytes")
        return sizes

    @contextlib.contextmanager
    def _transfer(self, event: int, patience: float) -> Iterator[None]:
        """Take a turn at sending or at receiving. If that fails, end the child and raise why."""
        try:
            with self._receiving if event == select.POLLIN else self._sending:
                if self.socket.fileno() < 0:
                    raise ConnectionAbortedError
                self._seconds_left[event] = patience
                yield
        except TimeoutError as error:
            raise self.give_up(Ending.STALLED, str(error)) from None
        except ValueError as error:
            raise self.give_up(Ending.CRASHED, f"sent what is no message: {error}") from None
        except ConnectionError:
            raise self._find_ending() from None

    def _find_ending(self) -> ChildEnded:
        """Why the child has closed its end. Raises Stopped, since whoever stops the daemon may have signalled it."""
        if self._cancelled.is_set():
            self.kill()
            raise Stopped
        try:
            self._ended = self._ended or _diagnose(self.process.wait(_SECONDS_TO_EXIT))
        except subprocess.TimeoutExpired:
            return self.give_up(Ending.STALLED, "stopped listening")
        self.kill()
        with self._receiving:
            self._read_stderr()
        return self._ended

    def send(self, message: object, trailer: bytes = b"") -> None:
        with self._transfer(select.POLLOUT, self._patience):
            super().send(message, trailer)

    def receive(self, kind: Any) -> Any:
        with self._transfer(select.POLLIN, self._patience):
            return super().receive(kind)

    def listen(self, kind: Any) -> Any:
        """Receive a message that may be long in coming: the time counts from its first byte. `kill` ends the wait."""
        with self._transfer(select.POLLIN, math.inf):
            return super().receive(kind)

    def run(self, text: bytes) -> tuple[bytes, ChildEnded]:
        """For a child that knows no messages: give it all its input, and return its output and how it ended."""
        output = bytearray()
        with self._transfer(select.POLLOUT, self._patience), contextlib.suppress(ConnectionError):
            self._write(text)
            self.socket.shutdown(socket.SHUT_WR)
        with self._transfer(select.POLLIN, self._patience), contextlib.suppress(ConnectionError):
            while piece := self._read_piece(_PIPE_BYTES):
                output += piece
                if len(output) > self._most_bytes:
                    raise ValueError(f"more than {self._most_bytes} bytes")
        return bytes(output), self._find_ending()

    def give_up(self, how: Ending, text: str) -> ChildEnded:
        """Kill the child for this cause, unless it has ended of another. Returns what calls raise from now on."""
        self._ended = self._ended or ChildEnded(how, text)
        self.kill()
        return self._ended

    def kill(self) -> None:
        """Kill the child and whatever it has started, and wake the threads that wait for it."""
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Kill the child, and release all that it held."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_EXIT)
        with self._sending, self._receiving:
            self.socket.close()
            self._stderr_pipe.close()
