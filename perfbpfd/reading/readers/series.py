"""Adding the growth of an arena's series to a ledger."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from perfbpfd.base.quantities import U64, signed
from perfbpfd.compiling.compiler.description import Run
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.ledger import NO_ROW
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.running.state.changes import Tables

# Up to this many bytes of series are compared whole with their last copy, which is quicker than word by word.
_LARGEST_COPY = 1 << 15
# Growth is known only modulo 2**64, so a word is noted anew whenever it has gone a quarter of the way round.
_QUARTER_BITS = 62

# The label set of the series at an index; None for the overflow series.
LabelsOf = Callable[[int], LabelSet | None]


class SeriesReader:
    """Reads the series at `run`: one per CPU, or one per slot. Their words are never reset; what counts is growth.

    A series is bound to a ledger row when it first grows. The journal is told only of that and of its release,
    each time with the series' words. A later daemon adds to the row what the words have gained since.
    """

    def __init__(self, run: Run, feeds: Sequence[tuple[int, int]], totals: MetricTotals, table: str) -> None:
        self._run = run
        self._totals = totals
        self._table = table
        # A gauge's value and time do not grow. They are taken when its count does.
        self._feeds = feeds[:1] if totals.shape.keeps_latest else feeds
        # For each word of a series, what every series had there when it was last read.
        self._seen: list[list[int]] = [[] for _ in self._feeds]
        # The words that the journal has for a series, unless they are all 0.
        self._noted: dict[int, list[int]] = {}
        self._last_copy: bytes | None = None
        self._hits: int | None = None
        self.rows: list[int] = []
        # The series that have grown, but are waiting for a name.
        self.unread: set[int] = set()

    def restore(self, tables: Tables, now: float) -> None:
        """Go on from what a journal's tables say."""
        stored = tables.get(self._table, {})
        self._extend(max(stored, default=-1) + 1)
        for index, (labels, words) in stored.items():
            if labels is not None:
                self.rows[index] = self._totals.ledger.row_without_limit(tuple(labels), now)
            if words:
                self._noted[index] = words
                for seen, word in zip(self._seen, words, strict=True):
                    seen[index] = word

    def _extend(self, count: int) -> None:
        added = count - len(self.rows)
        if added > 0:
            self.rows += [NO_ROW] * added
            for seen in self._seen:
                seen += [0] * added

    def _tally_words(self) -> list[int]:
        return [word for word, (column, _) in enumerate(self._feeds) if column < self._totals.shape.tallies]

    @property
    def hits(self) -> int:
        """The hits that all series had taken when they were last read."""
        if self._hits is None:
            self._hits = sum(sum(self._seen[word]) for word in self._tally_words())
        return self._hits

    def hits_of_each(self, first: int, end: int) -> list[int]:
        """The same for each series in a range."""
        return list(map(sum, zip(*(self._seen[word][first:end] for word in self._tally_words()), strict=True)))

    def read(self, words: memoryview, count: int, labels_of: LabelsOf, now: float) -> None:
        """Add to the ledger what the first `count` series have gained.

        `labels_of` is asked only about a series that has grown and has no row. If it raises, what has been
        added is also remembered as read, and the rest is left for the next time.
        """
        self._extend(count)
        copy = self._small_copy(words)
        if copy is not None and copy == self._last_copy:
            return
        self._last_copy = self._hits = None
        self.unread = set()
        for word in range(len(self._feeds)):
            self._read_word(words, word, now)
        for index in sorted(self.unread):
            try:
                labels = labels_of(index)
            except NameNotReady:
                self._totals.awaits_names = True
                continue
            self.bind(index, self._totals.row(labels, now))
            self._read_series(words, index, now)
            self.unread.remove(index)
        # A set keeps the room of what it has lost.
        self.unread = set(self.unread)
        self._last_copy = None if self.unread else copy

    def _small_copy(self, words: memoryview) -> bytes | None:
        span = words[self._run.first : self._run.at(len(self.rows) - 1) + len(self._feeds)]
        return span.tobytes() if self.rows and span.nbytes <= _LARGEST_COPY else None

    def _read_word(self, words: memoryview, word: int, now: float) -> None:
        """Read one word of every series that has a row, and put the others that have grown into `unread`."""
        fresh, seen = words[self._run.words(word, len(self.rows))].tolist(), self._seen[word]
        if fresh == seen:
            return
        (column, shift), ledger = self._feeds[word], self._totals.ledger
        totals, last_grown, some_lack_a_row = ledger.columns[column], ledger.last_grown, False
        for row, new, old in zip(self.rows, fresh, seen, strict=True):
            if new != old:
                if row < 0:
                    some_lack_a_row = True
                else:
                    totals[row] += ((new - old) & U64) << shift
                    last_grown[row] = now
        self._seen[word] = fresh

        is_huge = column >= self._totals.shape.tallies and max(max(fresh), max(seen)) >> _QUARTER_BITS
        if some_lack_a_row or is_huge or self._totals.shape.keeps_latest:
            for index in [index for index, old in enumerate(seen) if fresh[index] != old]:
                if self.rows[index] == NO_ROW:
                    fresh[index] = seen[index]
                    self.unread.add(index)
                elif self._totals.shape.keeps_latest:
                    self._take_latest(words, index)
                elif (fresh[index] ^ seen[index]) >> _QUARTER_BITS:
                    self.bind(index, self.rows[index])

    def _read_series(self, words: memoryview, index: int, now: float) -> None:
        """Read every word of one series that has a row."""
        row, first, ledger = self.rows[index], self._run.at(index), self._totals.ledger
        fresh = words[first : first + len(self._feeds)].tolist()
        for seen, new, (column, shift) in zip(self._seen, fresh, self._feeds, strict=True):
            if new != seen[index]:
                ledger.columns[column][row] += ((new - seen[index]) & U64) << shift
                seen[index] = new
        ledger.last_grown[row] = now
        if self._totals.shape.keeps_latest:
            self._take_latest(words, index)
        elif max(fresh) >> _QUARTER_BITS:
            self.bind(index, row)

    def _take_latest(self, words: memoryview, index: int) -> None:
        fence_for()()
        row, first = self.rows[index], self._run.at(index)
        _, values, times = self._totals.ledger.columns
        if words[first + 2] >= times[row]:
            values[row], times[row] = signed(words[first + 1]), words[first + 2]

    def bind(self, index: int, row: int) -> None:
        """Let a series feed this row from now on, or none. What it has fed its old row stays there."""
        old_row, self.rows[index] = self.rows[index], row
        if not self._totals.changes.is_wanted:
            return
        words = [seen[index] for seen in self._seen]
        if old_row != NO_ROW:
            self._totals.note_added(old_row, self._growth(self._noted.get(index) or [0] * len(words), words))
        if any(words):
            self._noted[index] = words
        else:
            self._noted.pop(index, None)
        labels = None if row == NO_ROW else self._totals.ledger.labels[row]
        self._totals.changes.set(self._table, index, [labels, self._noted.get(index)])

    def _growth(self, before: Sequence[int], after: Sequence[int]) -> list[int]:
        """What lies between two readings of a series, in the ledger's columns."""
        amounts = [0] * self._totals.shape.width
        for old, new, (column, shift) in zip(before, after, self._feeds, strict=True):
            amounts[column] += ((new - old) & U64) << shift
        return amounts

    def release(self, indexes: Iterable[int]) -> None:
        """Unbind series. Each is bound again, under the labels that it has then, when it next grows."""
        for index in indexes:
            if self.rows[index] != NO_ROW:
                self.bind(index, NO_ROW)

    def release_all(self) -> None:
        self.release(range(len(self.rows)))

    def release_rows(self, rows: Container[int]) -> None:
        self.release([index for index, row in enumerate(self.rows) if row in rows])

    def renumber(self, new_numbers: Sequence[int]) -> None:
        """Follow the ledger after it has removed rows."""
        self.rows = [NO_ROW if row == NO_ROW else new_numbers[row] for row in self.rows]

    def close(self) -> None:
        """Leave all that was read to the ledger for good. The arena is going."""
        self.release_all()
        self._totals.changes.drop(self._table)
