"""The daemon's side of the child process that reads binaries."""

from __future__ import annotations

import contextlib
import errno
import pickle
import select
import signal
import subprocess
import time
import weakref
from typing import Any, ClassVar, cast

from perfbpfd.base.children.process import python_command
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import Functions, Location, Needs, UsdtNote
from perfbpfd.host.reading import os_error, unreadable

# The child limits its own CPU time. This is for a file on a mount that hangs.
_PATIENCE = 120
# How long a file that has cost a child its life is refused without another try.
_SECONDS_REFUSED = 600


def _end(child: subprocess.Popen[bytes]) -> None:
    """Kill the child and close its pipes. One that hangs in the kernel is left for Python to collect later."""
    assert child.stdin and child.stdout
    child.kill()
    with contextlib.suppress(OSError):
        child.stdin.close()
    child.stdout.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(1)


class Reader:
    """Starts the child when there is a question for it, and remembers the answers."""

    # By a copy's identity: until when it is refused, and why. Each planning would otherwise wait for it again.
    _refused: ClassVar[dict[str, tuple[float, str]]] = {}

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._child: subprocess.Popen[bytes] | None = None
        self._end_child: weakref.finalize[Any, Any] | None = None
        self._replies: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...] | None]] = {}

    def _receive(self) -> Any:
        """Raises EOFError if the child has died or does not answer."""
        assert self._child and self._child.stdout
        poller = select.poll()
        poller.register(self._child.stdout, select.POLLIN)
        if not poller.poll(_PATIENCE * 1000):
            raise EOFError
        return pickle.load(self._child.stdout)

    def _start(self, path: str) -> None:
        command = python_command("from perfbpfd.host.elf.server import serve; serve()")
        pipe = subprocess.PIPE
        try:
            self._child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
            )
            self._end_child = weakref.finalize(self, _end, self._child)
            self._receive()
        except (OSError, EOFError) as error:
            self.close()
            raise unreadable(path, error if isinstance(error, OSError) else os_error(errno.ECHILD)) from None

    def _reply(self, copy: Copy, question: str, arguments: tuple[Any, ...]) -> Any:
        until, cause = self._refused.get(copy.identity, (0.0, ""))
        if time.monotonic() >= until:
            if self._child is None:
                self._start(copy.path)
            child = self._child
            assert child and child.stdin
            try:
                pickle.dump((copy, self._machine, question, arguments), child.stdin)
                child.stdin.flush()
                return self._receive()
            except (OSError, EOFError, pickle.UnpicklingError):
                self.close()
            is_slow = child.returncode in (-signal.SIGPROF, -signal.SIGKILL, None)
            cause = "that takes too long, or too much memory" if is_slow else "it is so damaged that its reader died"
            self._refused[copy.identity] = (time.monotonic() + _SECONDS_REFUSED, cause)
        return None, (Reason.UNREADABLE, f"cannot read {copy.path}: {cause}")

    def ask(self, copy: Copy, question: str, *arguments: object) -> Any:
        """Call a method of the child's Binary. Raises ProbeError."""
        key = (copy, question, arguments)
        if key not in self._replies:
            self._replies[key] = self._reply(copy, question, arguments)
        answer, error = self._replies[key]
        if error:
            raise ProbeError(*error)
        return answer

    def close(self) -> None:
        """End the child. A later question starts another."""
        if self._end_child:
            self._end_child()
        self._child = self._end_child = None


class Binary:
    """An executable or a library. Its methods are those of binary.py's Binary, and raise ProbeError."""

    def __init__(self, reader: Reader, copy: Copy) -> None:
        self._reader = reader
        self._copy = copy

    def functions(self, pattern: str, needs: Needs, most: int) -> Functions:
        return cast(Functions, self._reader.ask(self._copy, "functions", pattern, needs, most))

    def function_names(self, glob: str) -> list[str]:
        return cast(list[str], self._reader.ask(self._copy, "function_names", glob))

    def notes(self) -> list[UsdtNote]:
        return cast(list[UsdtNote], self._reader.ask(self._copy, "notes"))

    def location(self, name: str) -> Location | None:
        return cast(Location | None, self._reader.ask(self._copy, "location", name))

    def variable(self, name: str) -> int | None:
        return cast(int | None, self._reader.ask(self._copy, "variable", name))
