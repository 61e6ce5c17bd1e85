"""What a configuration asks of one measure."""

from __future__ import annotations

from dataclasses import field
from fractions import Fraction

from perfbpfd.base.errors import NOWHERE, Place
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.syntax import Expr

# The kinds of measure that need more of the compiler than a series of totals.
OUTSTANDING, SPLIT = "outstanding", "split"


@frozen
class MeasureSpec:
    """A kind of measure, by its name in `measures()`, with its options."""

    kind: str = "count"
    value: Expr | None = None
    unit: str = ""
    # What one of the kernel's units is in the exported unit, such as 1e-9 from nanoseconds to seconds.
    factor: Fraction = Fraction(1)
    # A histogram's inclusive upper bounds, in the exported unit.
    bounds: tuple[Fraction, ...] = ()
    place: Place = field(default=NOWHERE, compare=False)
    # The histogram has Prometheus's exponential buckets as well.
    is_native: bool = False
