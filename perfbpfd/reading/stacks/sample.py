"""Reading the record of one hit, which record.py describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import record

CONVENTION = CONVENTIONS[MACHINE]
HEAD = record.head(CONVENTION)
# The positions of words in a record.
TIME, PID, TICKET, WEIGHT, BASE, SIZE = map(HEAD.word, ("time", "pid", "ticket", "weight", "base", "size"))
KEEP_AS, KEPT_AS = map(HEAD.word, ("keep_as", "kept_as"))
FAMILY, STOPPED_AT, INTERPRETED = map(HEAD.word, ("family", "stopped_at", "interpreted"))
HAS_RETURNED, FUNCTION, RETURNS = map(HEAD.word, ("has_returned", "function", "returns"))
REGISTERS = {name: HEAD.word("registers") + offset // WORD for name, offset in CONVENTION.offsets.items()}


class Place(NamedTuple):
    """Where a frame's function is, and the registers that lead to its caller."""

    # Of the instruction that runs next.
    address: int
    stack_pointer: int
    frame_pointer: int
    # It has been stopped at any instruction. Otherwise it is in a call.
    is_interrupted: bool = False


class StackCopy:
    """The bytes of a stack as they were at a hit."""

    def __init__(self, words: memoryview, stack_at: int, register: Callable[[str], int]) -> None:
        """`register` gives one by its name, as it was where the code was interrupted. It may raise LookupError."""
        self.register = register
        self.time: int = words[TIME]
        # The address of the first word.
        self.base: int = words[BASE]
        self.words = words[stack_at:]

    def word(self, address: int) -> int:
        """Raises IndexError if the copy lacks it."""
        if address < self.base:
            raise IndexError
        return self.words[(address - self.base) // WORD]
