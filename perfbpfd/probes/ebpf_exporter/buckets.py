"""The bounds of a histogram's buckets, computed and printed as ebpf_exporter does. Stored series match on the text."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from decimal import Decimal

from perfbpfd.base.errors import Problem
from perfbpfd.probes.ebpf_exporter.spec import Buckets

MOST_SLOTS = 1000
FIXED = "fixed"
# By `bucket_type`, the bound of a slot before the multiplier.
BOUNDS: dict[str, Callable[[int], float]] = {
    "exp2": lambda slot: 2.0**slot,
    "exp2zero": lambda slot: 2.0 ** (slot - 1) if slot else 0.0,
    "linear": float,
    FIXED: float,
}
# Go prints a number with an exponent unless that would be one of these.
_PLAIN_EXPONENTS = range(-4, 6)


def buckets(type_: str, slots: Sequence[int], multiplier: float) -> Buckets:
    """Raises Problem."""
    if not 0 < len(slots) <= MOST_SLOTS or (len(slots) == 1 and type_ != FIXED):
        hint = "give bucket_keys" if type_ == FIXED else "make bucket_max greater than bucket_min"
        raise Problem(f"this histogram has {len(slots):,} buckets", f"{hint}; the limit is {MOST_SLOTS:,}")
    try:
        bounds = tuple(BOUNDS[type_](slot) * multiplier for slot in slots)
    except OverflowError:
        bounds = (float("inf"),)
    if any(lower >= upper for lower, upper in itertools.pairwise((*bounds, float("inf")))):
        raise Problem("the bounds of this histogram do not rise, or grow past any number", "check its buckets' slots")
    return Buckets(tuple(slots), bounds, multiplier)


def as_in_go(bound: float) -> str:
    """The shortest text that reads back as the same number: `1`, `0.000128`, `1e-06`, `1.048576e+06`."""
    number = Decimal(repr(bound)).normalize()
    if number.adjusted() in _PLAIN_EXPONENTS:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03d}"
