"""Walking up the copy of a stack. Nearly every walk needs only two registers, so that is tried first."""

from __future__ import annotations

import contextlib

from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import dwarf, record
from perfbpfd.reading.stacks.frames import NOWHERE
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import FROM_FRAME_POINTER, FROM_STACK_POINTER, OUTERMOST
from perfbpfd.reading.stacks.rules import NUMBERING
from perfbpfd.reading.stacks.runtimes.base import NativeStack
from perfbpfd.reading.stacks.sample import BASE, CONVENTION, HAS_RETURNED, REGISTERS, RETURNS, Place, StackCopy
from perfbpfd.reading.stacks.space import Space

MOST_FRAMES = 256

_IP, _SP, _FP = REGISTERS["ip"], REGISTERS["sp"], REGISTERS[NUMBERING.names[NUMBERING.frame_pointer]]
_NOT_AT_HAND = 1 << 30
_LINK = _NOT_AT_HAND if NUMBERING.link is None else REGISTERS[NUMBERING.names[NUMBERING.link]]
# A signature may lie above the bits of a return address.
ADDRESS_MASK = (1 << record.ADDRESS_BITS) - 1
_TURNS = range(MOST_FRAMES)


def _through_generated_code(space: Space, stack: StackCopy, place: Place, walked: NativeStack, top: int) -> Place:
    """Have the runtime walk its own frames, and give their caller. `top` is the hit's stack pointer.

    Raises IndexError if the stack ends among them.
    """
    assert space.generated
    with space.reading_tables():
        functions, caller = space.generated.walk(stack, place)
    walked.functions.append(functions)
    walked.addresses.append(place.address)
    if caller is None:
        raise IndexError
    walked.ends.append((caller.stack_pointer - top) // WORD)
    return caller


def quick_walk(space: Space, words: memoryview, stack_at: int) -> NativeStack | None:
    """None if it meets a rule that it cannot follow. Positions in `words` stand in for the stack's addresses here."""
    known_rules, generated = space.learned.rules, space.generated.addresses if space.generated else ()
    walked = functions, ends, addresses, _ = NativeStack([], [], [], is_whole=False)
    origin = words[BASE] - WORD * stack_at
    first = top = (words[_SP] - origin) // WORD
    frame_pointer, link_at = words[_FP], _LINK
    after = words[_IP] + 1 - words[HAS_RETURNED]
    if words[_SP] % WORD:
        return None
    with contextlib.suppress(IndexError):  # the copy ends here
        for _ in _TURNS:
            rule = known_rules.get(after)
            if rule is None and after - 1 in generated:
                is_interrupted = not functions and not words[HAS_RETURNED]
                place = Place(after - is_interrupted, origin + WORD * top, frame_pointer, is_interrupted)
                copy = StackCopy(words, stack_at, lambda name: words[REGISTERS[name]])
                after, stack_pointer, frame_pointer, _ = _through_generated_code(space, copy, place, walked, words[_SP])
                top = (stack_pointer - origin) // WORD
                continue
            function, kind, size, return_at, saved_at = rule or space.named_rule((after & ADDRESS_MASK) - 1)
            functions.append(function)
            addresses.append(after & ADDRESS_MASK)
            if kind == FROM_STACK_POINTER:
                top += size
            elif kind == FROM_FRAME_POINTER and (frame := (frame_pointer - origin) // WORD + size) > top:
                top = frame
            else:
                return walked._replace(is_whole=True) if kind == OUTERMOST else None
            ends.append(top - first)
            if saved_at:
                frame_pointer = words[top + saved_at]
            after = words[top + return_at if return_at else link_at]
            link_at = _NOT_AT_HAND
    return walked


def thorough_walk(space: Space, words: memoryview, stack_at: int) -> NativeStack:
    """With all registers, any expression, and the return addresses that return probes have replaced."""
    stack, generated = words[stack_at:].cast("B"), space.generated.addresses if space.generated else ()
    walked = NativeStack([], [], [], is_whole=False)
    registers = {number: words[REGISTERS[name]] for number, name in enumerate(NUMBERING.names)}
    returns = words[RETURNS : RETURNS + 2 * record.MOST_RETURNS].tolist()
    replaced = {entry + CONVENTION.return_address: to for entry, to in zip(returns[::2], returns[1::2], strict=True)}

    def load(address: int) -> int:
        at = address - words[BASE]
        if not 0 <= at <= len(stack) - WORD:
            raise IndexError
        return int.from_bytes(stack[at : at + WORD], "little")

    def register(name: str) -> int:
        return registers[NUMBERING.names.index(name)]

    def function_at(address: int) -> PackedStack:
        return space.named_rule(address)[0]

    # A return address is looked up by the call before it, which may be the last instruction of its function.
    address, is_interrupted = words[_IP] - words[HAS_RETURNED], not words[HAS_RETURNED]
    with contextlib.suppress(LookupError):
        for _ in _TURNS:
            if address in generated:
                pointers = registers[NUMBERING.stack_pointer], registers.get(NUMBERING.frame_pointer, 0)
                place = Place(address + (not is_interrupted), *pointers, is_interrupted)
                copy = StackCopy(words, stack_at, register)
                caller = _through_generated_code(space, copy, place, walked, words[_SP])
                registers = {
                    NUMBERING.stack_pointer: caller.stack_pointer,
                    NUMBERING.frame_pointer: caller.frame_pointer,
                }
                address, is_interrupted = caller.address - 1, False
                continue
            if function_at(address) is NOWHERE and not space.look_for(address):
                return walked if walked.functions else NativeStack([NOWHERE], [], [address + 1], is_whole=False)
            walked.functions.append(function_at(address))
            walked.addresses.append(address + 1)
            rule = space.rule(address)
            if rule is None:
                break
            if rule.return_address is None:
                return walked._replace(is_whole=True)
            frame = dwarf.evaluate(rule.frame_address, registers, 0, load)
            if frame < registers[NUMBERING.stack_pointer] and not rule.is_signal:
                break
            walked.ends.append((frame - words[_SP]) // WORD)
            if rule.return_address:
                address = dwarf.restore(rule.return_address, registers, frame, load) & ADDRESS_MASK
            else:
                address = registers.pop(NUMBERING.link or -1) & ADDRESS_MASK
            if frame in replaced and function_at(address) is NOWHERE:
                address = replaced[frame] & ADDRESS_MASK
            callers = {**registers, NUMBERING.stack_pointer: frame}
            for number, expression in rule.registers.items():
                callers.pop(number, None)
                with contextlib.suppress(LookupError):
                    callers[number] = dwarf.restore(expression, registers, frame, load)
            if not rule.is_signal:
                address -= 1
                callers.pop(NUMBERING.link or -1, None)
            registers, is_interrupted = callers, rule.is_signal
    return walked
