"""Walking up a copy of a stack. Nearly every walk needs only two registers, so that is tried first."""

from __future__ import annotations

import contextlib

from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.language.layout import WORD
from perfbpfd.stacks import dwarf, record
from perfbpfd.stacks.frames import ENDS_EARLY, NOWHERE
from perfbpfd.stacks.messages import PackedStack
from perfbpfd.stacks.spaces import Space
from perfbpfd.stacks.steps import FROM_FRAME_POINTER, FROM_STACK_POINTER, NUMBERING, OUTERMOST

MOST_FRAMES = 256

_CONVENTION = CONVENTIONS[MACHINE]
HEAD = record.head(_CONVENTION)
# The positions of words in a record.
_BASE, _HAS_RETURNED, _FUNCTION, _RETURNS = map(HEAD.word, ("base", "has_returned", "function", "returns"))
_REGISTERS = {name: HEAD.word("registers") + offset // WORD for name, offset in _CONVENTION.offsets.items()}
_IP, _SP, _FP = _REGISTERS["ip"], _REGISTERS["sp"], _REGISTERS[NUMBERING.names[NUMBERING.frame_pointer]]
_NOT_AT_HAND = 1 << 30
_LINK = _NOT_AT_HAND if NUMBERING.link is None else _REGISTERS[NUMBERING.names[NUMBERING.link]]
# A signature may lie above the bits of a return address.
_ADDRESS_BITS = (1 << 48) - 1
_TURNS = range(MOST_FRAMES)


def _quick_walk(space: Space, words: memoryview, stack_at: int) -> list[PackedStack] | None:
    """None if this cannot reach the outermost frame. Positions in `words` stand in for addresses here."""
    known_steps = space.steps
    functions: list[PackedStack] = []
    origin = words[_BASE] - WORD * stack_at
    top, frame_pointer_at, link_at = (words[_SP] - origin) // WORD, _FP, _LINK
    after = words[_IP] + 1 - words[_HAS_RETURNED]
    if words[_SP] % WORD:
        return None
    try:
        for _ in _TURNS:
            function, kind, size, return_at, saved_at = known_steps.get(after) or space.step(
                (after & _ADDRESS_BITS) - 1
            )
            functions.append(function)
            if kind == FROM_STACK_POINTER:
                top += size
            elif kind == FROM_FRAME_POINTER and (frame := (words[frame_pointer_at] - origin) // WORD + size) > top:
                top = frame
            else:
                return functions if kind == OUTERMOST else None
            if saved_at:
                frame_pointer_at = top + saved_at
            after = words[top + return_at if return_at else link_at]
            link_at = _NOT_AT_HAND
    except IndexError:  # the copy ends here
        return [*functions, ENDS_EARLY]
    return [*functions, ENDS_EARLY]


def _thorough_walk(space: Space, words: memoryview, stack_at: int) -> list[PackedStack]:
    """With all registers, any expression, and the return addresses that return probes have replaced."""
    stack = words[stack_at:].cast("B")
    functions: list[PackedStack] = []
    registers = {number: words[_REGISTERS[name]] for number, name in enumerate(NUMBERING.names)}
    returns = words[_RETURNS : _RETURNS + 2 * record.MOST_RETURNS].tolist()
    replaced = {entry + _CONVENTION.return_address: to for entry, to in zip(returns[::2], returns[1::2], strict=True)}

    def load(address: int) -> int:
        at = address - words[_BASE]
        if not 0 <= at <= len(stack) - WORD:
            raise IndexError
        return int.from_bytes(stack[at : at + WORD], "little")

    def function_at(address: int) -> PackedStack:
        return space.step(address)[0]

    # A return address is looked up by the call before it, which may be the last instruction of its function.
    address = words[_IP] - words[_HAS_RETURNED]
    with contextlib.suppress(LookupError):
        for _ in _TURNS:
            if function_at(address) is NOWHERE and not space.look_for(address):
                return [*(functions or [NOWHERE]), ENDS_EARLY]
            functions.append(function_at(address))
            rule = space.rule(address)
            if rule is None:
                break
            if rule.return_address is None:
                return functions
            frame = dwarf.evaluate(rule.frame_address, registers, 0, load)
            if frame < registers[NUMBERING.stack_pointer] and not rule.is_signal:
                break
            if rule.return_address:
                address = dwarf.restore(rule.return_address, registers, frame, load) & _ADDRESS_BITS
            else:
                address = registers.pop(NUMBERING.link or -1) & _ADDRESS_BITS
            if frame in replaced and function_at(address) is NOWHERE:
                address = replaced[frame] & _ADDRESS_BITS
            callers = {**registers, NUMBERING.stack_pointer: frame}
            for number, expression in rule.registers.items():
                callers.pop(number, None)
                with contextlib.suppress(LookupError):
                    callers[number] = dwarf.restore(expression, registers, frame, load)
            if not rule.is_signal:
                address -= 1
                callers.pop(NUMBERING.link or -1, None)
            registers = callers
    return [*functions, ENDS_EARLY]


def walk(space: Space, words: memoryview, stack_at: int) -> PackedStack:
    """The functions on a record's stack, from the leaf to the root. The copy begins at word `stack_at`."""
    if not words[_BASE]:
        return b""
    functions = _quick_walk(space, words, stack_at) or _thorough_walk(space, words, stack_at)
    if function := words[_FUNCTION]:
        functions.insert(0, space.step(function)[0])
    return b"".join(functions)
