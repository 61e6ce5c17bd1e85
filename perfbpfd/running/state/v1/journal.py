"""Reading a journal of version 1 into today's tables.

Its header is the magic, the version and the offset of its one record, with tallies from byte 64. The record is
its length, its CRC-32, and JSON with each ledger whole and the last reading of everything that feeds it.
"""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from perfbpfd.kernel.syscalls import Handle
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import MAGIC, Contents, Damaged, Tally, read_exactly
from perfbpfd.running.state.v1.names import hash_of, object_text

_HEADER = struct.Struct("=8sQQ40x9Q")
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
        magic, version, offset, *tallies, self._rings_opened = _HEADER.unpack(read_exactly(handle, 0, _HEADER.size))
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

    def of_arena(self, content: str, keeps_latest: bool) -> Contents:
        """The journal of a generated probe, whose maps are stored under `content`."""
        tables: Tables = {}
        if self._state:
            series = [tuple(labels) for labels in self._state["ledger"]["series"]]
            totals = _totals(self._state["ledger"])
            if keeps_latest:
                tables[names.latest_table(0)] = {labels: numbers[1:] for labels, numbers in totals.items()}
                totals = {labels: numbers[:1] for labels, numbers in totals.items()}
            tables[names.totals_table(0)] = totals
            table_names = names.cpus_table(content, 0), names.slots_table(content, 0)
            for table, (seen, rows) in zip(table_names, self._state["slots"], strict=False):
                tables[table] = _feeders(seen[:1] if keeps_latest else seen, rows, series)
        return Contents(self._tallies, tables)

    def of_program(self, content: str, outputs: Iterable[int], cpus: Sequence[int], ring_pages: int) -> Contents:
        """The journal of a user's program. `outputs` are the placeholders of its perf event arrays."""
        rings = {
            names.ring_key(output, cpu): self._ring_role(output, cpu, ring_pages) for output in outputs for cpu in cpus
        }
        tables: Tables = {names.rings_table(content): rings}
        for metric, stored in enumerate(self._state.get("tables", ())):
            tables[names.totals_table(metric)] = _totals(stored["ledger"])
            tables[names.keys_table(content, metric)] = stored["seen"]
        return Contents(self._tallies, tables)

    def of_inventory(self) -> Contents:
        if not self._state:
            return Contents(self._tallies)
        tables = {names.totals_table(0): _totals(self._state["ledger"]), names.RUN_TIMES_TABLE: self._state["seen"]}
        return Contents(self._tallies, tables)

    def _ring_role(self, placeholder: int, cpu: int, pages: int) -> str:
        """A hash of how many rings had been opened, the ring's place, and its event's attributes."""
        attributes = object_text(
            "Attr",
            type=1,
            config=10,
            period=1,
            sample_type=0x404,
            read_format=1,
            flags=1 << 14 | 1 << 25,
            wakeup=pages * mmap.PAGESIZE // 4,
            text=repr(b""),
            config2=0,
            clock=1,
        )
        return names.RING_ROLE + hash_of(str(self._rings_opened), str(placeholder), str(cpu), attributes)


def _totals(ledger: dict[str, Any]) -> dict[tuple[str, ...], list[int]]:
    rows = zip(*ledger["columns"], strict=True)
    return {tuple(labels): list(row) for labels, row in zip(ledger["series"], rows, strict=True)}


def _feeders(seen: list[list[int]], rows: list[int], series: list[tuple[str, ...]]) -> dict[int, list[Any]]:
    """`seen` has a list for each word of a series. A row of -1 means that the label set was not known."""
    readings = zip(rows, zip(*seen, strict=True), strict=True)
    return {index: [series[row] if row >= 0 else None, list(words)] for index, (row, words) in enumerate(readings)}
