"""The mmapped ring of a perf event: its arithmetic, its records, and one such ring on each CPU."""

from __future__ import annotations

import errno
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from perfbpfd.kernel import perf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.kernel.syscalls import Handle

# Where struct perf_event_mmap_page has data_head, data_tail, data_offset and data_size, in 64-bit words.
HEAD, TAIL, DATA_OFFSET, DATA_SIZE = 128, 129, 130, 131
HEADER = struct.Struct("=IHH")
# A LOST record: after the header and an event's id, how many records were dropped.
_LOST = struct.Struct("=16xQ")
# In a sample of PERF_SAMPLE_RAW alone, the payload follows the header and a 32-bit length.
RAW_PAYLOAD = HEADER.size + 4


class Ring:
    """The reader's side of a ring in any writable memory: a control page, then the data."""

    def __init__(self, memory: mmap.mmap | bytearray, fence: Callable[[], object] | None = None) -> None:
        self._bytes = memoryview(memory)
        # Items of a cast view are loaded and stored whole, which struct does not promise.
        self._words = self._bytes.cast("Q")
        self._start, self._size = self._words[DATA_OFFSET], self._words[DATA_SIZE]
        self._fence = fence or fence_for()

    @property
    def fill(self) -> float:
        """The part of the ring that unread records take, from 0 to 1."""
        return (self._words[HEAD] - self._words[TAIL]) % (1 << 64) / self._size

    def take(self) -> bytes:
        """Every record written so far, in one piece. At most one ring's worth, however fast the writer."""
        head, tail = self._words[HEAD], self._words[TAIL]
        if head == tail:
            return b""
        self._fence()
        length = min((head - tail) % (1 << 64), self._size)
        first = tail % self._size
        straight = min(length, self._size - first)
        data = self._bytes[self._start + first : self._start + first + straight].tobytes()
        if straight < length:
            data += self._bytes[self._start : self._start + length - straight]
        self._fence()
        self._words[TAIL] = head
        return data

    def release(self) -> None:
        self._words.release()
        self._bytes.release()


@dataclass
class Records:
    """Where in `data` the records of each type begin, and what LOST records reported."""

    data: bytes
    starts: dict[int, list[int]] = field(default_factory=dict)
    lost: int = 0
    damaged: bool = False


def _uniform_samples(data: bytes) -> range | None:
    """Where each sample begins, if `data` holds only samples of one size. That is usual, and needs no walk."""
    kind, _, size = HEADER.unpack_from(data) if len(data) >= HEADER.size else (0, 0, 0)
    if kind != perf.RECORD_SAMPLE or not size or size % HEADER.size or len(data) % size:
        return None
    headers = memoryview(data).cast("Q")[:: size // HEADER.size]
    return range(0, len(data), size) if headers.tobytes() == data[: HEADER.size] * len(headers) else None


def split(data: bytes) -> Records:
    """Find the records in a ring's data. One whose size cannot be right ends the walk, and sets `damaged`."""
    if starts := _uniform_samples(data):
        return Records(data, {perf.RECORD_SAMPLE: list(starts)})
    records = Records(data)
    position, end, header = 0, len(data), HEADER.unpack_from
    while position < end:
        kind, _, size = header(data, position) if end - position >= HEADER.size else (0, 0, 0)
        if size < HEADER.size or position + size > end or (kind == perf.RECORD_LOST and size < _LOST.size):
            records.damaged = True
            break
        if kind == perf.RECORD_LOST:
            records.lost += _LOST.unpack_from(data, position)[0]
        else:
            records.starts.setdefault(kind, []).append(position)
        position += size
    return records


class PerfRing:
    """An enabled event on one CPU with `pages` (a power of two) of ring.

    Given an `event` whose last ring has been unmapped, it takes that over and opens none.
    """

    def __init__(self, attr: perf.Attr, cpu: int, pages: int, event: Handle | None = None) -> None:
        self.event: Handle = event or perf.open_event(attr, cpu)
        try:
            counts = perf.read_event(self.event)
            self._memory = mmap.mmap(self.event.fd, (1 + pages) * mmap.PAGESIZE)
        except OSError:
            self.event.close()
            raise
        self._ring = Ring(self._memory)
        # None for an event without PERF_FORMAT_LOST.
        self._lost_before = counts[2] if len(counts) > 2 else None
        self._reported_lost = 0

    @property
    def fill(self) -> float:
        return self._ring.fill

    def take(self) -> bytes:
        """Its records, for a reader that walks them itself. `lost` then knows of no LOST record."""
        return self._ring.take()

    def read(self) -> Records:
        records = split(self._ring.take())
        self._reported_lost += records.lost
        return records

    def lost(self) -> int:
        """Records dropped so far. A LOST record comes only with the next that fits, so the event is asked."""
        if self._lost_before is None:
            return self._reported_lost
        return perf.read_event(self.event)[2] - self._lost_before

    def close(self) -> None:
        self._ring.release()
        self._memory.close()
        self.event.close()


class RingSet:
    """A ring on every online CPU."""

    def __init__(self, attr: perf.Attr, pages: int) -> None:
        self._attr = attr
        self._pages = pages
        self._lost_by_closed = 0
        self.rings: dict[int, PerfRing] = {}

    def stale(self, online: list[int]) -> list[int]:
        """The CPUs that lack a working ring."""
        return [cpu for cpu in online if cpu not in self.rings or not perf.is_running(self.rings[cpu].event, cpu)]

    def open(self, cpu: int, event: Handle | None = None) -> PerfRing:
        """Replaces the CPU's ring, if it has one: read that first. `event` is as for PerfRing."""
        self._close_ring(cpu)
        self.rings[cpu] = self.make(cpu, event)
        return self.rings[cpu]

    def make(self, cpu: int, event: Handle | None = None) -> PerfRing:
        """A ring that is not in the set yet. With `put`, this is `open` in two steps, which two threads can share."""
        counting = replace(self._attr, read_format=self._attr.read_format | perf.FORMAT_LOST)
        try:
            return PerfRing(counting, cpu, self._pages, event)
        except OSError as error:
            if event or error.errno != errno.EINVAL:  # EINVAL: a kernel without PERF_FORMAT_LOST
                raise
            return PerfRing(self._attr, cpu, self._pages)

    def put(self, cpu: int, ring: PerfRing) -> None:
        """Make this the CPU's ring, and close the one that it had."""
        self._close_ring(cpu)
        self.rings[cpu] = ring

    def _close_ring(self, cpu: int) -> None:
        if old := self.rings.pop(cpu, None):
            self._lost_by_closed += old.lost()
            old.close()

    def lost(self) -> int:
        return self._lost_by_closed + sum(ring.lost() for ring in self.rings.values())

    def close(self) -> None:
        while self.rings:
            self.rings.popitem()[1].close()
