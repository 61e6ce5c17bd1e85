"""Events as lines of JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.values import Names

# How every line begins.
LINE_START = b'{"timestamp":'

# The raw fields of one event.
Row = Sequence[Any]


class Formatter:
    """Prints the events of one probe. For speed it works column by column, and prints each distinct value once."""

    def __init__(self, heading: dict[str, str], columns: Sequence[CapturedColumn]) -> None:
        self._columns = columns
        constants = "".join(f",{json.dumps(name)}:{json.dumps(text)}" for name, text in heading.items())
        fields = "".join(f",{json.dumps(column.name)}:%s" for column in columns)
        self._template = f"{LINE_START.decode()}%.6f{constants}{fields}}}\n"

    def lines(self, rows: Sequence[Row], times: Iterable[float], names: Names) -> bytes:
        """One line per row, with its Unix time."""
        fields = list(zip(*rows, strict=True))
        texts = [self._texts(column, rows, fields, names) for column in self._columns]
        return "".join(map(self._template.__mod__, zip(times, *texts, strict=False))).encode()

    @staticmethod
    def _texts(column: CapturedColumn, rows: Sequence[Row], fields: Sequence[Row], names: Names) -> Iterable[Any]:
        """One column's JSON for each row. `fields` is `rows` turned on its side."""
        values = fields[column.position]
        # All the raw fields that decide how a row's value prints.
        deciding = [values]
        if column.fold_position is not None:
            deciding.append(fields[column.fold_position])
        if column.fault and any(fields[column.fault[0]]):
            deciding.append(fields[column.fault[0]])
        if len(deciding) > 1:
            values = list(zip(*deciding, strict=True))
        elif column.printer.is_plain_number and max(values) < 1 << 63:
            return values
        one_row_each = dict(zip(values, rows, strict=True))
        shown = {value: json.dumps(column.show(row, names)) for value, row in one_row_each.items()}
        return map(shown.__getitem__, values)
