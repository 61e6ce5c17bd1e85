"""A snapshot as plain data, for people: what `status`, `top` and the status page show."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from perfbpfd.export.snapshot import Family, ProbeStatus, Snapshot

TOP_SERIES = 100
_BARS = " ▁▂▃▄▅▆▇█"


def _metric(family: Family) -> dict[str, Any]:
    """`total` and `value` are a histogram's count, and otherwise the metric's own value."""
    buckets = family.columns[: len(family.bounds) + 1] if family.type == "histogram" else ()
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


def _probe(probe: ProbeStatus) -> dict[str, Any]:
    plain = {name: value for name, value in vars(probe).items() if name != "families"}
    return {**plain, "metrics": [_metric(family) for family in probe.families]}


def summarize(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "time": snapshot.time,
        "ready": snapshot.ready,
        "probes": [_probe(probe) for probe in snapshot.probes],
    }


def amount(value: float, metric: str = "") -> str:
    """Short, and in the unit that the metric's name ends with."""
    unit = metric.removesuffix("_total").rpartition("_")[2]
    if unit == "seconds":
        steps = [(1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
    elif unit == "bytes":
        steps = [(1024.0**power, name) for power, name in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB"), (0, "B"))]
    elif abs(value) < 100_000:
        return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:.3g}"
    else:
        steps = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")]
    step, name = next((pair for pair in steps if abs(value) >= pair[0]), steps[-1])
    return f"{value / step:.0f}{name}" if abs(value / step) >= 100 else f"{value / step:.3g}{name}"


def quantile(share: float, metric: dict[str, Any], buckets: Sequence[int]) -> str:
    """The bound of the bucket that holds the quantile. Buckets say no more than that."""
    seen, total = 0, sum(buckets)
    for bound, count in zip(metric["bounds"], buckets, strict=False):
        seen += count
        if total and seen >= share * total:
            return "≤" + amount(bound, metric["name"])
    return ">" + amount(metric["bounds"][-1], metric["name"]) if total else ""


def sparkline(buckets: Sequence[int], width: int) -> str:
    step = -(-len(buckets) // width) or 1
    merged = [sum(buckets[n : n + step]) for n in range(0, len(buckets), step)]
    return "".join(_BARS[-(-8 * count // (max(merged) or 1))] for count in merged)


def label_text(labels: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())
