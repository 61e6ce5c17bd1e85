"""syscall(): the name of a system call, by the numbering of the task that made it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, need_number, offset_of, struct_named
from perfbpfd.probes.language.types import INT64, UINT64, Struct
from perfbpfd.probes.language.values import Names, Printer, Shown, Value

_32_BIT_MACHINES = {"x86_64": "i386", "aarch64": "arm"}
# Set in the captured number of a 32-bit call.
_OF_32_BITS = 1 << 32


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
    has_two_numberings = True

    machine: str = MACHINE

    def _of_32_bits(self) -> dict[int, str]:
        return {number | _OF_32_BITS: name for number, name in table(_32_BIT_MACHINES[self.machine]).items()}

    def show(self, raw: int, names: Names) -> Shown:
        if raw >> 32 == 1:
            return table(_32_BIT_MACHINES[self.machine]).get(raw ^ _OF_32_BITS, str(raw ^ _OF_32_BITS))
        return table(self.machine).get(raw, str(signed(raw)))

    def constants(self) -> Iterable[tuple[str, int]]:
        """Where both numberings have a name, the native one comes last and so wins."""
        return ((name, number) for number, name in (self._of_32_bits() | table(self.machine)).items())

    def second_constant(self, word: str) -> int | None:
        return next((number for number, name in self._of_32_bits().items() if name == word), None)


def bit_of_32_bit_calls(types: Types) -> tuple[int, int]:
    """Where a task says that it makes a 32-bit call: the offset of a word, and a bit in it. Raises ProbeError."""
    # x86 has TS_COMPAT in `status`, and arm64 TIF_32BIT in `flags`.
    field, bit = ("status", 1) if struct_named(types, "thread_info").member("status") else ("flags", 22)
    return offset_of(types, "task_struct", "thread_info") + offset_of(types, "thread_info", field), bit


def _capture(types: Types, value: Value) -> Value:
    """The number, with a bit that says whether the running task has made a 32-bit call."""
    number = need_number(value, "syscall()")
    if not isinstance(types.named("struct thread_info"), Struct):
        return number
    offset, bit = bit_of_32_bit_calls(types)
    flags = nodes.TaskField(offset)
    mark = nodes.masked(nodes.shift_left(flags, 32 - bit), _OF_32_BITS)
    return Value(INT64 if number.signed else UINT64, nodes.Operation(nodes.Operator.OR, number.word, mark))


DECODERS = [Decoder("syscall", Syscall(), _capture, takes_any_number=True)]
