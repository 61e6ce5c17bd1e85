"""The moments in which old and new hooks of one probe are both attached."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.compiling.compiler.description import Book
from perfbpfd.reading.readers.arena import ArenaReader, pending_calls
from perfbpfd.reading.readers.base import RECORDED

# How long calls that began under the old hooks are given to end, and how long a quiet moment is looked for.
_GRACE = 0.25
_PAUSE = 0.001


class Moment(NamedTuple):
    """Copies of an old arena and a new one, and how many hits came while they were made."""

    copies: tuple[memoryview, memoryview]
    doubtful_hits: int


def _wait_briefly(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _GRACE
    while not condition() and time.monotonic() < deadline:
        time.sleep(_PAUSE)


def _pending(reader: ArenaReader) -> int:
    return pending_calls(reader.books_in(reader.copy()))


def let_calls_end(old: ArenaReader) -> None:
    """Give the calls that old hooks saw begin a moment to end. Their entry hooks must be switched off."""
    _wait_briefly(lambda: not _pending(old))


def find_quiet_moment(old: ArenaReader, new: ArenaReader) -> Moment:
    """See two arenas that both count every hit as they are at one moment.

    The new one is copied between two copies of the old. If those agree, no hit came meanwhile. A hit may
    still have reached only one of the arenas, so the old one's lead must also be the same as at the last try.
    """
    _wait_briefly(lambda: _pending(old) <= _pending(new))
    deadline = time.monotonic() + _GRACE
    best: Moment | None = None
    last_lead = None
    while best is None or time.monotonic() < deadline:
        before, newer, after = old.copy(), new.copy(), old.copy()
        books_before, new_books, books = old.books_in(before), new.books_in(newer), old.books_in(after)
        doubtful = max(books[book] - books_before[book] for book in (Book.HITS, RECORDED))
        if best is None or doubtful <= best.doubtful_hits:
            best = Moment((after, newer), doubtful)
        if before == after:
            lead = [books[book] - new_books[book] for book in (Book.HITS, RECORDED)]
            if lead == last_lead:
                break
            last_lead = lead
            time.sleep(_PAUSE)
    return best
