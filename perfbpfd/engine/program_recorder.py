"""Reading a user's own program: its tables and its perf outputs."""

from __future__ import annotations

import functools
import struct
import time
from dataclasses import replace
from typing import Any

from perfbpfd.base.quantities import signed
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.engine.recorder import Reading, Recorder
from perfbpfd.export.events import Formatter, wall_clock_offset
from perfbpfd.export.snapshot import Family
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.columns import CapturedColumn, LabelSet, label_set
from perfbpfd.language.layout import round_up
from perfbpfd.language.values import Names, Topic
from perfbpfd.loaders.build import Build
from perfbpfd.loaders.tables import ExportedMap, Exports, Output
from perfbpfd.measures import measures
from perfbpfd.readers.ledger import Ledger
from perfbpfd.ringbuf import Records

_TIMED_SAMPLE = struct.Struct("=8xQI")
_HEADING = ("timestamp", "probe", "output")


class TableReader:
    """The program owns the table and may delete from it: a value that has fallen has begun again from 0."""

    def __init__(self, exported: ExportedMap, table: bpf.Map, max_series: int) -> None:
        self.exported, self._table, self._max_series = exported, table, max_series
        bounds = exported.export.measure.bounds
        self.ledger = Ledger(len(bounds) + 1, len(exported.labels), max_series)
        self.seen: dict[bytes, int] = {}
        self.labels: dict[bytes, LabelSet] = {}

    def _value(self, raw: bytes) -> int:
        """Summed over CPUs, if the table has a value for each."""
        exported = self.exported
        offsets = range(0, len(raw), round_up(exported.value.size, 8))
        return sum(signed(exported.value.row(raw, offset)[exported.value_position]) for offset in offsets)

    def read(self, names: Names) -> None:
        exported, now = self.exported, time.monotonic()
        values = {key: self._value(raw) for key, raw in self._table.items()}
        is_gauge = exported.export.type == "gauge"
        if is_gauge:
            self.ledger, self.seen = Ledger(1, len(exported.labels), self._max_series), {}
        if not exported.labels and not is_gauge:
            self.ledger.row((), now)
        for key, value in values.items():
            before = self.seen.get(key, 0)
            if value == before and not is_gauge:
                continue
            fields = exported.key.row(key)
            if key not in self.labels:
                self.labels[key] = label_set(exported.labels, fields, names)
            row = self.ledger.row(self.labels[key], now)
            slot = 0 if exported.bucket_position is None else signed(fields[exported.bucket_position])
            column = min(max(slot if exported.export.linear else slot - 1, 0), len(self.ledger.columns) - 1)
            self.ledger.columns[column][row] += (
                value if is_gauge else max(value - before if value > before else value, 0)
            )
            self.ledger.touched[row] = now
        self.seen = values
        self.labels = {key: labels for key, labels in self.labels.items() if key in values}

    def family(self, spec: ProbeSpec) -> Family:
        export = self.exported.export
        return Family(
            measures()[export.measure.kind].metric(f"{spec.name}_{export.name}", export.measure),
            export.type,
            export.help.strip() or spec.help.strip() or f"The table {export.map} of the program {spec.name}",
            tuple(column.name for column in self.exported.labels),
            *self.ledger.snapshot(),
            export.measure.factor,
            export.measure.bounds,
        )


def _columns(output: Output) -> list[CapturedColumn]:
    return [replace(each, name=each.name + "_") if each.name in _HEADING else each for each in output.record.columns()]


class ProgramRecorder(Recorder):
    @property
    def _exports(self) -> Exports:
        assert self.exports
        return self.exports

    def open(self, build: Build, saved: dict[str, Any] | None, inherited: dict[str, Handle]) -> None:
        spec = self.plan.spec
        self._tables = [TableReader(each, self.maps[each.placeholder], spec.max_series) for each in self._exports.maps]
        for table, state in zip(self._tables, (saved or {}).get("tables", ()), strict=False):
            table.ledger.restore(state["ledger"], time.monotonic())
            table.seen = {bytes.fromhex(key): value for key, value in state["seen"].items()}
        self._lost_by_rings = 0
        for output in self._exports.outputs:
            formatter = Formatter({"probe": spec.name, "output": output.name}, _columns(output))
            self.add_output(
                output.placeholder, functools.partial(self._lines, output, formatter), inherited, timed=True
            )

    def update(self, build: Build) -> None:
        super().update(build)
        for table, exported in zip(self._tables, self._exports.maps, strict=True):
            table.exported = exported

    def _lines(self, output: Output, formatter: Formatter, batches: list[Records]) -> bytes:
        samples, offset = [], wall_clock_offset()
        for records in batches:
            for at in records.starts.get(perf.RECORD_SAMPLE, ()):
                when, size = _TIMED_SAMPLE.unpack_from(records.data, at)
                payload = records.data[at + _TIMED_SAMPLE.size : at + _TIMED_SAMPLE.size + size]
                samples.append((when, payload.ljust(output.record.size, b"\0")))
        samples.sort()
        rows = [output.record.row(payload) for _, payload in samples]
        return formatter.lines(rows, [(when + offset) / 1e9 for when, _ in samples], self.names)

    def topics(self) -> set[Topic | None]:
        return {column.printer.topic for each in self._exports.maps for column in each.labels}

    def read(self) -> None:
        for table in self._tables:
            table.read(self.names)
        # The program may delete a key at any time, so what a scrape shows is put on record first.
        self.checkpoint()
        lost = sum(reader.rings.lost() for reader in self.readers)
        self.journal.add("ring_lost", lost - self._lost_by_rings)
        self._lost_by_rings = lost

    def checkpoint(self) -> None:
        if self.journal.is_kept:
            states = (
                {
                    "ledger": table.ledger.dump(),
                    "seen": {key.hex(): value for key, value in table.seen.items()},
                }
                for table in self._tables
            )
            self.journal.save({"tables": list(states)})

    def forget_labels(self) -> None:
        for table in self._tables:
            table.labels = {}

    def sweep(self) -> None:
        self.read()
        for table in self._tables:
            if table.exported.labels:
                keyed = set(map(table.ledger.find, table.labels.values()))
                table.ledger.retire(time.monotonic(), self.plan.spec.expire, keyed)

    def reading(self) -> Reading:
        self.drain()
        self.read()
        books = {"series": sum(len(table.ledger) for table in self._tables)}
        if self.readers:
            books |= self.event_books(self.journal["ring_lost"])
        return Reading(books, {}, tuple(table.family(self.plan.spec) for table in self._tables))
