"""Hits for which the kernel did not run a probe's programs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial

from perfbpfd.host.skip_counters import SkipCounterFinder
from perfbpfd.kernel.multi_links import is_link, missed_by_link
from perfbpfd.kernel.program_info import statistics
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.running.state.journal import Journal, Tally

# A mark above any count, so that the next reading adds nothing and only sets the mark.
_UNMARKED = 1 << 62

log = logging.getLogger(__name__)


def miss_readers(
    program: Handle, event: Handle, finder: SkipCounterFinder, books_lost_returns: bool
) -> list[Callable[[], int]]:
    """A function for each of the kernel's counters of one hook. What the probe's own books have is left out."""
    readers: list[Callable[[], int]] = [lambda: statistics(program).misses]
    if is_link(event):
        if missed_by_link(event) is not None:
            readers.append(lambda: missed_by_link(event) or 0)
    elif kprobe := finder.of_kprobe(program, event):
        readers.append(partial(finder.memory.u64, kprobe.nested))
        if not books_lost_returns:
            readers.append(partial(finder.memory.u32, kprobe.lost_returns))
    return readers


class MissCounter:
    """Adds up what the kernel counts for each hook, while hooks come and go.

    What they showed last is in the journal, since they go on counting through a restart.
    """

    def __init__(self, journal: Journal, readers: Sequence[Callable[[], int]] = ()) -> None:
        self._journal = journal
        self._readers = readers

    def total(self) -> int:
        """The skipped hits so far. If the kernel cannot be asked just now, the next reading catches up."""
        self._catch_up()
        return self._journal[Tally.MISSED]

    def follow(self, readers: Sequence[Callable[[], int]]) -> None:
        """Add up these readings from now on. The hooks of the last ones must still be open, until this returns."""
        self._catch_up()
        self._readers = readers
        self._journal.add({Tally.MISSED_MARK: _UNMARKED - self._journal[Tally.MISSED_MARK]})
        self._catch_up()

    def _catch_up(self) -> None:
        """Add to the journal what the kernel has counted since the last reading."""
        try:
            reading = sum(read() for read in self._readers)
        except OSError as error:
            log.warning("cannot read how many hits the kernel has skipped: %s", describe(error))
            return
        growth = reading - self._journal[Tally.MISSED_MARK]
        self._journal.add({Tally.MISSED_MARK: growth, Tally.MISSED: max(growth, 0)})
