"""What the loop knows of a probe, and the status that it makes from that."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from perfbpfd.base.errors import NoProfile, ProbeState, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.description import ALL_LOSSES, COUNTED_GAPS
from perfbpfd.compiling.front_ends.builder import books_before_first_run
from perfbpfd.outputs.export.snapshot import ProbeStatus
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.profile import ProfileReading, Reading, StackTable
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.parts.base import Part

log = logging.getLogger(__name__)


def _with_counted_gaps(gaps: dict[str, int], counted: Mapping[str, int]) -> dict[str, int]:
    """The gaps that the daemon knows of, and those in the kernel's books."""
    together = dict(gaps)
    for book, gap in COUNTED_GAPS.items():
        if book in counted:
            together[gap.value] = gaps.get(gap.value, 0) + counted[book]
    return together


@frozen
class ProbeView:
    """The worker makes a new one at each change of a probe, and hands it to the loop."""

    spec: ProbeSpec
    reason: Reason
    cause: str = ""
    warnings: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    # None until the probe has first run.
    totals: ProbeTotals | None = None
    parts: tuple[Part, ...] = ()
    # None where the kernel does not count the hits that it skips.
    misses: MissCounter | None = None
    # Gives the kernel memory of its maps and rings, which grows as keys come.
    map_bytes: Callable[[], int] = lambda: 0
    # Totals that it does not show are waiting for it, so it must not show 0.
    has_hidden_totals: bool = False
    # When a suspended probe is to be tried again.
    resume_at: float = 0.0

    @property
    def state(self) -> ProbeState:
        return self.reason.state

    def topics(self) -> set[Topic | None]:
        """The facts of the host that it depends on. Any thread may ask."""
        return {topic for part in self.parts for topic in part.topics}

    def read(self, names: Names, now: float) -> None:
        """Read its rings and its maps."""
        for part in self.parts:
            part.read()
        if self.totals:
            self.totals.read(names, now)

    def status(self, names: Names, now: float) -> ProbeStatus:
        """Read it afresh. A probe that cannot be read fails alone."""
        spec, totals = self.spec, self.totals
        heading = (spec.name, spec.help, spec.hook_text)
        state = (*heading, self.state, self.reason, self.cause, self.warnings, self.chosen)
        if totals is None:
            books, lost = ({}, {}) if self.has_hidden_totals else books_before_first_run(spec)
            return ProbeStatus(*state, books, lost, has_profile=bool(spec.profile))
        try:
            self.read(names, now)
            counted, metrics = totals.books(), totals.exported
            books = {"series": sum(len(metric.ledger) for metric in metrics), "map_bytes": self.map_bytes()}
            for part in self.parts:
                books.update(part.books(counted))
            if self.misses:
                books["missed"] = self.misses.total()
            families = tuple(metric.family() for metric in metrics)
        except Exception:
            log.exception('probe "%s" cannot be read; please report it', spec.name)
            return ProbeStatus(*heading, ProbeState.FAILED, Reason.INTERNAL, "it cannot be read; see the log")
        lost = {reason.value: counted[reason] for reason in ALL_LOSSES if reason in counted}
        gaps = (_with_counted_gaps(totals.gaps.counts, counted), totals.gaps.detached_seconds(now))
        notes = totals.kept(StackTable).notes if spec.profile else ()
        return ProbeStatus(*state, books, lost, families, bool(spec.profile), totals.began, self.paths, *gaps, notes)

    def read_profile(self, names: Names, now: float) -> Reading:
        """Raises NoProfile."""
        if self.spec.profile is None:
            raise NoProfile(f'probe "{self.spec.name}" has no profile; give it one, as in profile: [user, kernel]')
        if self.totals is None:
            raise NoProfile(f'probe "{self.spec.name}" has no profile yet: it is {self.state} ({self.reason})')
        self.totals.read(names, now)
        if reading := next(filter(None, (part.profile_reading() for part in self.parts)), None):
            return reading
        if self.spec.outstanding:
            raise NoProfile(f'probe "{self.spec.name}" has no profile just now: it is {self.state} ({self.reason})')
        return ProfileReading.of(self.spec, self.totals)
