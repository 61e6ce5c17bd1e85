"""Totals never fall, whatever becomes of the keys, and the journal brings them back after a crash."""

import array
import os
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfbpfd.compiling.compiler.description import Run
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.ledger import MAKE_ROOM_AFTER, NO_ROW, Ledger
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.series import SeriesReader
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.state.journal import Contents, Journal

SLOT_COUNT = 8
SLOTS = st.integers(0, SLOT_COUNT - 1)
STEPS = st.lists(
    st.tuples(st.just("add"), SLOTS, st.sampled_from((1, 5, 2**62, 2**63)))
    | st.tuples(st.just("reuse"), SLOTS, st.sampled_from("abcdef"))
    | st.tuples(st.sampled_from(("read", "crash")), st.none(), st.none()),
    max_size=40,
)


class Sums:
    """A sum by one label, read from `words` as a daemon would: each slot is a count and a sum."""

    def __init__(self, words, max_series, journal=None, tables=None):
        self.words = words
        self.journal = journal or Journal.create(Contents())
        shape = MetricShape("m_total", "counter", "", ("l",), width=2, tallies=1)
        self.totals = MetricTotals(shape, 0, max_series, self.journal.new_changes())
        self.series = SeriesReader(Run(0, len(words) // 2, 2), ((0, 0), (1, 0)), self.totals, "slots")
        self.totals.restore(tables or {}, 0)
        self.series.restore(tables or {}, 0)

    def hit(self, slot, value):
        self.words[2 * slot] += 1
        self.words[2 * slot + 1] = (self.words[2 * slot + 1] + value) % 2**64

    def read(self, labels_of):
        try:
            self.series.read(self.words, len(self.words) // 2, labels_of, 0)
        finally:
            assert self.journal.write(self.totals.changes)
        series, (_, sums) = self.totals.ledger.snapshot()
        return {labels[0]: total for labels, total in zip(series, sums, strict=True)}

    def after_a_crash(self):
        journal, tables = Journal.open(Handle(os.dup(self.journal.handle.fd)))
        self.journal.close()
        return Sums(self.words, self.totals.ledger.max_series, journal, tables)


def zeros(slots):
    return memoryview(array.array("Q", [0] * 2 * slots))


@settings(max_examples=300)
@given(STEPS, st.integers(1, 6))
def test_growth_reaches_its_label_set_through_reuse_wraps_and_crashes(steps, limit):
    sums, names, made, shown = Sums(zeros(SLOT_COUNT), limit), list("aabbccdd"), Counter(), {}
    for step, slot, argument in (*steps, ("crash", None, None)):
        if step == "add":
            sums.hit(slot, argument)
            made[names[slot]] += argument
            if argument < 2**62:
                continue
        elif step == "crash":
            sums = sums.after_a_crash()
        now = sums.read(lambda slot: (names[slot],))
        assert all(now[name] >= total for name, total in shown.items())
        shown = now
        if step == "reuse":
            sums.series.release([slot])
            sums.journal.write(sums.totals.changes)
            names[slot] = argument
    sums.journal.close()
    assert sum(shown.values()) == made.total()
    shown.pop("__overflow__", None)
    assert shown == {name: made[name] for name in shown}
    assert len(shown) == len(sums.totals.ledger) == min(limit, len(made))


def test_the_journal_is_told_only_of_new_series():
    sums = Sums(zeros(1000), 1000)

    def bytes_written(slots):
        before = os.fstat(sums.journal.handle.fd).st_size
        for slot in slots:
            sums.hit(slot, 1)
        sums.read(lambda slot: (str(slot),))
        return os.fstat(sums.journal.handle.fd).st_size - before

    assert bytes_written(range(999)) > 10_000
    assert bytes_written(range(999)) == 0
    assert 0 < bytes_written(range(1000)) < 100


def test_a_read_that_fails_halfway_adds_nothing_twice():
    sums = Sums(zeros(3), 8)

    def fails_at_the_last(slot):
        return (str(1 // (2 - slot)),)

    for slot in range(3):
        sums.hit(slot, 10)
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            sums.read(fails_at_the_last)
    assert sums.read(lambda slot: ("last",)) == {"0": 10, "1": 10, "last": 10}


def test_a_series_whose_name_is_not_ready_waits_and_loses_nothing():
    sums = Sums(zeros(2), 8)

    def only_the_second(slot):
        if slot == 0:
            raise NameNotReady
        return ("known",)

    sums.hit(0, 3), sums.hit(1, 4)
    assert (sums.read(only_the_second), sums.series.hits) == ({"known": 4}, 1)
    assert (sums.read(lambda slot: ("found",)), sums.series.hits) == ({"known": 4, "found": 3}, 2)


def test_idle_series_expire_but_overflow_stays():
    ledger = Ledger(1, 1, 2)
    assert [ledger.row((name,), when) for name, when in (("old", 0), ("new", 50), ("third", 0))] == [0, 1, 2]
    assert ledger.idle_rows(59, 60, set()) == set()
    assert ledger.remove(ledger.idle_rows(60, 60, set())) == [NO_ROW, 0, 1]
    assert ledger.labels == [("new",), ("__overflow__",)]


def test_only_a_full_ledger_drops_the_series_of_the_dead():
    ledger = Ledger(1, 1, 2)
    dead = ledger.row(("dead",), 0)
    assert ledger.idle_rows(MAKE_ROOM_AFTER, None, set()) == set()
    living = ledger.row(("living",), 0)
    assert ledger.idle_rows(MAKE_ROOM_AFTER, None, {living}) == {dead}
