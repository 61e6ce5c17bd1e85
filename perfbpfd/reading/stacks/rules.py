"""Unwind rules, which lead from a frame to its caller's, and the compact form in which most of them fit."""

from __future__ import annotations

from perfbpfd.base.quantities import signed
from perfbpfd.host.elf.libdw import Rule
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import dwarf
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import COMPLEX, FROM_FRAME_POINTER, FROM_STACK_POINTER, NO_RULE, OUTERMOST

NUMBERING = dwarf.NUMBERINGS[MACHINE]
# The kind; then in words the frame's distance from the register, and from the frame the distances of the return
# address and of the saved frame pointer. A distance of 0 leaves these two in their registers.
CompactRule = tuple[int, int, int, int]
# The function at an address, and then its CompactRule.
NamedRule = tuple[PackedStack, int, int, int, int]

# Code that follows the convention of frame pointers has the caller's, and then the return address, where it points.
BY_FRAME_POINTER = Rule(
    dwarf.register_plus(NUMBERING.frame_pointer, 2 * WORD),
    dwarf.saved_at(-WORD),
    {NUMBERING.frame_pointer: dwarf.saved_at(-2 * WORD)},
)
OF_OUTERMOST = Rule((), None, {})


def with_frame_of(size: int) -> Rule:
    """The rule for code that has moved the stack pointer by so much since its call, as Go and stubs lay frames out."""
    if NUMBERING.link is None:
        return Rule(dwarf.register_plus(NUMBERING.stack_pointer, size + WORD), dwarf.saved_at(-WORD), {})
    return Rule(dwarf.register_plus(NUMBERING.stack_pointer, size), dwarf.saved_at(-size) if size else (), {})


def compact(rule: Rule | None) -> CompactRule:
    if rule is None or rule.return_address is None:
        return OUTERMOST if rule else NO_RULE, 0, 0, 0
    code, register, offset = rule.frame_address[0] if len(rule.frame_address) == 1 else (0, 0, 0)
    kind = {NUMBERING.stack_pointer: FROM_STACK_POINTER, NUMBERING.frame_pointer: FROM_FRAME_POINTER}.get(register)
    saved = (rule.return_address, rule.registers.get(NUMBERING.frame_pointer))
    distances = [signed(offset), *(dwarf.offset_saved_at(each) if each else 0 for each in saved)]
    in_words = [distance // WORD for distance in distances if distance is not None and distance % WORD == 0]
    if code != dwarf.BREGX or kind is None or rule.is_signal or len(in_words) < len(distances):
        return COMPLEX, 0, 0, 0
    return kind, in_words[0], in_words[1], in_words[2]
