"""Totals never fall, whatever becomes of the keys."""

import array
import json
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from perfbpfd.readers.ledger import MAKE_ROOM_AFTER, Ledger
from perfbpfd.readers.slots import Series

SLOTS = st.integers(0, 7)
STEPS = st.lists(
    st.tuples(st.just("add"), SLOTS, st.sampled_from((1, 5, 2**62)))
    | st.tuples(st.just("reuse"), SLOTS, st.sampled_from("abcdef"))
    | st.tuples(st.sampled_from(("read", "restart")), st.none(), st.none())
)


def totals(ledger):
    series, (column,) = ledger.snapshot()
    return {labels[0]: total for labels, total in zip(series, column, strict=True)}


@given(STEPS, st.integers(1, 6))
def test_growth_reaches_its_label_set_through_reuse_wraps_and_restarts(steps, limit):
    words, names, made, shown = memoryview(array.array("Q", [0] * 8)), list("aabbccdd"), Counter(), {}
    ledger = Ledger(1, 1, limit)
    series = Series(words, 0, 1, ledger, 1, False)
    for step, slot, argument in (*steps, ("read", None, None)):
        if step == "add":
            words[slot] = (words[slot] + argument) % 2**64
            made[names[slot]] += argument
            if argument < 2**62:
                continue
        series.read(8, lambda n: (names[n],), 0)
        now = totals(ledger)
        assert all(now[name] >= total for name, total in shown.items())
        shown = now
        if step == "reuse":
            series.rows[slot], names[slot] = -1, argument
        elif step == "restart":
            saved, seen = json.loads(json.dumps([ledger.dump(), series.seen]))
            ledger = Ledger(1, 1, limit)
            ledger.restore(saved, 0)
            series = Series(words, 0, 1, ledger, 1, False)
            series.seen = seen
    assert sum(shown.values()) == made.total()
    shown.pop("__overflow__", None)
    assert shown == {name: made[name] for name in shown}
    assert len(shown) == len(ledger) == min(limit, len(made))


def test_idle_series_retire_but_overflow_stays():
    ledger = Ledger(1, 1, 2)
    assert [ledger.row((name,), when) for name, when in (("old", 0), ("new", 50), ("third", 0))] == [0, 1, 2]
    assert ledger.retire(59, 60, set()) is None
    assert ledger.retire(60, 60, set()) == [-1, 0, -1]
    assert list(totals(ledger)) == ["new", "__overflow__"]


def test_only_a_full_ledger_drops_the_series_of_the_dead():
    ledger = Ledger(1, 1, 2)
    ledger.row(("dead",), 0)
    assert ledger.retire(MAKE_ROOM_AFTER, None, set()) is None
    living = ledger.row(("living",), 0)
    ledger.retire(MAKE_ROOM_AFTER, None, {living})
    assert list(totals(ledger)) == ["living"]
