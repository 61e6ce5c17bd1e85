"""One frame of `perfbpfd top`, from two summaries."""

from __future__ import annotations

from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfbpfd.cli.terminal import STATE_STYLES, table, text
from perfbpfd.export.summary import amount, label_text, quantile, sparkline

_SPARK_WIDTH = 12
_HEADINGS = (">RATE/S", ">TOTAL", ">P50", ">P99", "HISTOGRAM", ">LOST")

Data = dict[str, Any]


def _rate(metric: Data, now: float, before: float | None, seconds: float) -> float | None:
    return None if before is None or metric["type"] == "gauge" or not seconds else max(now - before, 0) / seconds


def _numbers(metric: Data, value: float, rate: float | None, buckets: list[int]) -> list[str]:
    unit = "" if buckets else metric["name"]
    shape = [
        quantile(0.5, metric, buckets),
        quantile(0.99, metric, buckets),
        sparkline(buckets, _SPARK_WIDTH),
    ]
    return ["" if rate is None else amount(rate, unit), amount(value, unit), *shape]


def _busiest(metric: Data, earlier: Data | None, seconds: float) -> list[tuple[Data, float | None]]:
    """A series that the earlier summary lacks began at 0, unless that summary was cut short."""
    known = {label_text(series["labels"]): series["value"] for series in earlier["top"]} if earlier else {}
    start = 0 if earlier and earlier["series"] == len(earlier["top"]) else None
    rated = [
        (series, _rate(metric, series["value"], known.get(label_text(series["labels"]), start), seconds))
        for series in metric["top"]
        if series["labels"]
    ]
    return sorted(rated, key=lambda pair: (pair[1] or 0, pair[0]["value"]), reverse=True)


def _table(lines: list[tuple[Text, list[str]]], width: int) -> Table:
    """Columns with nothing in them are left out, and the names get all the room that the numbers leave."""
    used = [n for n in range(len(_HEADINGS)) if any(cells[n] for _, cells in lines)]
    taken = sum(1 + max(len(_HEADINGS[n].lstrip(">")), *(len(cells[n]) for _, cells in lines)) for n in used)
    rows = table("PROBE", *(_HEADINGS[n] for n in used))
    rows.columns[0].no_wrap, rows.columns[0].overflow = True, "ellipsis"
    rows.columns[0].max_width = max(width - taken - 1, 12)
    for name, cells in lines:
        rows.add_row(name, *(cells[n] for n in used))
    return rows


def render(now: Data, before: Data, width: int, height: int) -> Group:
    seconds = now["time"] - before["time"]
    earlier = {metric["name"]: metric for probe in before["probes"] for metric in probe["metrics"]}
    metrics = [metric for probe in now["probes"] for metric in probe["metrics"]]
    troubled = [probe for probe in now["probes"] if probe["state"] != "attached"]
    labelled = sum(any(series["labels"] for series in metric["top"]) for metric in metrics)
    room = max(height - 4 - len(metrics) - 3 * len(troubled), 0) // max(labelled, 1)

    lines: list[tuple[Text, list[str]]] = []
    for probe in now["probes"]:
        lost = sum(probe["lost"].values()) + probe["books"].get("events_lost", 0)
        for metric in probe["metrics"]:
            old = earlier.get(metric["name"])
            rate = _rate(metric, metric["total"], old["total"] if old else None, seconds)
            name = probe["name"] if len(probe["metrics"]) == 1 else metric["name"].removeprefix("perfbpfd_")
            numbers = _numbers(metric, metric["total"], rate, metric["buckets"])
            lines.append(
                (text(name, "bold red" if lost else "bold"), [*numbers, amount(lost) if probe["lost"] or lost else "-"])
            )
            busiest = _busiest(metric, old, seconds)
            shown = busiest if len(busiest) <= room else busiest[: max(room - 1, 0)]
            for series, rate in shown:
                numbers = _numbers(metric, series["value"], rate, series["buckets"])
                lines.append((text("  " + label_text(series["labels"]), "cyan"), [*numbers, ""]))
            if room and busiest and metric["series"] > len(shown):
                lines.append((text(f"  and {metric['series'] - len(shown):,} more", "dim"), [""] * len(_HEADINGS)))
    notes: list[Text] = [
        text(
            f"{probe['name']} {probe['state']}: {probe['cause'].splitlines()[0]}",
            STATE_STYLES[probe["state"]],
        )
        for probe in troubled
    ]
    return Group(_table(lines, width), *notes, *([] if now["ready"] else [text("the daemon is still starting")]))
