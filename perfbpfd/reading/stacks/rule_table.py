"""The table from which programs take the unwind rules that the unwinder has learned, so that they need copy no stack.

It is a cache with one word for each hash of an address and its family of processes: a tag, and a packed rule.
A program sends a checksum of the rules that it has followed, so an entry that is stale or another's is found out.

The same map then has a cache of the interpreted functions that have been described, and the runtimes' own constants.
"""

from __future__ import annotations

import functools
import mmap

from perfbpfd.base.quantities import U64
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.layout import WORD

INDEX_BITS, TAG_BITS = 16, 23
# The index is the highest bits of a hash, and the tag those below.
_INDEX_SHIFT = 64 - INDEX_BITS
_TAG_SHIFT, _TAG_MASK = _INDEX_SHIFT - TAG_BITS, (1 << TAG_BITS) - 1
SIZE = WORD << INDEX_BITS
# The low bits of a function's identity are its index.
DESCRIBED_WORDS = 1 << 15
DESCRIBED_AT, RUNTIMES_AT = SIZE, SIZE + WORD * DESCRIBED_WORDS
MAP_SIZE = RUNTIMES_AT + 4096
MULTIPLIER = 0x9E3779B97F4A7C15
# A packed rule has these fields, the lowest first. The two distances are below the frame's address, in words.
KIND_BITS, SIZE_BITS, DISTANCE_BITS = 2, 14, 12
# Above them is a bit for the code of an interpreter. Only a stack that has such code is searched for its frames.
IN_INTERPRETER = 1 << (KIND_BITS + SIZE_BITS + 2 * DISTANCE_BITS)
RULE_BITS = IN_INTERPRETER.bit_length()
# The kinds of rule. There is none; the frame's address lies at a fixed distance from the stack pointer, or from the
# frame pointer; the frame is the outermost; or the rule needs more registers, which no program can follow.
NO_RULE, FROM_STACK_POINTER, FROM_FRAME_POINTER, OUTERMOST, COMPLEX = range(5)


@functools.lru_cache(maxsize=1 << 12)
def pack_rule(kind: int, size: int, return_at: int, saved_at: int) -> int:
    """A compact rule as one number for the table, or 0 if it does not fit."""
    packed = 0
    for field, bits in ((-saved_at, DISTANCE_BITS), (-return_at, DISTANCE_BITS), (size, SIZE_BITS), (kind, KIND_BITS)):
        if field >> bits:
            return 0
        packed = packed << bits | field
    return packed


def checksum_term(after: int, packed_rule: int) -> int:
    """What one frame adds to a walk's checksum."""
    return packed_rule * (after * MULTIPLIER | 1) & U64


class RuleTable:
    """The unwinder's side of one probe's table. It takes over the descriptor of the map."""

    def __init__(self, handle: Handle, of_runtimes: bytes) -> None:
        with handle:
            memory = mmap.mmap(handle.fd, MAP_SIZE)
        memory[RUNTIMES_AT : RUNTIMES_AT + len(of_runtimes)] = of_runtimes
        self._words = memoryview(memory).cast("Q")

    def forget_all_described(self) -> None:
        self._words.cast("B")[DESCRIBED_AT:RUNTIMES_AT] = bytes(RUNTIMES_AT - DESCRIBED_AT)

    def forget_described(self, identity: int) -> None:
        self._words[DESCRIBED_AT // WORD + identity % DESCRIBED_WORDS] = 0

    def put(self, family: int, after: int, packed_rule: int) -> None:
        """Store the rule for the code just before an address."""
        hashed = (after + family) * MULTIPLIER & U64
        index, tag = hashed >> _INDEX_SHIFT, (hashed >> _TAG_SHIFT) & _TAG_MASK
        self._words[index] = (tag << RULE_BITS) | packed_rule
