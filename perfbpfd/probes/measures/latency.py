"""`latency`: a histogram of the time between two hooks."""

from __future__ import annotations

from perfbpfd.probes.measures.histogram import Histogram


class Latency(Histogram):
    name = "latency"
    help = "The time from entry to return, or from one hook to another"
    options = (
        *("value", "buckets", "exemplar", "split"),
        *("key", "from", "until", "restart", "after_skip", "timeout", "max_pending"),
    )
    implied_value = "latency"
    times_calls = True


MEASURES = [Latency()]
