"""From the samples in a probe's rings to lines of JSON, for each of the two kinds of probe."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.compiling.compiler.description import MapId, RecordFormat
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.compiling.loaders.short_records import without_padding
from perfbpfd.compiling.loaders.tables import Output
from perfbpfd.kernel import perf
from perfbpfd.outputs.export.json_lines import Formatter, Row
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.values import Names
from perfbpfd.ringbuf import RAW_PAYLOAD, Records

TIMED_SAMPLES = perf.SAMPLE_RAW | perf.SAMPLE_TIME
# A sample with its time: after the header, the time and the size of the payload that follows.
_TIMED_SAMPLE = struct.Struct("=8xQI")
# The keys that every line of a user's program has. A field whose name is taken gets `_` after it.
_HEADING = ("timestamp", "probe", "output")


class EventFormat:
    """How to read the samples of one perf event array."""

    # What the kernel is to put into each sample.
    sample_type: int
    # Whether the program keeps count of the records that did not fit.
    books_its_losses: bool

    def __init__(self, heading: dict[str, str], columns: Sequence[CapturedColumn]) -> None:
        self._formatter = Formatter(heading, columns)
        self.topics = {column.printer.topic for column in columns}
        self.may_wait = any(column.printer.may_wait for column in columns)

    def _rows(self, batches: Sequence[Records]) -> tuple[Sequence[Row], Sequence[int]]:
        """Each sample's fields and its monotonic time, the oldest first."""
        raise NotImplementedError

    def lines(self, batches: Sequence[Records], names: Names) -> bytes:
        return self._lines(*self._rows(batches), names)

    def _lines(self, rows: Sequence[Row], times: Sequence[int], names: Names) -> bytes:
        offset = wall_clock_offset()
        return self._formatter.lines(rows, [(time + offset) / 1e9 for time in times], names)


class _GeneratedFormat(EventFormat):
    """The events of a generated probe, whose records begin with their time."""

    sample_type = perf.SAMPLE_RAW
    books_its_losses = True

    def __init__(self, probe: str, record: RecordFormat) -> None:
        super().__init__({"probe": probe}, record.columns)
        self._sample = struct.Struct(f"={RAW_PAYLOAD}x{record.format.removeprefix('=')}")

    def _rows(self, batches: Sequence[Records]) -> tuple[Sequence[Row], Sequence[int]]:
        unpack = self._sample.unpack_from
        rows = [unpack(records.data, at) for records in batches for at in records.starts.get(perf.RECORD_SAMPLE, ())]
        if len(batches) > 1:
            rows.sort()
        return rows, [row[0] for row in rows]


def timed_payloads(batches: Sequence[Records]) -> list[tuple[int, bytes]]:
    """The time and the content of each sample that has TIMED_SAMPLES, the oldest first."""
    samples = []
    for records in batches:
        for at in records.starts.get(perf.RECORD_SAMPLE, ()):
            time, size = _TIMED_SAMPLE.unpack_from(records.data, at)
            start = at + _TIMED_SAMPLE.size
            samples.append((time, without_padding(records.data[start : start + size])))
    return sorted(samples)


class ProgramFormat(EventFormat):
    """One output of a user's program. For a perf event array, the kernel adds the time."""

    sample_type = TIMED_SAMPLES
    books_its_losses = False

    def __init__(self, probe: str, output: Output) -> None:
        columns, taken = [], set(_HEADING)
        for column in output.record.columns():
            name = column.name
            while name in taken:
                name += "_"
            taken.add(name)
            columns.append(replace(column, name=name, fault=(len(output.record.fields), column.position)))
        super().__init__({"probe": probe, "output": output.name}, columns)
        self._record = output.record

    def _row(self, payload: bytes) -> Row:
        """The fields, and then a bit for each that is missing, since a program may leave out the end of a struct."""
        record, size = self._record, len(payload)
        missing = (n for n, field in enumerate(record.fields) if not field.is_in(size)) if size < record.size else ()
        return [*record.row(payload), sum(1 << position for position in missing)]

    def _rows(self, batches: Sequence[Records]) -> tuple[Sequence[Row], Sequence[int]]:
        samples = timed_payloads(batches)
        return [self._row(payload) for _, payload in samples], [time for time, _ in samples]

    def lines_at(self, payloads: Sequence[bytes], time: int, names: Names) -> bytes:
        """The lines for records that have no time of their own."""
        return self._lines(list(map(self._row, payloads)), [time] * len(payloads), names)


def event_formats(build: Build) -> dict[int, EventFormat]:
    """The format of each of a probe's outputs, by its placeholder."""
    probe, arena = build.plan.spec.name, build.plan.arena
    if build.exports:
        return {output.placeholder: ProgramFormat(probe, output) for output in build.exports.outputs}
    return {MapId.EVENTS: _GeneratedFormat(probe, arena.event)} if arena and arena.event else {}
