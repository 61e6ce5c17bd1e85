"""Draws one frame of `perfbpfd top`. Rates come from the difference between two summaries of the daemon."""

from __future__ import annotations

from rich.console import Group
from rich.table import Table
from rich.text import Text

from perfbpfd.base.errors import ProbeState
from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.cli.terminal import STATE_STYLES, table, text
from perfbpfd.outputs.export.human_text import amount, label_text, quantile, sparkline
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.outputs.export.summary import Summary

_SPARKLINE_WIDTH = 12
_NARROWEST_NAMES = 12
# Lines of the terminal that are kept for the heading and the prompt, and for the note on a probe that is not attached.
_RESERVED_LINES = 4
_LINES_PER_NOTE = 3
_HEADINGS = (">RATE/S", ">TOTAL", ">P50", ">P99", "HISTOGRAM", ">LOST", ">TIME/HIT")


@frozen
class _Row:
    """One line of the table: a name, and a cell under each of the headings."""

    name: Text
    cells: list[str]


def _rate(metric: Summary, now: float, before: float | None, seconds: float) -> float | None:
    """The growth per second, or None if that is unknown or means nothing."""
    if before is None or not seconds or not METRIC_TYPES[metric["type"]].is_cumulative:
        return None
    return max(now - before, 0) / seconds


def _number_cells(metric: Summary, value: float, rate: float | None, buckets: list[int]) -> list[str]:
    """The cells under every heading before LOST."""
    # A histogram's value is a count of hits, which has no unit.
    name_for_unit = "" if buckets else metric["name"]
    return [
        "" if rate is None else amount(rate, name_for_unit),
        amount(value, name_for_unit),
        quantile(0.5, metric, buckets),
        quantile(0.99, metric, buckets),
        sparkline(buckets, _SPARKLINE_WIDTH),
    ]


def _busiest_series(metric: Summary, earlier: Summary | None, seconds: float) -> list[tuple[Summary, float | None]]:
    """The metric's labelled series with their rates, the busiest first."""
    earlier_values = {label_text(series["labels"]): series["value"] for series in earlier["top"]} if earlier else {}
    # A series that the earlier summary lacks began at 0, unless that summary was cut short.
    earlier_is_complete = earlier is not None and earlier["series"] == len(earlier["top"])
    rated = []
    for series in metric["top"]:
        if series["labels"]:
            before = earlier_values.get(label_text(series["labels"]), 0 if earlier_is_complete else None)
            rated.append((series, _rate(metric, series["value"], before, seconds)))
    return sorted(rated, key=lambda pair: (pair[1] or 0, pair[0]["value"]), reverse=True)


def _time_per_hit(probe: Summary, earlier: Summary | None) -> str:
    """The time of all its programs in the last interval, per hit. A user's own program has runs for hits."""
    if not (earlier and "runs" in earlier and "runs" in probe):
        return ""
    hits = probe["books"].get("hits", probe["runs"]) - earlier["books"].get("hits", earlier["runs"])
    nanoseconds = probe["run_time_ns"] - earlier["run_time_ns"]
    return amount(nanoseconds / hits / 1e9, "seconds") if hits > 0 and nanoseconds > 0 else "-"


def _total_row(probe: Summary, metric: Summary, earlier: Summary | None, seconds: float, cost: str) -> _Row:
    """The row for a whole metric."""
    name = probe["name"] if len(probe["metrics"]) == 1 else metric["name"].removeprefix("perfbpfd_")
    rate = _rate(metric, metric["total"], earlier["total"] if earlier else None, seconds)
    lost = sum(probe["lost"].values()) + probe["books"].get("events_lost", 0)
    lost_cell = amount(lost) if probe["lost"] or lost else "-"
    cells = [*_number_cells(metric, metric["total"], rate, metric["buckets"]), lost_cell, cost]
    return _Row(text(name, "bold red" if lost else "bold"), cells)


def _series_rows(metric: Summary, earlier: Summary | None, seconds: float, room: int) -> list[_Row]:
    """Up to `room` rows for the busiest series. If some do not fit, the last row says how many."""
    busiest = _busiest_series(metric, earlier, seconds)
    shown = busiest if len(busiest) <= room else busiest[: max(room - 1, 0)]
    rows = []
    for series, rate in shown:
        cells = [*_number_cells(metric, series["value"], rate, series["buckets"]), "", ""]
        rows.append(_Row(text("  " + label_text(series["labels"]), "cyan"), cells))
    hidden = metric["series"] - len(shown)
    if room and busiest and hidden > 0:
        rows.append(_Row(text(f"  and {hidden:,} more", "dim"), [""] * len(_HEADINGS)))
    return rows


def _table(rows: list[_Row], width: int) -> Table:
    """Lay out the rows. Empty columns are left out, and the names get all the room that the numbers leave."""

    def column_width(column: int) -> int:
        return max(len(_HEADINGS[column].lstrip(">")), *(len(row.cells[column]) for row in rows))

    used = [column for column in range(len(_HEADINGS)) if any(row.cells[column] for row in rows)]
    width_of_numbers = sum(1 + column_width(column) for column in used)
    result = table("PROBE", *(_HEADINGS[column] for column in used))
    names = result.columns[0]
    names.no_wrap = True
    names.overflow = "ellipsis"
    names.max_width = max(width - width_of_numbers - 1, _NARROWEST_NAMES)
    for row in rows:
        result.add_row(row.name, *(row.cells[column] for column in used))
    return result


def _note(probe: Summary) -> Text:
    first_line = probe["cause"].partition("\n")[0]
    return text(f"{probe['name']} {probe['state']}: {first_line}", STATE_STYLES[ProbeState(probe["state"])])


def render(now: Summary, before: Summary, width: int, height: int) -> Group:
    """One frame for a terminal of this size. The metrics with labels share the spare lines equally."""
    seconds = now["time"] - before["time"]
    earlier_metrics = {metric["name"]: metric for probe in before["probes"] for metric in probe["metrics"]}
    metrics = [metric for probe in now["probes"] for metric in probe["metrics"]]
    labelled = [metric for metric in metrics if any(series["labels"] for series in metric["top"])]
    notes = [_note(probe) for probe in now["probes"] if probe["state"] != ProbeState.ATTACHED]
    spare_lines = max(height - _RESERVED_LINES - len(metrics) - _LINES_PER_NOTE * len(notes), 0)
    room_per_metric = spare_lines // max(len(labelled), 1)

    rows = []
    earlier_probes = {probe["name"]: probe for probe in before["probes"]}
    for probe in now["probes"]:
        cost = _time_per_hit(probe, earlier_probes.get(probe["name"]))
        for metric in probe["metrics"]:
            earlier = earlier_metrics.get(metric["name"])
            rows.append(_total_row(probe, metric, earlier, seconds, cost))
            rows += _series_rows(metric, earlier, seconds, room_per_metric)
    if not now["ready"]:
        notes.append(text(now.get("refused", "the daemon is still starting")))
    return Group(_table(rows, width), *notes)
