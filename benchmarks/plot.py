"""A panel of bars for each row that compares perfbpfd with another."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Row, rounded

COLUMNS, TITLE_WIDTH = 3, 36
OURS, THEIRS = "#1f6fb2", "#b4b9bf"


def _panel(axes: Axes, row: Row) -> None:
    values = list(row.figures.values())
    colours = [OURS if tool == "perfbpfd" else THEIRS for tool in row.figures]
    bars = axes.barh(list(row.figures), [max(value, 0) for value in values], color=colours, height=0.7)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.bar_label(bars, list(map(rounded, values)), padding=3, fontsize=9, bbox=backing)
    note = "; longer is better" if row.more_is_better else ""
    axes.set_title(textwrap.fill(f"{row.what} ({row.unit}{note})", TITLE_WIDTH), fontsize=9.5, loc="left")
    axes.set_xlim(0, 1.25 * max(values))
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(rows: Sequence[Row], path: Path) -> None:
    compared = [row for row in rows if len(row.figures) > 1 and not row.should_agree]
    lines = -(-len(compared) // COLUMNS)
    figure = Figure(figsize=(11.5, 0.5 + 1.3 * lines), layout="constrained")
    figure.suptitle("perfbpfd beside its peers. Shorter is better.", fontsize=11)
    for n, row in enumerate(compared, start=1):
        _panel(figure.add_subplot(lines, COLUMNS, n), row)
    figure.savefig(path, dpi=100)
