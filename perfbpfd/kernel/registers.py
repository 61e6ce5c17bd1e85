"""Calling conventions, and where struct pt_regs keeps each register."""

from __future__ import annotations

import re

from perfbpfd.base.frozen import frozen


@frozen
class Registers:
    """The calling convention of one architecture."""

    # The offset of each register in struct pt_regs.
    offsets: dict[str, int]
    # The registers that hold a function's arguments, in order, and the one that holds its result.
    arguments: tuple[str, ...]
    result: str
    # The register with the second half of a result of two words.
    second_result: str
    # Go's own convention: the registers of both arguments and results, and the one that points to the goroutine.
    go_words: tuple[str, ...]
    goroutine: str
    # The bytes that a call leaves on the stack.
    return_address: int
    # How far ip has moved past the probed instruction when a kprobe sees it: the length of the breakpoint.
    breakpoint: int
    # The size of the registers at the head of a perf_event program's context.
    size: int
    # The registers that hold a system call's arguments.
    syscall_arguments: tuple[str, ...]
    # No address of the kernel's is below this, and no tagged address of a program's above it.
    lowest_in_kernel: int


def _offsets(names: str) -> dict[str, int]:
    """The offsets of 64-bit registers that are stored in this order."""
    return {name: 8 * n for n, name in enumerate(names.split())}


CONVENTIONS = {
    "x86_64": Registers(
        offsets=_offsets("r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss"),
        arguments=("di", "si", "dx", "cx", "r8", "r9"),
        result="ax",
        second_result="dx",
        go_words=("ax", "bx", "cx", "di", "si", "r8", "r9", "r10", "r11"),
        goroutine="r14",
        return_address=8,
        breakpoint=1,
        size=168,
        syscall_arguments=("di", "si", "dx", "r10", "r8", "r9"),
        lowest_in_kernel=0xFF00 << 48,
    ),
    "aarch64": Registers(
        offsets=_offsets(" ".join(f"x{n}" for n in range(31)) + " sp ip pstate"),
        arguments=tuple(f"x{n}" for n in range(8)),
        result="x0",
        second_result="x1",
        go_words=tuple(f"x{n}" for n in range(16)),
        goroutine="x28",
        return_address=0,
        breakpoint=0,
        size=272,
        syscall_arguments=tuple(f"x{n}" for n in range(6)),
        lowest_in_kernel=0xFF80 << 48,
    ),
}

# From the assembler's name for any part of a register to the name in pt_regs.
_PARTS_OF_REGISTERS = (
    (re.compile(r"(r\d+)[dwb]?"), r"\1"),
    (re.compile(r"[wx](\d+)"), r"x\1"),
    (re.compile(r"[re]?([abcd])[xlh]"), r"\1x"),
    (re.compile(r"[rew]?(si|di|bp|sp|ip)l?"), r"\1"),
    (re.compile(r"fp"), "x29"),
    (re.compile(r"lr"), "x30"),
)


def whole_register(name: str) -> str:
    """The name in pt_regs of a register that an assembler calls so, as `di` for `edi`. Any other name stays."""
    for pattern, replacement in _PARTS_OF_REGISTERS:
        if found := pattern.fullmatch(name):
            return found.expand(replacement)
    return name
