"""The weights of up to millions of stacks, in 20 bytes each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

_HASH_BYTES, _WEIGHT_BYTES = 8, 12
_BUCKETS = 4096


def _place(stack: Hashable) -> tuple[int, bytes]:
    """A stack's bucket, and the bytes that begin its record there."""
    hashed = hash(stack)
    return hashed % _BUCKETS, hashed.to_bytes(_HASH_BYTES, "little", signed=True)


class WeightIndex:
    """It knows a stack only by its 64-bit hash, so it is valid only in the process that made it."""

    def __init__(self, weights: Iterable[tuple[Hashable, int]]) -> None:
        self.total = self.stack_count = 0
        # Each is a row of records: a hash, and then a weight.
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)
        for stack, weight in weights:
            bucket, key = _place(stack)
            self._buckets[bucket] += key + weight.to_bytes(_WEIGHT_BYTES, "little", signed=True)
            self.total += weight
            self.stack_count += 1

    def weight_of(self, stack: Hashable) -> int:
        """0 for a stack that it was not given."""
        bucket, key = _place(stack)
        records = self._buckets.get(bucket, b"")
        if (position := records.find(key)) < 0:
            return 0
        start = position + _HASH_BYTES
        return int.from_bytes(records[start : start + _WEIGHT_BYTES], "little", signed=True)
