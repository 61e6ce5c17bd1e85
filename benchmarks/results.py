"""Figures, their targets, and the table of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass


class NoFigure(Exception):
    """A probe miscounted, a guest failed or the machine was too busy, so the measurement means nothing."""


def expect(what: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise NoFigure(f"{what}: saw {seen!s:.300}, wanted {wanted!s:.300}")


@dataclass(frozen=True)
class Row:
    """`limit` is the most that perfbpfd's figure may be, and `target` says where that comes from."""

    what: str
    unit: str
    figures: dict[str, float]
    target: str = ""
    limit: float | None = None
    more_is_better: bool = False
    # The tools should show the same, so neither figure is the better one.
    should_agree: bool = False
    remark: str = ""

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and self.figures["perfbpfd"] > self.limit

    @property
    def shortfall(self) -> str:
        assert self.limit is not None
        return (
            f"{self.what}: {rounded(self.figures['perfbpfd'])} {self.unit}, above {rounded(self.limit)} ({self.target})"
        )


def rounded(number: float) -> str:
    """Three significant digits, or a whole number."""
    if abs(number - round(number)) < 1e-9:
        return f"{number:,.0f}"
    return f"{number:,.{max(2 - math.floor(math.log10(abs(number))), 0)}f}"


def table(rows: Sequence[Row]) -> str:
    """In Markdown, aligned for a terminal."""
    tools = sorted(dict.fromkeys(tool for row in rows for tool in row.figures), key=lambda tool: tool != "perfbpfd")
    has_remarks = any(row.remark for row in rows)
    lines = [["what", "unit", *tools, *[""] * has_remarks]]
    for row in rows:
        figures = (rounded(row.figures[tool]) if tool in row.figures else "" for tool in tools)
        lines.append([row.what, row.unit, *figures, *[row.remark] * has_remarks])
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
