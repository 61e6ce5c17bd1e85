"""What the loop knows of a probe, and the status that it makes from that."""

from __future__ import annotations

import logging
from collections.abc import Callable

from perfbpfd.base.errors import NoProfile, ProbeState, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.description import ALL_LOSSES, LOSSES, Book
from perfbpfd.kernel.program_info import ProgramInfo
from perfbpfd.outputs.export.snapshot import ProbeStatus
from perfbpfd.probes.config.spec import HookSpec, ProbeSpec
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.arena import pending_calls
from perfbpfd.reading.readers.base import RECORDED
from perfbpfd.reading.readers.events import Stream
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.profile import ProfileReading, StackTable
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.state.journal import Tally

log = logging.getLogger(__name__)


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
    stacks: StackTable | None = None
    streams: tuple[Stream, ...] = ()
    # None where the kernel does not count the hits that it skips.
    misses: MissCounter | None = None
    # Gives the kernel memory of its maps and rings, which grows as keys come.
    map_bytes: Callable[[], int] = lambda: 0
    # The last daemon's totals are waiting for it, so it must not show 0.
    has_stored_totals: bool = False
    # When a suspended probe is to be tried again.
    resume_at: float = 0.0
    # For an ebpf_exporter file: for each attached program, its function's name and what the kernel says of it.
    programs: tuple[tuple[str, ProgramInfo], ...] = ()

    @property
    def state(self) -> ProbeState:
        return self.reason.state

    def topics(self) -> set[Topic | None]:
        """The kinds of name that its labels and events depend on."""
        of_events = {topic for stream in self.streams if stream.format for topic in stream.format.topics}
        return of_events | (self.totals.topics() if self.totals else set())

    def read(self, names: Names, now: float) -> None:
        """Read its rings and its maps."""
        for stream in self.streams:
            stream.drain()
        if self.totals:
            self.totals.read(names, now)

    def status(self, names: Names, now: float) -> ProbeStatus:
        """Read it afresh. A probe that cannot be read fails alone."""
        spec = self.spec
        heading = (spec.name, spec.help, spec.hook_text)
        try:
            self.read(names, now)
            books, lost = self._books(self.totals) if self.totals else self._books_before_first_run()
            families = tuple(metric.family() for metric in self.totals.exported) if self.totals else ()
        except Exception:
            log.exception('probe "%s" cannot be read; please report it', spec.name)
            return ProbeStatus(*heading, ProbeState.FAILED, Reason.INTERNAL, "it cannot be read; see the log")
        return ProbeStatus(
            *heading,
            self.state,
            self.reason,
            self.cause,
            self.warnings,
            self.chosen,
            books,
            lost,
            families,
            bool(spec.profile),
            self.totals.began if self.totals else 0.0,
            self.paths,
        )

    def read_profile(self, names: Names, now: float) -> ProfileReading:
        """Raises NoProfile."""
        spec, totals = self.spec, self.totals
        if spec.profile is None:
            raise NoProfile(f'probe "{spec.name}" has no profile; give it one, as in profile: [user, kernel]')
        of_profile = totals.metrics[len(totals.exported) :] if totals else ()
        if not (totals and self.stacks and of_profile):
            raise NoProfile(f'probe "{spec.name}" has no profile yet: it is {self.state} ({self.reason})')
        totals.read(names, now)
        return ProfileReading(
            spec, tuple(metric.family() for metric in of_profile), self.stacks, totals.began or totals.opened
        )

    def _books_before_first_run(self) -> tuple[dict[str, int], dict[str, int]]:
        if self.has_stored_totals or not isinstance(self.spec.body, HookSpec):
            return {}, {}
        books = ["hits", "recorded", "filtered", "pending", "series"]
        if self.spec.event_fields:
            books += ["events_delivered", "events_lost"]
        return dict.fromkeys(books, 0), {str(reason): 0 for reason in LOSSES}

    def _books(self, totals: ProbeTotals) -> tuple[dict[str, int], dict[str, int]]:
        """The books by their keys in export.books.BOOKS, and the lost hits by reason."""
        counted, journal, metrics = totals.books(), totals.journal, totals.exported
        books = {"series": sum(len(metric.ledger) for metric in metrics), "map_bytes": self.map_bytes()}
        if RECORDED in counted:
            books["hits"] = counted[Book.HITS]
            books["recorded"] = counted[RECORDED]
            books["filtered"] = counted[Book.FILTERED]
            books["pending"] = pending_calls(counted)
            if any(metric.shape.labels for metric in metrics):
                books["overflow"] = max(metric.overflowed_hits() for metric in metrics)
                books["labels_cut"] = counted.get(Book.LABELS_CUT, 0)
        if Book.UNMATCHED in counted:
            books["unmatched_ends"] = counted[Book.UNMATCHED]
        if self.streams or self.spec.event_fields:
            books["events_delivered"] = journal[Tally.DELIVERED]
            if not self.streams or any(stream.knows_losses for stream in self.streams):
                not_read = journal[Tally.ORPHANED] + journal[Tally.RING_LOST]
                books["events_lost"] = counted.get(Book.EVENTS_LOST, 0) + not_read
            books["events_unwritten"] = journal[Tally.UNWRITTEN]
            books["events_uncertain"] = journal[Tally.UNCERTAIN]
        if self.misses:
            books["missed"] = self.misses.total()
        return books, {str(reason): counted[reason] for reason in ALL_LOSSES if reason in counted}
