"""Reading a journal of version 1 into today's tables.

Its header is the magic, the version and the offset of its one record, with tallies from byte 64. The record is
its length, its CRC-32, and JSON with each ledger whole and the last reading of everything that feeds it.
"""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any

from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.measures import measures
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.journal import MAGIC, Contents, Damaged, Tally, read_exactly

_HEADER = struct.Struct("=8sQQ40x8Q")
_RECORD = struct.Struct("=QQ")
_TALLIES = (
    Tally.DELIVERED,
    Tally.ORPHANED,
    Tally.UNWRITTEN,
    Tally.MISSED,
    Tally.RING_LOST,
    Tally.LOADS,
    Tally.UNLOADS,
    Tally.MISSED_MARK,
)


class OldJournal:
    """Raises Damaged, or OSError if it cannot be read just now. It leaves the journal as it is."""

    def __init__(self, handle: Handle) -> None:
        magic, version, offset, *tallies = _HEADER.unpack(read_exactly(handle, 0, _HEADER.size))
        length, checksum = _RECORD.unpack(read_exactly(handle, offset, _RECORD.size))
        body = read_exactly(handle, offset + _RECORD.size, length)
        if (magic, version, checksum) != (MAGIC, 1, zlib.crc32(body)):
            raise Damaged
        try:
            self._state: dict[str, Any] = json.loads(body)
        except ValueError:
            raise Damaged from None
        self._tallies = dict(zip(_TALLIES, tallies, strict=True))
        # That version did not count the lines that it wrote, so none is taken to have been waiting.
        self._tallies[Tally.WRITTEN] = self._tallies[Tally.DELIVERED] - self._tallies[Tally.UNWRITTEN]

    def of_probe(self, spec: ProbeSpec, generation: str, maps: MapsDescription) -> Contents | None:
        """The journal of a probe whose maps are stored under `generation`. None if its metric now has other columns."""
        tables: Tables = {names.PROBE_TABLE: {"current": generation}, names.MAPS_TABLE: {generation: maps.dump()}}
        if maps.arena is None:
            for metric, stored in enumerate(self._state.get("tables", ())):
                tables[names.totals_table(metric)] = _totals(stored["ledger"])
                tables[names.keys_table(generation, metric)] = stored["seen"]
            return Contents(self._tallies, tables)
        measure = measures()[spec.metrics[0].measure.kind]
        if len(maps.arena.metrics[0].feeds) != measure.columns(spec.metrics[0].measure):
            return None
        return Contents(self._tallies, tables | self._arena_tables(generation, measure.keeps_latest))

    def _arena_tables(self, generation: str, keeps_latest: bool) -> Tables:
        """The totals of a generated probe, and the last reading of each series in its arena."""
        if not self._state:
            return {}
        tables: Tables = {}
        series = [tuple(labels) for labels in self._state["ledger"]["series"]]
        totals = _totals(self._state["ledger"])
        if keeps_latest:
            tables[names.latest_table(0)] = {labels: numbers[1:] for labels, numbers in totals.items()}
            totals = {labels: numbers[:1] for labels, numbers in totals.items()}
        tables[names.totals_table(0)] = totals
        table_names = names.cpus_table(generation, 0), names.slots_table(generation, 0)
        for table, (seen, rows) in zip(table_names, self._state["slots"], strict=False):
            tables[table] = _feeders(seen[:1] if keeps_latest else seen, rows, series)
        return tables

    def of_inventory(self) -> Contents:
        if not self._state:
            return Contents(self._tallies)
        tables = {names.totals_table(0): _totals(self._state["ledger"]), names.RUN_TIMES_TABLE: self._state["seen"]}
        return Contents(self._tallies, tables)


def _totals(ledger: dict[str, Any]) -> dict[tuple[str, ...], list[int]]:
    rows = zip(*ledger["columns"], strict=True)
    return {tuple(labels): list(row) for labels, row in zip(ledger["series"], rows, strict=True)}


def _feeders(seen: list[list[int]], rows: list[int], series: list[tuple[str, ...]]) -> dict[int, list[Any]]:
    """`seen` has a list for each word of a series. A row of -1 means that the label set was not known."""
    readings = zip(rows, zip(*seen, strict=True), strict=True)
    return {index: [series[row] if row >= 0 else None, list(words)] for index, (row, words) in enumerate(readings)}
