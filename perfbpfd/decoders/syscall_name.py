"""syscall(): the name of a system call, by this machine's 64-bit numbering."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.decoders.base import Decoder
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.language.values import Names, Printer, Shown


@functools.cache
def table(machine: str) -> dict[int, str]:
    """A machine's system calls by number.

    In the file, names follow each other in order, and a number sets that of the next name.
    """
    found, number = {}, 0
    for word in Path(__file__).with_name(f"syscalls_{machine}.txt").read_text().split():
        if word.isdigit():
            number = int(word)
        else:
            found[number] = word
            number += 1
    return found


@frozen
class Syscall(Printer):
    kind = "syscall"
    machine: str = MACHINE

    def show(self, raw: int, names: Names) -> Shown:
        return table(self.machine).get(raw, str(signed(raw)))

    def constants(self) -> Iterable[tuple[str, int]]:
        return ((name, number) for number, name in table(self.machine).items())


DECODERS = [Decoder("syscall", Syscall())]
