"""The buckets of Prometheus's native histograms, as programs count into them and the daemon reads them.

Bucket N has the values above 2 ** ((N - 1) / 8), up to and including 2 ** (N / 8), in the exported unit. Those edges
repeat in each doubling of the kernel's value. So a program finds a value's *step* from its highest bit, and from how
many of eight edges the bits below that pass. Step 0 is for the value 0.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

# Prometheus's number for this resolution. Each bucket is 9% wider than the one before.
SCHEMA = 3
PER_DOUBLING = 1 << SCHEMA
_BITS = 64
LAST_STEP = 1 + _BITS * PER_DOUBLING


def _upper_edge(bucket: int, factor: Fraction) -> int:
    """The largest of the kernel's values that the bucket takes. Whole square roots keep this exact."""
    edge = math.floor(Fraction(2) ** bucket / factor**PER_DOUBLING)
    for _ in range(SCHEMA):
        edge = math.isqrt(edge)
    return edge


@functools.cache
def first_bucket(factor: Fraction) -> int:
    """The number of the bucket of step 1, which takes the kernel's value 1."""
    bucket = math.floor(math.log2(factor) * PER_DOUBLING) - 1
    while _upper_edge(bucket, factor) < 1:
        bucket += 1
    return bucket


def edges(factor: Fraction) -> tuple[int, ...]:
    """The edges within one doubling, for a value that has been shifted left until its highest bit is a word's."""
    first = first_bucket(factor) + (_BITS - 1) * PER_DOUBLING
    return tuple(_upper_edge(bucket, factor) for bucket in range(first, first + PER_DOUBLING))


def last_value_of_each_step(factor: Fraction) -> list[int]:
    """From step 0 on. Among small values, some steps take none, and have the same as the step before."""
    first = first_bucket(factor)
    return [0, *(_upper_edge(bucket, factor) for bucket in range(first, first + LAST_STEP))]
