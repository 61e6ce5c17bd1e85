"""Reading the tables of a user's own program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from perfbpfd.base.quantities import signed
from perfbpfd.compiling.loaders.tables import ExportedMap, TablePart
from perfbpfd.host import quiet_maps
from perfbpfd.kernel import bpf
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.probes.language.columns import LabelSet, label_set
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import MetricReader, NameNotReady
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.running.state.changes import Tables

_INDEX_SIZE = 4


def _gain(old: int, new: int, bits: int) -> int:
    """What a counter of this width has gained, with or without a sign.

    One that has fallen by more than half of its range has wrapped around, as serial numbers do (RFC 1982).
    One that has fallen by less has begun again from 0.
    """
    if new >= old:
        return new - old
    whole_range = 1 << bits
    past_the_end = (new - old) % whole_range
    return past_the_end if past_the_end < whole_range // 2 else max(new, 0)


def _growth(before: Sequence[int], after: Sequence[int], bits: int) -> int:
    """What a key has gained. Each CPU's value wraps or begins again by itself."""
    pairs = zip(before, after, strict=True) if len(before) == len(after) else [(sum(before), sum(after))]
    return sum(_gain(old, new, bits) for old, new in pairs)


class TableReader(MetricReader):
    """Reads one table, as a metric or as the sum of one.

    The program owns the table, and may delete a key or lower its value at any time, so all growth goes into the
    journal as it is read. Where a value is an array of slots, each element goes by the key followed by its index.
    """

    def __init__(
        self, exported: ExportedMap, part: TablePart, table: bpf.Map, totals: MetricTotals, journal_table: str
    ) -> None:
        self.totals = totals
        self._journal_table = journal_table + "/sum" if part.is_sum else journal_table
        self.topics: set[Topic | None] = {column.printer.topic for column in part.labels}
        self._export = exported.export
        self._part = part
        self._table = table
        self._has_array = bool(self._export.measure.bounds) and not part.bucket and not part.is_sum
        self._seen: dict[bytes, list[int]] = {}
        self._labels: dict[bytes, LabelSet] = {}

    def restore(self, tables: Tables) -> None:
        """Version 1 stored one number for a key, the sum over all CPUs."""
        stored_values = tables.get(self._journal_table, {}).items()
        self._seen = {bytes.fromhex(key): it if isinstance(it, list) else [it] for key, it in stored_values}

    def forget_labels(self) -> None:
        self._labels = {}

    def _values(self, skip_unused: bool) -> Iterator[tuple[bytes, list[int]]]:
        """Each key's value on each CPU, or its only one."""
        for key, raw in quiet_maps.items(self._table, skip_unused):
            of_cpus = self._table.of_each_cpu(raw)
            for index, field in enumerate(self._part.values):
                whole_key = key + index.to_bytes(_INDEX_SIZE, "little") if self._has_array else key
                yield whole_key, [signed(field.read(value)) for value in of_cpus]

    def _column(self, key: bytes) -> int:
        """The ledger column of a key: for a histogram its bucket or the sum, and otherwise the only one."""
        export, bucket, last_column = self._export, self._part.bucket, self.totals.shape.width - 1
        if self._part.is_sum or not export.measure.bounds:
            return last_column
        slot = signed(bucket.read(key)) if bucket else int.from_bytes(key[-_INDEX_SIZE:], "little")
        if export.sum and slot == export.sum.slot:
            return last_column
        return min(max(slot - export.first_slot, 0), len(export.measure.bounds))

    def _labels_of(self, key: bytes, names: Names) -> LabelSet | None:
        """None while a name in the key is being looked up."""
        if key not in self._labels:
            try:
                self._labels[key] = label_set(self._part.labels, self._part.key.row(key), names)
            except NameNotReady:
                self.totals.awaits_names = True
        return self._labels.get(key)

    def _row(self, key: bytes, names: Names, now: float) -> int | None:
        """The ledger row of a key; None while a name in it is being looked up."""
        labels = self._labels_of(key, names)
        return None if labels is None else self.totals.row(labels, now)

    def read(self, names: Names, now: float) -> None:
        if METRIC_TYPES[self.totals.shape.type].is_cumulative:
            values = dict(self._values(skip_unused=True))
            if self._table.spec.type in bpf.ARRAYS:
                # An entry that is no longer in use may have wrapped around to exactly 0.
                values = {key: [0] * len(seen) for key, seen in self._seen.items() if any(seen)} | values
            self._add_growth(values, names, now)
        else:
            values = dict(self._values(skip_unused=self._table.spec.entries > self.totals.ledger.max_series))
            self._show_values(values, names, now)
        self._labels = {key: labels for key, labels in self._labels.items() if key in values}

    def _show_values(self, values: Mapping[bytes, list[int]], names: Names, now: float) -> None:
        self.totals.clear()
        for key, value in values.items():
            if (row := self._row(key, names, now)) is not None:
                self.totals.ledger.columns[0][row] += sum(value)

    def _add_growth(self, values: Mapping[bytes, list[int]], names: Names, now: float) -> None:
        changes = self.totals.changes
        for key, value in values.items():
            before = self._seen.get(key) or [0] * len(value)
            if value == before:
                if key in self._seen:
                    # An idle key keeps its series in a full ledger, after a restart too.
                    self._labels_of(key, names)
                continue
            # All that can fail comes first, so that growth is never added without being remembered as read.
            column, row = self._column(key), self._row(key, names, now)
            if row is None:
                continue
            self.totals.add(row, column, _growth(before, value, self._part.values[0].bits), now)
            self._seen[key] = value
            changes.set(self._journal_table, key.hex(), value)
        for key in self._seen.keys() - values.keys():
            del self._seen[key]
            changes.set(self._journal_table, key.hex(), None)

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        """The keys are the program's, so none is freed."""
        fed.update(map(self.totals.ledger.find, self._labels.values()))
        return iter(())

    def close(self) -> None:
        self.totals.changes.drop(self._journal_table)
