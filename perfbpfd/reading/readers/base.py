"""What a probe's totals need from a reader of its maps, and what all readers share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Protocol, TypeVar

from perfbpfd.probes.language.values import Names, Topic

# Beside those of compiler.description.Book: the hits that reached the probe's metrics.
RECORDED = "recorded"
# The readings that met a key which an ebpf_exporter file could not decode.
DECODER_ERRORS = "decoder_errors"
_MOST_REMEMBERED = 16384

K = TypeVar("K")
V = TypeVar("V")


class MapsReader(Protocol):
    """Adds what one set of maps has counted to the probe's ledgers. Metrics are named by their position."""

    def read(self, names: Names, now: float) -> None:
        """Bring the ledgers up to date."""

    def books(self) -> dict[str, int]:
        """The books of these maps, as of the last `read`. Those that do not apply are left out."""

    def topics(self) -> set[Topic | None]:
        """The kinds of name that its labels depend on."""

    def forget_labels(self) -> None:
        """Names have changed, so print each key again when it next grows."""

    def begin_sweep(self, metric: int, write_journal: Callable[[], bool]) -> bool:
        """Do the part of a sweep that is quick. Returns whether keys may need the rest."""

    def sweep(self, metric: int, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        """Free spare keys in short steps, and add to `fed` the ledger rows that still have a key."""

    def release_rows(self, metric: int, rows: Container[int]) -> None:
        """Stop feeding these ledger rows."""

    def renumber(self, metric: int, new_numbers: Sequence[int]) -> None:
        """Follow a ledger after it has removed rows."""

    def close(self) -> None:
        """Leave all that was read to the ledgers for good. The maps are going."""


class NameNotReady(Exception):
    """A name is being looked up on another thread. Ask again later."""


def remember(known: OrderedDict[K, V], key: K, value: V, most: int = _MOST_REMEMBERED) -> None:
    """Keep a name. The one that was kept longest ago makes room if there are too many."""
    known[key] = value
    known.move_to_end(key)
    if len(known) > most:
        known.popitem(last=False)
