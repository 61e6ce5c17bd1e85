"""What a measure is."""

from __future__ import annotations

from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.language.updates import HALF_WORD_BITS, AddValue, Update
from perfbpfd.probes.measures.spec import MeasureSpec


class Measure:
    """A kind of metric. Each of its series is a few words in the kernel, which feed a few columns of totals."""

    name: str
    help: str
    # The metric's type, in Prometheus's words.
    type = "counter"
    # The keys that it takes, of those that config/measure.py can read.
    options: tuple[str, ...] = ()
    # Its value, where the user does not choose it.
    implied_value: str | None = None
    allows_negative = False
    # Whether the columns after the first are a value and its time, not totals.
    keeps_latest = False
    # Whether it times how long a start waits for its end.
    times_calls = False

    def columns(self, spec: MeasureSpec) -> int:
        """How many columns of totals a series has."""
        raise NotImplementedError

    def tallies(self, spec: MeasureSpec) -> int:
        """How many columns, from the first, add up to the number of hits."""
        return 1

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        """The steps that record one hit, in order. The one that counts the hit comes last.

        Word N of a series feeds column N. A word after those takes the upper half of a sum.
        """
        raise NotImplementedError

    def feeds(self, spec: MeasureSpec) -> tuple[tuple[int, int], ...]:
        """For each word of a series: the column that it adds to, and how far to shift it left."""
        feeds = [(column, 0) for column in range(self.columns(spec))]
        for update in self.updates(spec):
            if isinstance(update, AddValue) and update.upper_word is not None:
                feeds.append((update.word, HALF_WORD_BITS))
        return tuple(feeds)

    def add_value(self, spec: MeasureSpec, column: int) -> AddValue:
        """The step that adds the value to a column. Latencies need no upper half: 2**64 nanoseconds are centuries.

        Any other value gets one whatever its type, so that sites whose types differ can share a layout.
        """
        return AddValue(column, upper_word=None if spec.value == Term("latency") else self.columns(spec))

    def exported(self, spec: MeasureSpec, family: Family) -> Family:
        """What a scrape shows of a family that has all the columns of totals."""
        return family

    def metric(self, name: str, spec: MeasureSpec) -> str:
        """The metric's full name."""
        parts = ["perfbpfd", name, spec.unit]
        if self.type == "counter":
            parts.append("total")
        return "_".join(part for part in parts if part)

    def metrics(self, name: str, spec: MeasureSpec) -> tuple[str, ...]:
        """The full names of all that it exports."""
        return (self.metric(name, spec),)
