"""The sink that turns a stream's rows into lines of JSON, for the event log and for `tail`."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.outputs.export.event_bus import EventBatch
from perfbpfd.outputs.export.json_lines import Formatter
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.records import Rows
from perfbpfd.running.parts.base import Part


class EventLines(Part):
    """Prints `columns` of the rows of the stream at `placeholder`. Each line begins with its time and `heading`."""

    sends_events = True

    def __init__(self, placeholder: int, heading: dict[str, str], columns: Sequence[CapturedColumn]) -> None:
        self.topics = {column.printer.topic for column in columns}
        self._placeholder = placeholder
        self._formatter = Formatter(heading, columns)
        self._may_wait = any(column.printer.may_wait for column in columns)

    @property
    def name(self) -> str:
        return f"lines {int(self._placeholder)}"

    def open(self) -> None:
        self._account = EventAccount(self.around.totals.journal)
        self.around.sinks[self._placeholder].append(self._take)

    def tune(self, newer: EventLines) -> None:
        self.topics, self._formatter, self._may_wait = newer.topics, newer._formatter, newer._may_wait

    def _take(self, rows: Rows) -> None:
        context, formatter = self.around.context, self._formatter

        def print_lines() -> bytes:
            (fields, times), offset = rows.unpack(), wall_clock_offset()
            return formatter.lines(fields, [(time + offset) / 1e9 for time in times], context.names)

        self._account.delivered(rows.records, context.bus.has_log)
        batch = EventBatch(self.around.probe, rows.records, rows.size, print_lines, self._may_wait, self._account)
        context.bus.publish(batch)
