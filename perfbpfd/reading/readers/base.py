"""What a probe's totals need from a reader of its maps, and what all readers share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeVar

from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.metrics import MetricTotals

_MOST_REMEMBERED = 16384

K = TypeVar("K")
V = TypeVar("V")


class MetricReader:
    """Adds what a map has counted to the ledger of one metric. The loop owns it.

    Only `read` is a must. The rest is for readers that remember which key feeds which row of the ledger.
    """

    totals: MetricTotals
    # The kinds of name that its labels depend on.
    topics: set[Topic | None]

    def read(self, names: Names, now: float) -> None:
        """Bring the ledger up to date."""
        raise NotImplementedError

    def books(self) -> dict[str, int]:
        """What it adds to the probe's books, as of the last `read`."""
        return {}

    def forget_labels(self) -> None:
        """Names have changed, so print each key again when it next grows."""

    def begin_sweep(self, write_journal: Callable[[], bool]) -> bool:
        """Do the part of a sweep that is quick. Returns whether keys may need the rest."""
        return True

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        """Free spare keys in short steps, and add to `fed` the ledger rows that still have a key."""
        return iter(())

    def release_rows(self, rows: Container[int]) -> None:
        """Stop feeding these ledger rows."""

    def renumber(self, new_numbers: Sequence[int]) -> None:
        """Follow the ledger after it has removed rows."""

    def close(self) -> None:
        """Leave all that was read to the ledger for good. The maps are going."""


class NameNotReady(Exception):
    """A name is being looked up on another thread. Ask again later."""


def remember(known: OrderedDict[K, V], key: K, value: V, most: int = _MOST_REMEMBERED) -> None:
    """Keep a name. The one that was kept longest ago makes room if there are too many."""
    known[key] = value
    known.move_to_end(key)
    if len(known) > most:
        known.popitem(last=False)
