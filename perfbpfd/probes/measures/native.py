"""`buckets: native`: a histogram that has both Prometheus's exponential buckets and classic ones.

The edges of both kinds cut the values into *cells*, and a hit is counted in one. So both kinds are exact, and always
have the same hits. A cell's number is the sum of its classic bucket's and of its step among the native buckets.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from fractions import Fraction

from perfbpfd.outputs.export.family import NativeBuckets
from perfbpfd.probes.language import native_buckets


@functools.lru_cache(maxsize=64)
def _cells(factor: Fraction, limits: tuple[int, ...]) -> dict[int, tuple[int, int]]:
    """For each cell that can have hits, in order, its classic bucket and its step."""
    last_values = native_buckets.last_value_of_each_step(factor)
    ends = sorted({*last_values, *limits})
    pairs = [(bisect.bisect_left(limits, end), bisect.bisect_left(last_values, end)) for end in ends]
    return {bucket + step: (bucket, step) for bucket, step in pairs}


def _added(columns: Sequence[Sequence[int]], rows: int) -> Sequence[int]:
    return list(map(sum, zip(*columns, strict=True))) if columns else [0] * rows


def split_cells(
    factor: Fraction, limits: tuple[int, ...], columns: Sequence[Sequence[int]]
) -> tuple[list[Sequence[int]], NativeBuckets]:
    """From a column for each cell, one for each classic bucket, and the native buckets that have hits."""
    by_bucket: list[list[Sequence[int]]] = [[] for _ in range(len(limits) + 1)]
    by_step: dict[int, list[Sequence[int]]] = {}
    for cell, (bucket, step) in _cells(factor, limits).items():
        if any(columns[cell]):
            by_bucket[bucket].append(columns[cell])
            by_step.setdefault(step, []).append(columns[cell])
    rows, before_first = len(columns[0]), native_buckets.first_bucket(factor) - 1
    zeros = _added(by_step.pop(0, []), rows)
    native = NativeBuckets(zeros, {before_first + step: _added(cells, rows) for step, cells in by_step.items()})
    return [_added(cells, rows) for cells in by_bucket], native
