"""A ring on every CPU, drained by the loop and kept up as CPUs come and go."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable

from perfbpfd.base.loop import Loop
from perfbpfd.kernel import cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.ringbuf import PerfRing, Records, RingSet

# A ring wakes the loop only past its watermark, so it is also read on a timer: often while records come,
# and ever more rarely while none does, since each wake-up counts against an idle daemon.
_BUSY, _IDLE, _SLOWING = 0.05, 1.0, 1.1


class RingReader:
    """May be made on any thread. From `start` on, it belongs to the loop.

    `opened` is told of each new event. `inherit` may give up one that the last daemon had on a CPU.
    """

    def __init__(
        self,
        attr: perf.Attr,
        pages: int,
        consume: Callable[[list[Records]], None],
        opened: Callable[[int, PerfRing], None] = lambda cpu, ring: None,
        inherit: Callable[[int], Handle | None] = lambda cpu: None,
    ) -> None:
        self.rings = RingSet(attr, pages)
        self._consume = consume
        self._opened = opened
        self._loop: Loop | None = None
        self._pause = _BUSY
        try:
            for cpu in cpus.online():
                if event := inherit(cpu):
                    with contextlib.suppress(OSError):  # the CPU then gets a new one
                        self.rings.open(cpu, event)
            self.follow_cpus()
        except OSError:
            self.rings.close()
            raise

    def start(self, loop: Loop, timed: bool = True) -> None:
        self._loop = loop
        for ring in self.rings.rings.values():
            loop.watch(ring.event.fd, self.drain)
        if timed:
            self._poll()

    def _poll(self) -> None:
        if self._loop:
            self._pause = min(self._pause * _SLOWING, _IDLE)
            try:
                self.drain()
            finally:
                self._loop.later(self._pause, self._poll)

    def read(self) -> list[Records]:
        return [records for ring in self.rings.rings.values() if (records := ring.read()).data]

    def drain(self) -> None:
        if batches := self.read():
            self._pause = _BUSY
            self._consume(batches)

    def follow_cpus(self) -> bool:
        """Returns whether any ring was opened."""
        stale = self.rings.stale(cpus.online())
        if stale and self._loop:
            self.drain()
        for cpu in stale:
            if self._loop and cpu in self.rings.rings:
                self._loop.forget(self.rings.rings[cpu].event.fd)
            try:
                ring = self.rings.open(cpu)
            except OSError as error:
                if error.errno == errno.ENODEV:  # it has gone offline again
                    continue
                raise
            self._opened(cpu, ring)
            if self._loop:
                self._loop.watch(ring.event.fd, self.drain)
        return bool(stale)

    def close(self) -> None:
        if self._loop:
            for ring in self.rings.rings.values():
                self._loop.forget(ring.event.fd)
        self._loop = None
        self.rings.close()
