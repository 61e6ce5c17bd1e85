"""Reading a generated probe: its books, series and events."""

from __future__ import annotations

import array
import struct
import time
from typing import Any

from perfbpfd.base.loop import Loop
from perfbpfd.compiler import arena as parts
from perfbpfd.compiler.generate import Recording
from perfbpfd.engine.recorder import Reading, Recorder
from perfbpfd.export.events import Formatter, wall_clock_offset
from perfbpfd.export.snapshot import Family
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.values import Topic
from perfbpfd.loaders.build import Build
from perfbpfd.measures import measures
from perfbpfd.readers.ledger import Ledger
from perfbpfd.readers.pending import DEFAULT_TIMEOUT, Sweeper
from perfbpfd.readers.slots import Series, Slots
from perfbpfd.ringbuf import RAW_PAYLOAD, Records
from perfbpfd.sources.base import AttachPoint

_QUIET_CGROUPS = 180.0


class ArenaRecorder(Recorder):
    @property
    def _recording(self) -> Recording:
        assert self.plan.recording
        return self.plan.recording

    def open(self, build: Build, saved: dict[str, Any] | None, inherited: dict[str, Handle]) -> None:
        spec, recording, arena = self.plan.spec, self._recording, self._recording.arena
        memory = self._undo.enter_context(self.maps[parts.ARENA].mmap())
        self._words = self._undo.enter_context(memoryview(memory).cast("Q"))
        self._measure = measures()[spec.metrics[0].measure.kind]
        self._ledger = Ledger(arena.series_words, len(spec.labels), spec.max_series)
        self._tallies = self._measure.tallies(spec.metrics[0].measure)
        kind = self._ledger, self._tallies, self._measure.keeps_latest
        self._home = Series(self._words, arena.layout.word("cpus") + arena.cpu.word("home"), arena.cpu.words, *kind)
        self._slots = Slots(self._words, arena, recording.key, self.maps[parts.KEYS], *kind) if recording.key else None
        if saved:
            self._ledger.restore(saved["ledger"], time.monotonic())
            for series, (seen, rows) in zip(self._all_series(), saved["slots"], strict=True):
                series.seen, series.rows = seen, rows
        if self._slots:
            self._slots.offer_free()
        elif not self._measure.keeps_latest:
            self._ledger.row((), time.monotonic())
        self.update(build)

        self._cgroups_look = 0, 0.0
        self._sweeper = None
        if self.plan.sweeper:
            program = build.code[self.plan.sweeper].load(
                AttachPoint("", bpf.PROG_RAW_TRACEPOINT), "pb_sweeper", self.descriptors
            )
            self._sweeper = Sweeper(self._words, arena, self.maps[parts.PENDING], self._undo.enter_context(program))
        if recording.event:
            # What lay unread in the last daemon's rings went with them. Nothing more is sent until they are mapped.
            journal = self.journal
            journal.add("orphaned", max(self._book("events_sent") - journal["delivered"] - journal["orphaned"], 0))
            self._record = struct.Struct(f"={RAW_PAYLOAD}x{recording.event.layout.unpacker().format[1:]}")
            self.add_output(parts.EVENTS, self._lines, inherited)

    def start(self, loop: Loop) -> None:
        super().start(loop)
        if names := self.maps.get(parts.CGROUPS):
            self.names.cgroups.maps[names] = set()
            self._undo.callback(self.names.cgroups.maps.pop, names)

    def update(self, build: Build) -> None:
        """New filter values go into the bank that is not in use, and one store then switches banks."""
        super().update(build)
        recording, layout = self._recording, self._recording.arena.layout
        bank = ~self._words[layout.word("bank")] & 1
        first = layout.word("tables") + bank * recording.arena.table_words
        self._words[first : first + len(recording.table)] = memoryview(array.array("Q", recording.table))
        fence_for()()
        self._words[layout.word("bank")] = bank
        if self._slots and recording.key:
            self._slots.key = recording.key
        if recording.event:
            self._formatter = Formatter({"probe": self.plan.spec.name}, recording.event.columns)

    def _lines(self, batches: list[Records]) -> bytes:
        unpack, offset = self._record.unpack_from, wall_clock_offset()
        rows = [unpack(records.data, at) for records in batches for at in records.starts.get(perf.RECORD_SAMPLE, ())]
        if len(batches) > 1:
            rows.sort()
        return self._formatter.lines(rows, [(row[0] + offset) / 1e9 for row in rows], self.names)

    def _all_series(self) -> list[Series]:
        return [self._home, self._slots.series] if self._slots else [self._home]

    def _book(self, name: str) -> int:
        return sum(sum(self._words[span]) for span in self._recording.arena.books[name])

    def topics(self) -> set[Topic | None]:
        captured = filter(None, (self._recording.key, self._recording.event))
        return {column.printer.topic for each in captured for column in each.columns}

    def read(self) -> None:
        now = time.monotonic()
        if self._slots:
            self._slots.read(self.names, now)
        self._home.read(self._recording.arena.cpus, lambda cpu: None, now)
        # Which key feeds which series must be on record before any scrape shows it.
        if self._ledger.changed:
            self.checkpoint()

    def checkpoint(self) -> None:
        slots = [(series.seen, series.rows) for series in self._all_series()]
        self.journal.save({"ledger": self._ledger.dump(), "slots": slots})

    def forget_labels(self) -> None:
        if self._slots and max(self._slots.series.rows, default=-1) >= 0:
            self._slots.series.rows = [-1] * len(self._slots.series.rows)
            self.checkpoint()

    def sweep(self) -> None:
        spec = self.plan.spec
        if self._slots:
            self.read()
            keyed = self._slots.sweep(self.names, self.checkpoint)
            if moves := self._ledger.retire(time.monotonic(), spec.expire, keyed):
                for series in self._all_series():
                    series.move(moves)
                self.checkpoint()
        if names := self.maps.get(parts.CGROUPS):
            # Dead cgroups are in the way only of new ones, so while none comes a rare look will do.
            look = self._words[self._recording.arena.layout.word("cgroups_met")], time.monotonic() // _QUIET_CGROUPS
            if look != self._cgroups_look or self.names.cgroups.maps[names]:
                self._cgroups_look = look
                self.names.cgroups.sweep(names)
        if self._sweeper:
            # A call that is only counted, by a hook that misses no return, may take as long as it likes.
            may_hang = spec.metrics[0].measure.kind == "latency" or self.plan.loses_returns
            self._sweeper.sweep(spec.timeout or (DEFAULT_TIMEOUT if may_hang else None), self.names)

    def detached(self) -> None:
        # These starts' ends will pass unseen, and a later end must not be taken for theirs.
        if self._sweeper:
            self._sweeper.sweep(0, self.names)

    def reading(self) -> Reading:
        spec, ledger = self.plan.spec, self._ledger
        self.drain()
        self.read()
        books = {
            "recorded": sum(series.hits for series in self._all_series()),
            "filtered": self._book("filtered"),
        }
        lost = {reason: self._book(reason) for reason in parts.LOSSES + (parts.PAIR_LOSSES if self._sweeper else ())}
        closed = books["recorded"] + books["filtered"] + sum(lost.values())
        # A lone hook books each hit in exactly one place, so counting it once more would only cost time.
        books["hits"] = self._book("hits") if self._sweeper else closed
        books["pending"] = max(books["hits"] - closed, 0)
        books["series"] = len(ledger)
        if self._sweeper:
            books["unmatched_ends"] = self._book("unmatched")
        if self._slots:
            row = ledger.overflow_row
            books["overflow"] = sum(column[row] for column in ledger.columns[: self._tallies]) if row >= 0 else 0
        if self.readers:
            books |= self.event_books(self._book("events_lost") + self.journal["orphaned"])
        series, columns = ledger.snapshot()
        family = Family(
            self._measure.metric(spec.name, spec.metrics[0].measure),
            self._measure.type,
            spec.help.strip() or f"{self._measure.help}, at {spec.hook_text}",
            tuple(column.name for column in spec.labels),
            series,
            self._measure.exported(columns),
            spec.metrics[0].measure.factor,
            spec.metrics[0].measure.bounds,
        )
        return Reading(books, lost, (family,))
