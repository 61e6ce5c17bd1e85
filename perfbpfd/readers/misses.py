"""Hits for which the kernel did not run a probe's programs."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.kernel.program_info import statistics
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.state.journal import Journal, Tally


class MissCounter:
    """Adds up what the kernel counts for each program, while programs come and go.

    What they showed last is in the journal, since they go on counting through a restart.
    """

    def __init__(self, journal: Journal, programs: Sequence[Handle] = ()) -> None:
        self._journal = journal
        self._programs = programs

    def _growth(self) -> int:
        return sum(statistics(program).misses for program in self._programs) - self._journal[Tally.MISSED_MARK]

    def total(self) -> int:
        growth = self._growth()
        self._journal.add({Tally.MISSED_MARK: growth, Tally.MISSED: max(growth, 0)})
        return self._journal[Tally.MISSED]

    def follow(self, programs: Sequence[Handle]) -> None:
        """Count these programs' misses from now on. The last ones must still be open."""
        self.total()
        self._programs = programs
        self._journal.add({Tally.MISSED_MARK: self._growth()})
