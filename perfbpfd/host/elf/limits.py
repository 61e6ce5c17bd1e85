"""The limits of a child process that reads files which anybody may have written."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import resource
import signal
from collections.abc import Iterator

from perfbpfd.host.elf import libdw
from perfbpfd.host.elf.libelf import libelf
from perfbpfd.host.elf.spellings import libbfd
from perfbpfd.kernel.confinement import confine

# Of the process's own memory. What it shares with the kernel, as rings, does not count.
MOST_BYTES = 1 << 30
# For each piece of work on a file: CPU time, and time on the clock for a file on a mount that hangs.
_MOST_CPU_SECONDS, _MOST_SECONDS = 15, 120
# The C library's fstat() is one of the first two, depending on its version.
_SYSTEM_CALLS = "fstat newfstatat pread64 memfd_create getitimer setitimer"


@functools.cache
def _memory_sizes() -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def bytes_in_use() -> int:
    """The process's resident memory, without what it shares."""
    _, resident, shared, *_ = map(int, os.pread(_memory_sizes(), 256, 0).split())
    return (resident - shared) * resource.getpagesize()


def confine_this_process() -> None:
    """Bound its memory, and leave it only the descriptors that it is given. It can import nothing afterwards."""
    for open_now in (libelf, libbfd, libdw.library, _memory_sizes):
        open_now()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    limit = MOST_BYTES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MOST_BYTES)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF, signal.SIGALRM])
    # An index of a file has a great many objects and no cycles, so collecting would only take time.
    gc.disable()
    confine(_SYSTEM_CALLS)


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """If the block takes too long, a timer's signal ends the process, even inside a library."""
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def seconds_left() -> float:
    """The CPU time that the present piece of work may still take."""
    return signal.getitimer(signal.ITIMER_PROF)[0] or math.inf
