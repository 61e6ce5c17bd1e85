"""A snapshot as plain data, for people: what `status`, `top` and the status page show."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import Any

from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.metric_types import bucket_columns
from perfbpfd.outputs.export.snapshot import ProbeStatus, Snapshot

# What `summarize` returns, or a part of that: one probe, one metric or one series.
Summary = dict[str, Any]

# A summary has this many of each metric's series, the largest first.
TOP_SERIES = 100


def _metric(family: Family) -> Summary:
    """Summarize one metric. For a histogram, `total` and each series' `value` are counts of hits."""
    buckets = bucket_columns(family)
    values = list(map(sum, zip(*buckets, strict=True))) if buckets else family.scaled(family.columns[0])
    largest = heapq.nlargest(TOP_SERIES, range(len(values)), key=values.__getitem__)
    return {
        "name": family.name,
        "type": family.type,
        "series": len(family.series),
        "total": sum(values),
        "bounds": [float(bound) for bound in family.bounds],
        "buckets": [sum(column) for column in buckets],
        "top": [
            {
                "labels": dict(zip(family.labels, family.series[row], strict=True)),
                "value": values[row],
                "buckets": [column[row] for column in buckets],
            }
            for row in largest
        ],
    }


def _probe(probe: ProbeStatus) -> Summary:
    plain = {name: value for name, value in vars(probe).items() if name != "families"}
    return {**plain, "verdict": probe.verdict, "metrics": [_metric(family) for family in probe.families]}


def summarize(snapshot: Snapshot, run_times: Mapping[str, tuple[int, int]] | None = None) -> Summary:
    """The snapshot as JSON-ready data, with only the largest series of each metric.

    `run_times` has, by probe, the nanoseconds that its programs have run and how often.
    """
    probes = [_probe(probe) for probe in snapshot.probes]
    for probe in probes:
        if run_times and probe["name"] in run_times:
            probe["run_time_ns"], probe["runs"] = run_times[probe["name"]]
    return {
        "time": snapshot.time,
        "ready": snapshot.ready,
        "probes": probes,
    }


def books_with_lost(probe: Summary) -> dict[str, int]:
    """A probe's books, and under "lost" its losses for all reasons together, if it keeps count of those."""
    books = dict(probe["books"])
    if probe["lost"]:
        books["lost"] = sum(probe["lost"].values())
    return books
