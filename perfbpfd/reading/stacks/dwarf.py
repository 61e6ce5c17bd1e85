"""The part of DWARF that rules for unwinding use: its numbers for registers, and its expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64, signed
from perfbpfd.host.elf.libdw import Expression

# The codes of operations, as DW_OP_NAME.
DEREF, DUP, DROP, PLUS_UCONST, LIT0, REG0, BREG0 = 0x06, 0x12, 0x13, 0x23, 0x30, 0x50, 0x70
REGX, BREGX, CALL_FRAME_CFA, STACK_VALUE = 0x90, 0x92, 0x9C, 0x9F
# Where a register is that cannot be restored: in one that no machine has.
LOST: Expression = ((REGX, U64, 0),)
_CONSTANTS = range(0x08, 0x12)
# There are so many each of LIT, REG and BREG.
_NUMBERED = 32
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda number, bits: number << min(bits, 64),
    0x25: operator.rshift,
    0x2A: lambda left, right: signed(left) >= signed(right),
    0x2D: lambda left, right: signed(left) < signed(right),
}


@frozen
class Numbering:
    """The registers of one machine, by DWARF's numbers."""

    # As kernel/registers.py calls them.
    names: tuple[str, ...]
    stack_pointer: int
    frame_pointer: int
    # The register in which a call leaves its return address, if there is one.
    link: int | None


NUMBERINGS = {
    "x86_64": Numbering(
        ("ax", "dx", "cx", "bx", "si", "di", "bp", "sp", *(f"r{n}" for n in range(8, 16)), "ip"), 7, 6, link=None
    ),
    "aarch64": Numbering((*(f"x{n}" for n in range(31)), "sp"), 31, 29, link=30),
}


def register_plus(register: int, offset: int) -> Expression:
    return ((BREGX, register, offset & U64),)


def saved_at(offset: int) -> Expression:
    """So many bytes from the frame's address."""
    return (CALL_FRAME_CFA, 0, 0), (PLUS_UCONST, offset & U64, 0)


def offset_saved_at(expression: Expression) -> int | None:
    """The reverse of `saved_at`, or None for any other expression."""
    offset = signed(expression[-1][1]) if expression else 0
    return offset if expression == saved_at(offset) else None


def evaluate(expression: Expression, registers: Mapping[int, int], frame: int, load: Callable[[int], int]) -> int:
    """The value of an expression in a frame with this address. Raises LookupError if that cannot be known."""
    stack: list[int] = []
    for code, first, second in expression:
        if code == BREGX:
            stack.append(registers[first] + second)
        elif code == CALL_FRAME_CFA:
            stack.append(frame)
        elif code == PLUS_UCONST:
            stack[-1] += first
        elif code == DEREF:
            stack[-1] = load(stack[-1])
        elif code == DUP:
            stack.append(stack[-1])
        elif code == DROP:
            stack.pop()
        elif code in _CONSTANTS:
            stack.append(first)
        elif 0 <= code - LIT0 < _NUMBERED:
            stack.append(code - LIT0)
        elif 0 <= code - BREG0 < _NUMBERED:
            stack.append(registers[code - BREG0] + first)
        elif code != STACK_VALUE:
            right = stack.pop()
            stack[-1] = int(_BINARY[code](stack[-1], right))
        if stack:
            stack[-1] &= U64
    return stack[-1]


def restore(expression: Expression, registers: Mapping[int, int], frame: int, load: Callable[[int], int]) -> int:
    """The value of a saved register, from the expression that says where it is. Raises LookupError."""
    code, operand, _ = expression[-1]
    if code == REGX or 0 <= code - REG0 < _NUMBERED:
        return registers[operand if code == REGX else code - REG0]
    value = evaluate(expression, registers, frame, load)
    return value if code == STACK_VALUE else load(value)
