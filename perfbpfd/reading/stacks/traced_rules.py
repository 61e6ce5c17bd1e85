"""Unwind rules for code that has none, from the layouts of its frames."""

from __future__ import annotations

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.layouts.layout import Layout
from perfbpfd.host.elf.layouts.undescribed import UndescribedCode
from perfbpfd.host.elf.libdw import Rule
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.reading.stacks import dwarf, rules
from perfbpfd.reading.stacks.allowances import MemoryAllowance, MemoryPool, TimeAllowance
from perfbpfd.reading.stacks.rules import NUMBERING

# What is granted is enough for musl, and for V8's builtins.
_POOL = MemoryPool(most=96 << 20, most_of_file=32 << 20, granted=3 << 20)
# Where the other registers are saved is not followed, so a caller's rule must not rely on them.
_LOST_REGISTERS = {n: dwarf.LOST for n in range(len(NUMBERING.names)) if n != NUMBERING.stack_pointer}


def _rule(layout: Layout) -> Rule:
    if layout.is_outermost:
        return rules.OF_OUTERMOST
    if layout.sp is not None and not layout.has_frame_pointer:
        frame_address = dwarf.register_plus(NUMBERING.stack_pointer, -layout.sp)
    else:
        frame_address = dwarf.register_plus(NUMBERING.frame_pointer, -(layout.fp or 0))
    registers = dict(_LOST_REGISTERS)
    if layout.fp_at is not None:
        registers[NUMBERING.frame_pointer] = dwarf.saved_at(layout.fp_at)
    elif layout.has_callers_fp:
        del registers[NUMBERING.frame_pointer]
    return Rule(frame_address, () if layout.return_at is None else dwarf.saved_at(layout.return_at), registers)


class TracedRules:
    """Those of one file."""

    def __init__(self, image: Image, symbols: Symbols, described: dict[int, int]) -> None:
        """`described` has the size of each piece of code that has other rules, by its address."""
        self._memory = MemoryAllowance(_POOL)
        self.code = UndescribedCode(image, symbols, described, self._memory.reserve)
        self._time = TimeAllowance()

    @property
    def is_out_of_time(self) -> bool:
        """Whether only the functions that were traced before have rules, for the moment."""
        return self._time.is_used_up

    def at(self, address: int) -> Rule | None:
        with self._time.spending():
            layout = self.code.layout_at(address, may_trace=not self.is_out_of_time)
        return _rule(layout) if layout else None
