"""The child process that reads binaries. It takes pickled questions on its standard input, until that is closed."""

from __future__ import annotations

import errno
import gc
import pickle
import resource
import signal
import sys
from typing import Any

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.binary import Binary
from perfbpfd.host.reading import raise_if_temporary

# For the whole process, and for each question.
MOST_BYTES, MOST_CPU_SECONDS = 1 << 30, 15
# Above this, the files that were read before are forgotten to make room for the next.
_BYTES_KEPT = MOST_BYTES // 4


def bytes_in_use() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


def _answer(binaries: dict[Copy, Binary], copy: Copy, machine: str, question: str, arguments: tuple[Any, ...]) -> Any:
    """Raises ProbeError."""
    try:
        if copy not in binaries:
            if len(binaries) and bytes_in_use() > _BYTES_KEPT:
                binaries.clear()
                gc.collect()
            binaries[copy] = Binary(copy, machine)
        return getattr(binaries[copy], question)(*arguments)
    except ProbeError:
        raise
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise_if_temporary(copy.path, error)
            cause = str(error.strerror)
        else:
            binaries.clear()
            cause = f"that takes more than {MOST_BYTES >> 20} MiB"
    except Exception as error:
        cause = f"not a 64-bit ELF file for this machine, or a damaged one ({error})"
    raise ProbeError(Reason.UNREADABLE, f"cannot read {copy.path}: {cause}", "name the executable itself")


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def limit_this_process() -> None:
    """Bound its memory, and let ITIMER_PROF bound its time."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = MOST_BYTES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MOST_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The timer's signal ends the process, even inside a library.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def serve() -> None:
    """Say that it is ready. Then give a pair for each question: the answer, and the parts of a ProbeError or None."""
    limit_this_process()
    # An index has a great many objects and no cycles, so collecting would only take time.
    gc.disable()
    binaries: dict[Copy, Binary] = {}
    _send("ready")
    while True:
        try:
            question = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        try:
            _send((_answer(binaries, *question), None))
        except ProbeError as error:
            _send((None, (error.reason, error.message, *error.hints)))
