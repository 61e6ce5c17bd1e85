"""From the place that the debug information gives a parameter to slices that a program can read."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace

from perfbpfd.host.elf.answers import Slice
from perfbpfd.host.elf.dwarf.entries import CONVERT
from perfbpfd.host.elf.dwarf.prologue import Arrived, InFrame, Prologue
from perfbpfd.host.elf.libdw import Expression

# DW_OP_*
_ADDRESS, _DEREFERENCE, _MINUS, _PLUS, _PLUS_CONSTANT = 0x03, 0x06, 0x1C, 0x22, 0x23
_CONSTANTS, _LITERALS, _REGISTERS, _REGISTERS_PLUS = (
    range(0x08, 0x12),
    range(0x30, 0x50),
    range(0x50, 0x70),
    range(0x70, 0x90),
)
_FRAME_BASE_PLUS, _ANY_REGISTER_PLUS, _PIECE, _FRAME_ADDRESS, _IS_VALUE = 0x91, 0x92, 0x93, 0x9C, 0x9F
_AND, _SHIFT_RIGHT = 0x1A, 0x25
_ALL_BITS = (1 << 64) - 1
# The registers by their numbers in DWARF. The others hold floating-point numbers, and a probe does not see them.
_NAMES = {
    "x86_64": ("ax", "dx", "cx", "bx", "si", "di", "bp", "sp", *(f"r{number}" for number in range(8, 16))),
    "aarch64": (*(f"x{number}" for number in range(31)), "sp"),
}

# Gives an address that the expressions build on, or None if it is not known.
Base = Callable[[], Slice | None]


def _signed(number: int) -> int:
    return ctypes.c_int64(number).value


def _plus(start: Slice | None, number: int) -> Slice | None:
    return start and replace(start, offsets=(*start.offsets[:-1], start.offsets[-1] + number))


def evaluate(expression: Expression, size: int, machine: str, frame_base: Base, frame_address: Base) -> Slice | None:
    """The place of `size` bytes. None if there is no value, or if it takes more than sums, loads and masks."""
    names, stack, is_in_memory = _NAMES[machine], list[Slice | None](), True
    for code, first, second in expression:
        if code in _REGISTERS or code in _REGISTERS_PLUS or code == _ANY_REGISTER_PLUS:
            number = first if code == _ANY_REGISTER_PLUS else (code - _REGISTERS.start) % len(_REGISTERS)
            distance = second if code == _ANY_REGISTER_PLUS else first if code in _REGISTERS_PLUS else 0
            stack.append(Slice(names[number], (_signed(distance),)) if number < len(names) else None)
            is_in_memory = code not in _REGISTERS
        elif code in _LITERALS or code in _CONSTANTS:
            stack.append(Slice("", (code - _LITERALS.start if code in _LITERALS else _signed(first),)))
        elif code == _ADDRESS:
            stack.append(Slice(Slice.LOAD_ADDRESS, (first,)))
        elif code in (_FRAME_BASE_PLUS, _FRAME_ADDRESS):
            stack.append(_plus(frame_base(), _signed(first)) if code == _FRAME_BASE_PLUS else frame_address())
        elif code == _IS_VALUE:
            is_in_memory = False
        elif code == CONVERT and stack and stack[-1]:
            # To extend a sign would take more than a mask.
            bits, is_signed = first, second
            stack[-1] = None if is_signed and bits < 8 * size else replace(stack[-1], mask=stack[-1].mask % (1 << bits))
        elif code in (_AND, _SHIFT_RIGHT) and len(stack) > 1 and stack[-1] and stack[-1].is_constant and stack[-2]:
            top, number = stack[-2], stack[-1].offsets[0] & _ALL_BITS
            stack.pop()
            shifted = replace(top, shift=top.shift + number % 64, mask=top.mask >> number % 64)
            stack[-1] = replace(top, mask=top.mask & number) if code == _AND else shifted
        elif any(each and each.is_cut for each in stack):
            return None
        elif code == _PLUS_CONSTANT and stack:
            stack[-1] = _plus(stack[-1], first)
        elif code == _DEREFERENCE and stack and stack[-1]:
            stack[-1] = replace(stack[-1], offsets=(*stack[-1].offsets, 0))
        elif code in (_PLUS, _MINUS) and len(stack) > 1 and (last := stack.pop()) and last.is_constant:
            stack[-1] = _plus(stack[-1], last.offsets[0] if code == _PLUS else -last.offsets[0])
        else:
            return None
    if len(stack) != 1 or not stack[0] or (is_in_memory and stack[0].is_cut):
        return None
    return replace(stack[0], is_in_memory=is_in_memory, size=size)


def slices(expression: Expression, size: int, machine: str, frame_base: Base, frame_address: Base) -> Iterator[Slice]:
    """Those parts of a value of `size` bytes that can be read."""
    ends = [(position, each[1]) for position, each in enumerate(expression) if each[0] == _PIECE]
    first = start = 0
    for end, piece_size in ends or [(len(expression), size)]:
        if place := evaluate(expression[first:end], piece_size, machine, frame_base, frame_address):
            yield replace(place, start=start)
        first, start = end + 1, start + piece_size


def _as_it_arrived(content: Arrived, start: int, size: int) -> Slice:
    place = Slice(content.register) if content.register else Slice("sp", (content.distance,), is_in_memory=True)
    return replace(place, start=start, size=size)


def at_entry(later: Slice, prologue: Prologue, first_of_caller: int | None) -> Iterator[Slice]:
    """Where a slice was at the entry, given where it is after a prologue.

    The caller's arguments on the stack begin `first_of_caller` above the stack pointer, if they can be trusted.
    """
    if later.is_constant or later.register == Slice.LOAD_ADDRESS:
        return
    base = InFrame(0) if later.register == Slice.ENTRY_STACK else prologue.registers.get(later.register)
    if isinstance(base, Arrived) and base.register:
        yield replace(later, register=base.register)
    elif isinstance(base, InFrame) and later.is_in_memory:
        distance, *further = base.distance + later.offsets[0], *later.offsets[1:]
        slots = {at: slot for at, slot in prologue.slots.items() if 0 <= at - distance < (1 if further else later.size)}
        if first_of_caller is not None and distance >= first_of_caller:
            yield replace(later, register="sp", offsets=(distance, *further))
            return
        for at, (content, size) in slots.items():
            if isinstance(content, Arrived) and not further:
                yield _as_it_arrived(content, later.start + at - distance, min(size, later.size - (at - distance)))
            elif isinstance(content, Arrived) and content.register:
                yield replace(later, register=content.register, offsets=tuple(further))
