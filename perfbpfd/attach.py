"""Attaching a BPF program to a perf event."""

from __future__ import annotations

import fcntl
from collections.abc import Callable

from perfbpfd.kernel import perf
from perfbpfd.kernel.syscalls import Handle


def set_bpf(event: Handle, program: Handle) -> bool:
    """Attach a program to an event with PERF_EVENT_IOC_SET_BPF. Returns False if the event already had a program.

    EEXIST is success: a restarted daemon meets its own live probe. The kernel says the same when
    the event holds some other program, so a changed program must always get a new event.
    """
    try:
        fcntl.ioctl(event.fd, perf.IOC_SET_BPF, program.fd)
    except FileExistsError:
        return False
    return True


def attach(open_event: Callable[[], Handle], program: Handle) -> Handle:
    """Open an event and attach the program. On any failure the event is closed again."""
    event = open_event()
    try:
        set_bpf(event, program)
    except BaseException:
        event.close()
        raise
    return event
