"""A ring on every CPU, drained by the loop and kept up as CPUs come and go."""

from __future__ import annotations

import contextlib
import errno
import logging
from collections.abc import Callable, Mapping

from perfbpfd.base.loop import Loop
from perfbpfd.kernel import cpus, perf
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.ringbuf import PerfRing, Records, RingSet

# A ring wakes the loop only past its watermark, so it is also read on a timer: often while records come,
# and ever more rarely while none does, since each wake-up counts against an idle daemon.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_GROWTH = 0.05, 1.0, 1.1

log = logging.getLogger(__name__)


class RingReader:
    """Hands the records of its rings to `consume`.

    From `start` to `stop` it belongs to the loop, except for `open_missing`, which can take a second.
    """

    def __init__(self, attr: perf.Attr, pages: int, consume: Callable[[list[Records]], None]) -> None:
        self.rings = RingSet(attr, pages)
        self._consume = consume
        self._loop: Loop | None = None
        self._pause = _SHORTEST_PAUSE

    def adopt(self, cpu: int, event: Handle) -> None:
        """Map the ring of an event that the last daemon had. If that fails, `open_missing` makes a new one."""
        try:
            self.rings.open(cpu, event)
        except OSError as error:
            log.warning("cannot map the stored ring of CPU %d: %s; opening a new one", cpu, describe(error))

    def open_missing(self) -> dict[int, PerfRing]:
        """New rings, to `install`, for the CPUs that have none or have been offline."""
        opened = {}
        with contextlib.ExitStack() as undo:
            for cpu in self.rings.stale(cpus.online()):
                try:
                    opened[cpu] = self.rings.make(cpu)
                except OSError as error:
                    if error.errno != errno.ENODEV:  # ENODEV: the CPU has gone offline again
                        raise
                else:
                    undo.callback(opened[cpu].close)
            undo.pop_all()
        return opened

    def install(self, rings: Mapping[int, PerfRing]) -> None:
        if self._loop:
            self.drain()
        for cpu, ring in rings.items():
            if self._loop and cpu in self.rings.rings:
                self._loop.unwatch(self.rings.rings[cpu].event.fd)
            self.rings.put(cpu, ring)
            if self._loop:
                self._loop.watch(ring.event.fd, self.drain)

    def start(self, loop: Loop, polled: bool = True) -> None:
        if self._loop is None:
            self._loop = loop
            for ring in self.rings.rings.values():
                loop.watch(ring.event.fd, self.drain)
            if polled:
                loop.later(self._pause, self._poll)

    def _poll(self) -> None:
        if self._loop:
            self._pause = min(self._pause * _PAUSE_GROWTH, _LONGEST_PAUSE)
            try:
                self.drain()
            finally:
                self._loop.later(self._pause, self._poll)

    def read(self) -> list[Records]:
        """Take the records out of every ring that has any."""
        return [records for ring in self.rings.rings.values() if (records := ring.read()).data]

    def drain(self) -> None:
        if self._loop and (batches := self.read()):
            self._pause = _SHORTEST_PAUSE
            self._consume(batches)

    def stop(self) -> None:
        """Drain the rings for the last time."""
        if loop := self._loop:
            try:
                self.drain()
            finally:
                self._loop = None
                for ring in self.rings.rings.values():
                    loop.unwatch(ring.event.fd)

    def close(self) -> None:
        self.rings.close()
