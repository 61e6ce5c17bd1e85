"""Numbers, quantiles, histograms and labels as short text for people."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from perfbpfd.outputs.export.summary import Summary

_LARGEST_WRITTEN_OUT = 100_000
_PLAIN_MULTIPLES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_MULTIPLES_BY_UNIT: dict[str, Sequence[tuple[float, str]]] = {
    "seconds": ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")),
    "bytes": ((1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")),
}
_BARS = " ▁▂▃▄▅▆▇█"


def _three_digits(value: float) -> str:
    """Three significant digits, but never an exponent for a large number."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def amount(value: float, metric: str = "") -> str:
    """A number in short form, such as 1.5ms or 12KiB, in the unit with which the metric's name ends."""
    unit = metric.removesuffix("_total").rpartition("_")[2]
    if unit not in _MULTIPLES_BY_UNIT and abs(value) < _LARGEST_WRITTEN_OUT:
        return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else _three_digits(value)
    multiples = _MULTIPLES_BY_UNIT.get(unit, _PLAIN_MULTIPLES)
    size, suffix = next(((size, suffix) for size, suffix in multiples if abs(value) >= size), multiples[-1])
    return _three_digits(value / size) + suffix


def quantile(share: float, metric: Summary, buckets: Sequence[int]) -> str:
    """The bound of the bucket that holds the quantile, such as ≤5ms. Buckets tell no more than that."""
    total = sum(buckets)
    if not total:
        return ""
    for bound, up_to_bound in zip(metric["bounds"], itertools.accumulate(buckets), strict=False):
        if up_to_bound >= share * total:
            return "≤" + amount(bound, metric["name"])
    return ">" + amount(metric["bounds"][-1], metric["name"])


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def sparkline(buckets: Sequence[int], width: int) -> str:
    """A histogram as at most `width` bars on one line. Only a bar with no hits at all is blank."""
    if not buckets:
        return ""
    buckets_per_bar = _divide_rounding_up(len(buckets), width)
    counts = [sum(buckets[first : first + buckets_per_bar]) for first in range(0, len(buckets), buckets_per_bar)]
    largest = max(counts) or 1
    tallest_bar = len(_BARS) - 1
    return "".join(_BARS[_divide_rounding_up(tallest_bar * count, largest)] for count in counts)


def label_text(labels: dict[str, str]) -> str:
    """A series' labels on one line, as in `comm=bash unit=ssh.service`."""
    return " ".join(f"{name}={value}" for name, value in labels.items())
