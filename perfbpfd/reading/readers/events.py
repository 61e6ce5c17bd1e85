"""A probe's events: the rings that they come through, and the account of what became of each."""

from __future__ import annotations

import functools
import logging
import mmap
import time
from collections import Counter

from perfbpfd.kernel import bpf, perf
from perfbpfd.outputs.export.event_bus import EventBatch, EventBus
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.records import TIMED_SAMPLES, EventFormat, ProgramFormat, timed_payloads
from perfbpfd.reading.readers.ring_buffers import BufferReader
from perfbpfd.reading.readers.rings import RingReader
from perfbpfd.ringbuf import Records
from perfbpfd.running.state.journal import Journal, Tally

log = logging.getLogger(__name__)


class EventAccount:
    """Keeps, in a probe's journal, the count of the lines that the event log has written and has not.

    Every delivered event is written, unwritten or waiting. Those that wait when the daemon dies become unwritten.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def delivered(self, count: int, for_the_log: bool) -> None:
        self._journal.add({Tally.DELIVERED: count, Tally.WRITTEN: 0 if for_the_log else count})

    def writing(self, count: int, may_stop_mid_line: bool) -> None:
        self._journal.add({Tally.WRITING: count, Tally.MID_LINE: may_stop_mid_line - self._journal[Tally.MID_LINE]})

    def wrote(self, count: int, tried: int, is_mid_line: bool) -> None:
        mid_line = is_mid_line - self._journal[Tally.MID_LINE]
        self._journal.add({Tally.WRITTEN: count, Tally.WRITING: -tried, Tally.MID_LINE: mid_line})

    def dropped(self, count: int) -> None:
        self._journal.add({Tally.UNWRITTEN: count})

    def close(self, bus: EventBus) -> None:
        """Forget a torn line, if the log has since come to end with a whole one, whoever wrote that."""
        if not bus.log_is_torn:
            self._journal.add({Tally.MID_LINE: -self._journal[Tally.MID_LINE]})

    def settle_after_restart(self, probe: str, sent: int | None) -> None:
        """Book what went with the last daemon. `sent` is how many events the programs have put into rings.

        Call this before the rings are mapped again, since nothing more can be sent until then.
        """
        journal = self._journal
        never_read = 0 if sent is None else max(sent - journal[Tally.DELIVERED] - journal[Tally.ORPHANED], 0)
        waiting = journal[Tally.DELIVERED] - journal[Tally.WRITTEN] - journal[Tally.UNWRITTEN]
        in_a_write = journal[Tally.WRITING]
        if waiting:
            doubt = f"; up to {in_a_write} of them may be in it all the same" if in_a_write else ""
            log.warning('probe "%s": the last daemon left %d events out of the log%s', probe, waiting, doubt)
        journal.add(
            {
                Tally.ORPHANED: never_read,
                Tally.UNWRITTEN: waiting,
                Tally.UNCERTAIN: in_a_write,
                Tally.WRITING: -in_a_write,
            }
        )


class Stream:
    """Where the records of one map go. From `start` to `stop` it belongs to the loop."""

    reader: RingReader | BufferReader
    # How to print them, if they are events.
    format: EventFormat | None = None
    # Whether it is known how many records did not fit.
    knows_losses = True

    def drain(self) -> None:
        """Read the records that are there now."""
        self.reader.drain()

    def stop(self) -> None:
        try:
            self.drain()
        finally:
            self.reader.stop()


class PerfStream(Stream):
    """A perf event array, with a ring on each CPU."""

    reader: RingReader

    def __init__(self, sample_type: int, pages: int, journal: Journal, books_its_losses: bool) -> None:
        self._journal = journal
        self._account = EventAccount(journal)
        self._books_its_losses = books_its_losses
        self._lost = 0
        attr = perf.Attr(
            perf.TYPE_SOFTWARE,
            perf.SW_BPF_OUTPUT,
            sample_type=sample_type,
            flags=perf.WATERMARK | perf.USE_CLOCKID,
            wakeup=pages * mmap.PAGESIZE // 4,
            clock=time.CLOCK_MONOTONIC,
        )
        self.reader = RingReader(attr, pages, self._consume)

    def _consume(self, batches: list[Records]) -> None:
        raise NotImplementedError

    def drain(self) -> None:
        """Read the rings now and, where the program does not, count what did not fit them."""
        self.reader.drain()
        if not self._books_its_losses:
            before, self._lost = self._lost, self.reader.rings.lost()
            self._journal.add({Tally.RING_LOST: self._lost - before})


class EventStream(PerfStream):
    """A perf event array whose samples go to the bus."""

    format: EventFormat

    def __init__(
        self, probe: str, format_: EventFormat, pages: int, journal: Journal, bus: EventBus, names: HostNames
    ) -> None:
        super().__init__(format_.sample_type, pages, journal, format_.books_its_losses)
        self.format = format_
        self._probe = probe
        self._bus = bus
        self._names = names

    def _consume(self, batches: list[Records]) -> None:
        count = sum(len(records.starts.get(perf.RECORD_SAMPLE, ())) for records in batches)
        if count:
            self._account.delivered(count, self._bus.has_log)
            print_lines = functools.partial(self.format.lines, batches, self._names)
            size = sum(len(records.data) for records in batches)
            self._bus.publish(EventBatch(self._probe, count, size, print_lines, self.format.may_wait, self._account))


class CountedStream(PerfStream):
    """A perf event array whose samples are only counted in `unread`, by their first `key_size` bytes."""

    def __init__(self, key_size: int, unread: Counter[bytes], pages: int, journal: Journal) -> None:
        super().__init__(TIMED_SAMPLES, pages, journal, books_its_losses=False)
        self._key_size = key_size
        self._unread = unread

    def _consume(self, batches: list[Records]) -> None:
        keys = [payload[: self._key_size] for _, payload in timed_payloads(batches)]
        self._unread.update(keys)
        self._account.delivered(len(keys), for_the_log=False)


class BufferStream(Stream):
    """A BPF ring buffer whose records go to the bus. Only its program learns of a record that does not fit."""

    format: ProgramFormat
    knows_losses = False

    def __init__(
        self, probe: str, format_: ProgramFormat, buffer: bpf.Map, journal: Journal, bus: EventBus, names: HostNames
    ) -> None:
        self.format = format_
        self._probe = probe
        self._account = EventAccount(journal)
        self._bus = bus
        self._names = names
        self.reader = BufferReader(buffer, self._consume)

    def _consume(self, records: list[bytes], read_at: int) -> None:
        self._account.delivered(len(records), self._bus.has_log)
        print_lines = functools.partial(self.format.lines_at, records, read_at, self._names)
        size = sum(map(len, records))
        self._bus.publish(EventBatch(self._probe, len(records), size, print_lines, self.format.may_wait, self._account))
