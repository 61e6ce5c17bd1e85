"""Hits for which the kernel did not run a probe's programs."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from perfbpfd.kernel.program_info import statistics
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.state.journal import Journal, Tally

# A mark above any count, so that the next reading adds nothing and only sets the mark.
_UNMARKED = 1 << 62

log = logging.getLogger(__name__)


class MissCounter:
    """Adds up what the kernel counts for each program, while programs come and go.

    What they showed last is in the journal, since they go on counting through a restart.
    """

    def __init__(self, journal: Journal, programs: Sequence[Handle] = ()) -> None:
        self._journal = journal
        self._programs = programs

    def total(self) -> int:
        """The skipped hits so far. If the kernel cannot be asked just now, the next reading catches up."""
        self._catch_up()
        return self._journal[Tally.MISSED]

    def follow(self, programs: Sequence[Handle]) -> None:
        """Count these programs' misses from now on. The last ones must still be open, and may be closed afterwards."""
        self._catch_up()
        self._programs = programs
        self._journal.add({Tally.MISSED_MARK: _UNMARKED - self._journal[Tally.MISSED_MARK]})
        self._catch_up()

    def _catch_up(self) -> None:
        """Add to the journal what the kernel has counted since the last reading."""
        try:
            reading = sum(statistics(program).misses for program in self._programs)
        except OSError as error:
            log.warning("cannot read how many hits the kernel has skipped: %s", describe(error))
            return
        growth = reading - self._journal[Tally.MISSED_MARK]
        self._journal.add({Tally.MISSED_MARK: growth, Tally.MISSED: max(growth, 0)})
