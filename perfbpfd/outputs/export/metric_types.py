"""Prometheus's types of metric, and what tells them apart."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.export.family import Family


@frozen
class MetricType:
    """One value of `Family.type`."""

    name: str
    # The endings of all the sample names that such a metric takes up, in either text format.
    sample_suffixes: tuple[str, ...]
    # The ending of the metric's name that OpenMetrics leaves out of the family's name.
    name_suffix: str = ""
    has_buckets: bool = False
    # Its values only grow, so that a rate makes sense.
    is_cumulative: bool = True

    def family_name(self, metric: str) -> str:
        """The metric's name as OpenMetrics gives it in HELP and TYPE lines."""
        return metric.removesuffix(self.name_suffix)


COUNTER = MetricType("counter", ("_total", "", "_created"), name_suffix="_total")
GAUGE = MetricType("gauge", ("",), is_cumulative=False)
HISTOGRAM = MetricType("histogram", ("", "_bucket", "_sum", "_count", "_created"), has_buckets=True)

METRIC_TYPES = {each.name: each for each in (COUNTER, GAUGE, HISTOGRAM)}


def bucket_columns(family: Family) -> Sequence[Sequence[int]]:
    """A family's column for each bucket, the last being +Inf. There are none if its type has no buckets."""
    return family.columns[: len(family.bounds) + 1] if METRIC_TYPES[family.type].has_buckets else ()


def cumulative_columns(family: Family) -> list[Sequence[int]]:
    """The same as a scrape has them: each bucket with the hits of all below it."""
    return list(itertools.accumulate(bucket_columns(family), lambda below, own: list(map(operator.add, below, own))))
