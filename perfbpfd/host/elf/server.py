"""The child process that reads binaries. It takes pickled questions on its standard input, until that is closed."""

from __future__ import annotations

import errno
import gc
import pickle
import signal
import sys
from typing import Any

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.binary import Binary
from perfbpfd.host.elf.limits import MOST_BYTES, MOST_CPU_SECONDS, bytes_in_use, limit_this_process
from perfbpfd.host.reading import raise_if_temporary

# Above this, the files that were read before are forgotten to make room for the next.
_BYTES_KEPT = MOST_BYTES // 4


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
