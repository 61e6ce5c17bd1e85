"""Reading the latest hit of each bucket, which programs keep behind the words of its series."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.compiling.compiler.description import ExemplarsDescription, Run
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.outputs.export.family import Exemplar
from perfbpfd.probes.language.columns import label_set
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.values import Names
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.ledger import NO_ROW
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.series import SeriesReader


class ExemplarReader:
    """Of the series at `run`. An exemplar is its version and then its record. The version is odd during a write."""

    def __init__(self, run: Run, description: ExemplarsDescription, series: SeriesReader, totals: MetricTotals) -> None:
        self.description = description
        self._run = run
        self._series = series
        self._totals = totals
        self._record = struct.Struct(description.record.format)
        # For each bucket, the version that each series had when it was last read.
        self._seen: list[list[int]] = [[] for _ in range(description.buckets.count)]

    def read(self, words: memoryview, names: Names) -> None:
        """This follows a read of the series."""
        count = len(self._series.rows)
        for bucket, seen in enumerate(self._seen):
            versions = words[self._run.words(self.description.buckets.at(bucket), count)].tolist()
            seen += [0] * (count - len(seen))
            if versions != seen:
                for index, version in enumerate(versions):
                    if version != seen[index] and self._take(words, index, bucket, version, names):
                        seen[index] = version

    def _take(self, words: memoryview, index: int, bucket: int, version: int, names: Names) -> bool:
        """False if it has to wait for the next read."""
        first, row = self._run.at(index) + self.description.buckets.at(bucket), self._series.rows[index]
        fence_for()()
        fields = self._record.unpack(words[first + 1 : first + 1 + self._record.size // WORD])
        fence_for()()
        if version % 2 or words[first] != version or row == NO_ROW:
            return False
        columns, (when, value) = self.description.record.columns, fields[:2]
        try:
            labels = tuple(zip((column.name for column in columns), label_set(columns, fields, names), strict=True))
        except NameNotReady:
            return False
        self._totals.keep_exemplar(row, bucket, Exemplar((when + wall_clock_offset()) / 1e9, value, labels))
        return True

    def clear(self, words: memoryview, indexes: Iterable[int]) -> None:
        """Wipe the exemplars of series that no program can reach, before other keys get them."""
        for index in indexes:
            for bucket, seen in enumerate(self._seen):
                words[self._run.at(index) + self.description.buckets.at(bucket)] = 0
                seen[index] = 0
