"""From what a probe's programs have counted of their own work to the books that users see."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from perfbpfd.compiling.compiler.description import ALL_LOSSES, Book
from perfbpfd.running.state.journal import Journal, Tally

# Beside those of compiler.description.Book: the hits that reached the probe's metrics.
RECORDED = "recorded"
# The readings that met a key which an ebpf_exporter file could not decode.
DECODER_ERRORS = "decoder_errors"
_CLOSING_BOOKS = (RECORDED, Book.FILTERED, *ALL_LOSSES)


def closed_hits(counted: Mapping[str, int]) -> int:
    """The hits that are no longer pending: recorded, filtered or lost."""
    return sum(map(counted.get, _CLOSING_BOOKS, itertools.repeat(0)))


def pending_calls(counted: Mapping[str, int]) -> int:
    """The hits that have begun and are not closed."""
    return max(counted.get(Book.HITS, 0) - closed_hits(counted), 0)


def event_books(journal: Journal, counted: Mapping[str, int], knows_losses: bool = True) -> dict[str, int]:
    """What became of a probe's records, by the keys of export.books.BOOKS."""
    books = {
        "events_delivered": journal[Tally.DELIVERED],
        "events_unwritten": journal[Tally.UNWRITTEN],
        "events_uncertain": journal[Tally.UNCERTAIN],
    }
    if knows_losses:
        books["events_lost"] = counted.get(Book.EVENTS_LOST, 0) + journal[Tally.ORPHANED] + journal[Tally.RING_LOST]
    return books
