"""The table from which programs take the steps that the unwinder has learned, so that they need copy no stack.

It is a cache with one word for each hash of an address and its family of processes: a tag, and a packed move.
A program sends a checksum of the moves that it has made, so an entry that is stale or another's is found out.
"""

from __future__ import annotations

import functools
import mmap
from collections.abc import Iterable

from perfbpfd.base.quantities import U64
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.layout import WORD

INDEX_BITS, TAG_BITS = 16, 24
SIZE = WORD << INDEX_BITS
MULTIPLIER = 0x9E3779B97F4A7C15
# A packed move has these fields, the lowest first. The two distances are below the frame's address, in words.
KIND_BITS, SIZE_BITS, DISTANCE_BITS = 2, 14, 12
MOVE_BITS = KIND_BITS + SIZE_BITS + 2 * DISTANCE_BITS
# The kinds of step. It has no rule; its frame's address lies at a fixed distance from the stack pointer, or from the
# frame pointer; its frame is the outermost; or its rule needs more registers, which no program can follow.
NO_RULE, FROM_STACK_POINTER, FROM_FRAME_POINTER, OUTERMOST, COMPLEX = range(5)


@functools.lru_cache(maxsize=1 << 12)
def pack_move(kind: int, size: int, return_at: int, saved_at: int) -> int:
    """It is 0 for a move that does not fit."""
    packed = 0
    for field, bits in ((-saved_at, DISTANCE_BITS), (-return_at, DISTANCE_BITS), (size, SIZE_BITS), (kind, KIND_BITS)):
        if field >> bits:
            return 0
        packed = packed << bits | field
    return packed


def checksum(packed_moves: Iterable[int]) -> int:
    total = 0
    for move in packed_moves:
        total = (total * MULTIPLIER + move) & U64
    return total


class StepTable:
    """The unwinder's side of one probe's table. It takes over the descriptor of the map."""

    def __init__(self, handle: Handle) -> None:
        with handle:
            self._words = memoryview(mmap.mmap(handle.fd, SIZE)).cast("Q")

    def put(self, family: int, after: int, packed_move: int) -> None:
        """Give the move for the code just before an address."""
        hashed = (after + family) * MULTIPLIER & U64
        tag = hashed >> 64 - INDEX_BITS - TAG_BITS & (1 << TAG_BITS) - 1
        self._words[hashed >> 64 - INDEX_BITS] = tag << MOVE_BITS | packed_move
