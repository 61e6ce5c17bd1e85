"""From a record to its functions. Nearly every walk up a copy needs only two registers, so that is tried first."""

from __future__ import annotations

import contextlib

from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import dwarf, record
from perfbpfd.reading.stacks.frames import ENDS_EARLY, NOWHERE
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import (
    FROM_FRAME_POINTER,
    FROM_STACK_POINTER,
    OUTERMOST,
    RuleTable,
    checksum,
    pack_rule,
)
from perfbpfd.reading.stacks.rules import NUMBERING
from perfbpfd.reading.stacks.spaces import Space

MOST_FRAMES = 256
_MOST_WALKS_KEPT = 1 << 14

_CONVENTION = CONVENTIONS[MACHINE]
HEAD = record.head(_CONVENTION)
# The positions of words in a record.
_BASE, _HAS_RETURNED, _FUNCTION, _RETURNS = map(HEAD.word, ("base", "has_returned", "function", "returns"))
_FAMILY, _STOPPED_AT = HEAD.word("family"), HEAD.word("stopped_at")
_REGISTERS = {name: HEAD.word("registers") + offset // WORD for name, offset in _CONVENTION.offsets.items()}
_IP, _SP, _FP = _REGISTERS["ip"], _REGISTERS["sp"], _REGISTERS[NUMBERING.names[NUMBERING.frame_pointer]]
_NOT_AT_HAND = 1 << 30
_LINK = _NOT_AT_HAND if NUMBERING.link is None else _REGISTERS[NUMBERING.names[NUMBERING.link]]
# A signature may lie above the bits of a return address.
_ADDRESS_BITS = (1 << 48) - 1
_TURNS = range(MOST_FRAMES)


def _quick_walk(space: Space, words: memoryview, stack_at: int, passed: list[int]) -> list[PackedStack] | None:
    """None if it meets a rule that it cannot follow. The address after each frame's instruction is added to `passed`.

    Positions in `words` stand in for the stack's addresses here.
    """
    known_rules = space.learned.rules
    functions: list[PackedStack] = []
    origin = words[_BASE] - WORD * stack_at
    top, frame_pointer_at, link_at = (words[_SP] - origin) // WORD, _FP, _LINK
    after = words[_IP] + 1 - words[_HAS_RETURNED]
    if words[_SP] % WORD:
        return None
    try:
        for _ in _TURNS:
            function, kind, size, return_at, saved_at = known_rules.get(after) or space.named_rule(
                (after & _ADDRESS_BITS) - 1
            )
            functions.append(function)
            passed.append(after)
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
        return space.named_rule(address)[0]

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


def _teach(space: Space, table: RuleTable, words: memoryview, passed: list[int]) -> None:
    """Let the program follow these rules itself. The one at which it stopped may have been pushed out of the table."""
    family = words[_FAMILY]
    taught = space.learned.taught.setdefault((table, family), set())
    taught.discard(words[_STOPPED_AT])
    for after in {each & _ADDRESS_BITS for each in passed if each not in taught} - taught:
        if rule := pack_rule(*space.named_rule(after - 1)[1:]):
            taught.add(after)
            table.put(family, after, rule)


def _walked_by_program(space: Space, table: RuleTable, words: memoryview, stack_at: int) -> PackedStack | None:
    """None if the program went by a wrong rule. The table is put right then."""
    sent, walks = words[stack_at:].tobytes(), space.learned.walks
    if known := walks.get(sent):
        return known
    claimed, *passed = words[stack_at:]
    named = [space.learned.rules.get(after) or space.named_rule(after - 1) for after in passed]
    packed_rules = [pack_rule(*rule[1:]) for rule in named]
    if checksum(packed_rules) != claimed:
        for after, rule in zip(passed, packed_rules, strict=True):
            table.put(words[_FAMILY], after, rule)
        return None
    if len(walks) >= _MOST_WALKS_KEPT:
        walks.clear()
    walks[sent] = b"".join([rule[0] for rule in named])
    return walks[sent]


def walk(space: Space, table: RuleTable, words: memoryview, stack_at: int) -> PackedStack | None:
    """The functions of a record whose stack begins at word `stack_at`. None if the record is of no use."""
    if not words[_BASE]:
        return b""
    if words[_STOPPED_AT]:
        passed: list[int] = []
        functions = _quick_walk(space, words, stack_at, passed)
        if functions:
            _teach(space, table, words, passed)
        stack: PackedStack | None = b"".join(functions or _thorough_walk(space, words, stack_at))
    else:
        stack = _walked_by_program(space, table, words, stack_at)
    return space.named_rule(words[_FUNCTION])[0] + stack if stack and words[_FUNCTION] else stack
