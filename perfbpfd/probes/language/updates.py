"""The steps by which a hit changes a series. Measures choose them, and compiler/emit/metrics.py turns them into C.

Each step names words of the series by their position.
"""

from __future__ import annotations

from perfbpfd.base.frozen import frozen

# How far the upper half of a wide value is shifted.
HALF_WORD_BITS = 32


@frozen
class CountHit:
    word: int


@frozen
class CountInBucket:
    """Count the hit in the first word whose limit the value does not pass, or else in the word after them all.

    With `native_edges`, go on from there by as many words as the value has steps among the native buckets.
    """

    limits: tuple[int, ...]
    native_edges: tuple[int, ...] = ()


@frozen
class AddValue:
    """Add the value to `word`. With `upper_word`, its upper half goes there instead.

    The daemon can tell how much a word has grown only while that is less than 2**64 between two reads.
    Split in halves, even the largest values take 2**32 hits to get there.
    """

    word: int
    upper_word: int | None


@frozen
class KeepLatest:
    """Store the value and the time, and then count the hit: a reader that sees the count grow finds the value."""

    count_word: int
    value_word: int
    time_word: int


@frozen
class AddSplit:
    """Add the time that the call's thread spent in each of these states, to the words from `first_word` on."""

    first_word: int
    states: tuple[str, ...]


Update = CountHit | CountInBucket | AddValue | KeepLatest | AddSplit
