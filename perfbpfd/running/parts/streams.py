"""Streams: the maps through which programs send records. Each yields typed rows to the sinks of its placeholder."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from perfbpfd.compiling.compiler.description import MapId, RecordFormat
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.json_lines import Row
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.books import event_books
from perfbpfd.reading.readers.records import TIMED_SAMPLES, Rows, TimedRows, generated_rows, program_rows
from perfbpfd.reading.readers.ring_buffers import BufferReader
from perfbpfd.reading.readers.rings import RingReader
from perfbpfd.ringbuf import Records
from perfbpfd.running.parts.base import Cost, Part, bytes_of_rings
from perfbpfd.running.state import names
from perfbpfd.running.state.journal import Tally
from perfbpfd.running.state.names import StoredName


class _Stream(Part):
    """From `start_reading` to `stop_reading`, its reader belongs to the loop."""

    placeholder: int
    _reader: RingReader | BufferReader

    @property
    def name(self) -> str:
        return f"stream {int(self.placeholder)}"

    def _yield(self, rows: Rows) -> None:
        for sink in self.around.sinks[self.placeholder]:
            sink(rows)

    def start_reading(self) -> None:
        self._reader.start(self.around.context.loop)

    def read(self) -> None:
        self._reader.drain()

    def stop_reading(self) -> None:
        try:
            self.read()
        finally:
            self._reader.stop()


class _PerfStream(_Stream):
    """A perf event array, with a ring of `pages` on each CPU. The kernel puts `sample_type` into each sample."""

    topics = (Topic.CPUS,)
    _reader: RingReader

    def __init__(
        self, placeholder: int, pages: int, sample_type: int, unpack: Callable[[Sequence[Records]], TimedRows]
    ) -> None:
        self.placeholder = placeholder
        self._pages = pages
        self._sample_type = sample_type
        self._unpack = unpack

    def cost(self, facts: Facts) -> Cost:
        """A ring takes two descriptors, since a mapping holds one of its own."""
        rings = len(facts.online_cpus)
        return Cost(2 * rings, bytes_of_rings(rings, self._pages))

    def savings(self, facts: Facts) -> Counter[str]:
        return Counter(ring_pages=len(facts.online_cpus) * (self._pages - 1) * mmap.PAGESIZE)

    def open(self) -> None:
        self._reader = self._new_reader(self._pages)
        self.resources.callback(lambda: self._reader.close())
        # By CPU, the role in the store of the event that the map holds there.
        self._roles: dict[int, str] = {}
        self._adopt_rings()
        self.follow_cpus()

    def _new_reader(self, pages: int) -> RingReader:
        attr = perf.Attr(
            perf.TYPE_SOFTWARE,
            perf.SW_BPF_OUTPUT,
            sample_type=self._sample_type,
            flags=perf.WATERMARK | perf.USE_CLOCKID,
            wakeup=pages * mmap.PAGESIZE // 4,
            clock=time.CLOCK_MONOTONIC,
        )
        return RingReader(attr, pages, self._consume)

    def _consume(self, batches: list[Records]) -> None:
        if count := sum(len(records.starts.get(perf.RECORD_SAMPLE, ())) for records in batches):
            self._yield(Rows(count, sum(len(records.data) for records in batches), partial(self._unpack, batches)))

    def _adopt_rings(self) -> None:
        """Map the rings of the last daemon's events, which are in the map already.

        Putting a new event there may sleep while the kernel holds off every kprobe and tracepoint program on
        this CPU, so that other tasks' hits are skipped.
        """
        around = self.around
        if around.stored.get(names.MAPS_TABLE, {}).get(around.generation, {}).get("ring_pages") != self._pages:
            return
        stored_roles = around.stored.get(names.rings_table(around.generation), {})
        for cpu in cpus.online():
            role = stored_roles.get(names.ring_key(self.placeholder, cpu))
            if role and (event := around.context.store.borrow(around.probe, StoredName(around.generation, role))):
                self._roles[cpu] = role
                self._reader.adopt(cpu, event)

    def follow_cpus(self) -> None:
        """Give a ring to each CPU that has none, or whose ring died when the CPU went offline."""
        self._open_rings(self._reader)

    def _open_rings(self, reader: RingReader) -> None:
        around, journal, rings = self.around, self.around.totals.journal, reader.open_missing()
        if not rings:
            return
        roles = {cpu: names.new_ring_role() for cpu in rings}
        # The journal is told first, so that an event which has left the map is never adopted.
        changes = journal.new_changes()
        for cpu, role in roles.items():
            changes.set(names.rings_table(around.generation), names.ring_key(self.placeholder, cpu), role)
        journal.write(changes)
        with contextlib.ExitStack() as undo:
            for ring in rings.values():
                undo.callback(ring.close)
            for cpu, ring in rings.items():
                around.maps[self.placeholder].put_event(cpu, ring.event)
            undo.pop_all()
        self._roles |= roles
        around.context.loop.call(partial(reader.install, rings))

    def rings(self) -> Mapping[StoredName, Handle]:
        rings = self._reader.rings.rings
        return {StoredName(self.around.generation, self._roles[cpu]): ring.event for cpu, ring in rings.items()}

    def locked_bytes(self) -> int:
        return bytes_of_rings(len(self._reader.rings.rings), self._pages)


class GeneratedEvents(_PerfStream):
    """The events of a generated probe. Its programs book those that do not fit, in the arena."""

    def __init__(self, events: bpf.MapSpec, pages: int, record: RecordFormat) -> None:
        super().__init__(MapId.EVENTS, pages, perf.SAMPLE_RAW, partial(generated_rows, record.format))
        self.maps = {MapId.EVENTS: events}


class ProgramOutput(_PerfStream):
    """A perf event array of a user's program. Only the kernel counts what does not fit, and only into a ring."""

    has_gap_at_restart = True

    def __init__(self, placeholder: int, pages: int, record_size: int, row_of: Callable[[bytes], Row]) -> None:
        super().__init__(placeholder, pages, TIMED_SAMPLES, partial(program_rows, row_of))
        # The bytes that are read of each record.
        self.record_size = record_size
        self._lost = 0

    def tune(self, newer: ProgramOutput) -> None:
        """Rings of another size take the place of the old ones in the same map, which the program goes on using."""
        if newer._pages == self._pages:
            return
        # If this fails halfway, the next call must replace the rings whatever their size.
        old, new, self._pages = self._reader, self._new_reader(newer._pages), 0
        self._open_rings(new)

        def change_over() -> None:
            self.stop_reading()
            self._reader, self._pages, self._lost = new, newer._pages, 0

        self.around.context.loop.call(change_over)
        old.close()

    def read(self) -> None:
        self._reader.drain()
        before, self._lost = self._lost, self._reader.rings.lost()
        self.around.totals.journal.add({Tally.RING_LOST: self._lost - before})

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        return event_books(self.around.totals.journal, counted)


class RingBuffer(_Stream):
    """A BPF ring buffer of a user's program. Only that learns of a record which does not fit."""

    def __init__(self, placeholder: int, row_of: Callable[[bytes], Row]) -> None:
        self.placeholder = placeholder
        self._row_of = row_of

    def open(self) -> None:
        self._reader = BufferReader(self.around.maps[self.placeholder], self._consume)
        self.resources.callback(self._reader.close)

    def _consume(self, records: list[bytes], read_at: int) -> None:
        """Its records have no time of their own."""
        count, size = len(records), sum(map(len, records))
        self._yield(Rows(count, size, lambda: (list(map(self._row_of, records)), [read_at] * count)))

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        return event_books(self.around.totals.journal, counted, knows_losses=False)
