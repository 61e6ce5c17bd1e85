"""ptrace(2), as far as it takes to stop a child between its `exec` and its program's first instruction."""

from __future__ import annotations

import os

from perfbpfd.kernel.syscalls import syscall

_CONT, _DETACH, _SETOPTIONS, _SEIZE = 7, 17, 0x4200, 0x4206
_O_TRACEEXEC, _O_EXITKILL = 1 << 4, 1 << 20
_OPTIONS = _O_TRACEEXEC | _O_EXITKILL
_EVENT_EXEC = 4
# In the status of a stop, the event lies above the signal.
_EVENT_SHIFT, _SIGNAL_MASK = 8, 0xFF


def seize(pid: int) -> None:
    """Have a child stop after its next `exec`. Only this thread may go on tracing it. Raises OSError."""
    syscall("ptrace", _SEIZE, pid, 0, _OPTIONS)


def wait_for_exec(pid: int) -> bool:
    """Wait until a seized child has stopped after its `exec`. Returns False, without reaping it, if it ends first."""
    while True:
        change = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        if change is None or change.si_code != os.CLD_TRAPPED:
            return False
        event = change.si_status >> _EVENT_SHIFT
        if event == _EVENT_EXEC:
            # The child reports its stop before it leaves its CPU. Any request waits until it has.
            syscall("ptrace", _SETOPTIONS, pid, 0, _OPTIONS)
            return True
        signal_to_deliver = 0 if event else change.si_status & _SIGNAL_MASK
        syscall("ptrace", _CONT, pid, 0, signal_to_deliver)


def detach(pid: int) -> None:
    """Let a stopped child run on, untraced. Raises OSError."""
    syscall("ptrace", _DETACH, pid, 0, 0)
