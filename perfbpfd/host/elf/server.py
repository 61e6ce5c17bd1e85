"""The child process that reads binaries. It answers questions until the daemon closes their socket."""

from __future__ import annotations

import contextlib
import errno
import gc
import importlib.machinery
import os
import sys

from perfbpfd.base.children.connection import Connection
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import limits
from perfbpfd.host.elf.answers import Answer, Failure, LacksDisassembler, Question, Ready
from perfbpfd.host.elf.binary import Binary
from perfbpfd.host.elf.dwarf.search import OutOfTime
from perfbpfd.host.elf.handover import DebugFiles, WantsDebugFiles
from perfbpfd.host.reading import raise_if_temporary

# Above this, the files that were read before are forgotten to make room for the next.
_BYTES_KEPT = limits.MOST_BYTES // 4


class _Server:
    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._daemon = Connection()
        self._binaries: dict[Copy, Binary] = {}

    def _ask_for_debug_files(self, wanted: WantsDebugFiles) -> DebugFiles:
        self._daemon.send(wanted)
        found: DebugFiles = self._daemon.receive(DebugFiles)
        return found

    def _answer(self, question: Question) -> Answer | LacksDisassembler:
        """Raises ProbeError."""
        binaries, copy = self._binaries, question.file.copy
        try:
            if copy in binaries:
                os.close(question.file.fd)
            else:
                if binaries and limits.bytes_in_use() > _BYTES_KEPT:
                    binaries.clear()
                    gc.collect()
                binaries[copy] = Binary(question.file, self._machine, self._ask_for_debug_files)
            return Answer(getattr(binaries[copy], question.method)(*question.arguments))
        except ProbeError:
            raise
        except OutOfTime:
            message = f"the debug information of {copy.path} is too large to search for that in time"
            raise ProbeError(Reason.LIMIT, message, "read the value by its offset, as in arg0.as(u64 *)[2]") from None
        except ImportError:
            return LacksDisassembler()
        except (OSError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOMEM:
                raise_if_temporary(copy.path, error)
                cause = str(error.strerror)
            else:
                binaries.clear()
                cause = f"that takes more than {limits.MOST_BYTES >> 20} MiB"
        except Exception as error:
            cause = f"not a 64-bit ELF file for this machine, or a damaged one ({error})"
        raise ProbeError(Reason.UNREADABLE, f"cannot read {copy.path}: {cause}", "name the executable itself")

    def run(self) -> None:
        self._daemon.send(Ready())
        while True:
            question = self._daemon.receive(Question)
            with limits.time_limit():
                try:
                    self._daemon.send(self._answer(question))
                except ProbeError as error:
                    self._daemon.send(Failure(error.reason, error.message, error.hints))


def serve(machine: str, with_disassembler: bool) -> None:
    """Capstone is slow to import, and many questions need no code to be read."""
    if with_disassembler:
        importlib.import_module("perfbpfd.host.elf.functions")
        importlib.import_module("perfbpfd.host.elf.dwarf.calls")
    limits.confine_this_process()
    # So that an import from a file raises ImportError, and not the error of some system call.
    sys.meta_path.remove(importlib.machinery.PathFinder)
    with contextlib.suppress(ConnectionError):  # the daemon has gone
        _Server(machine).run()
