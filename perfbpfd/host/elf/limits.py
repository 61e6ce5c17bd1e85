"""The limits of a child process that reads files which anybody may have written."""

from __future__ import annotations

import resource
import signal

# For the whole process, and for each question.
MOST_BYTES, MOST_CPU_SECONDS = 1 << 30, 15


def bytes_in_use() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


def limit_this_process() -> None:
    """Bound its memory, and let ITIMER_PROF bound its time."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = MOST_BYTES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MOST_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The timer's signal ends the process, even inside a library.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
