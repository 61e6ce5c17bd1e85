"""A BPF ring buffer, which all CPUs share, read with libbpf."""

from __future__ import annotations

import ctypes
import errno
import time
from collections.abc import Callable

from perfbpfd.base.loop import Loop
from perfbpfd.host.libbpf import ON_RECORD, checked, libbpf
from perfbpfd.kernel import bpf


class BufferReader:
    """Hands the records of one buffer to `consume`, with the monotonic time at which they were read.

    Unread records stay in the map, so the next daemon finds them. From `start` to `stop` it belongs to the loop.
    """

    def __init__(self, buffer: bpf.Map, consume: Callable[[list[bytes], int], None]) -> None:
        self._buffer = buffer
        self._consume = consume
        self._loop: Loop | None = None
        self._records: list[bytes] = []
        self._bytes_left = 0
        # libbpf keeps only the address of this.
        self._on_record = ON_RECORD(self._take)
        self._manager: int | None = checked(libbpf().ring_buffer__new(buffer.handle.fd, self._on_record, None, None))

    def _take(self, _: object, address: int, size: int) -> int:
        """An error ends libbpf's reading after this record. Otherwise a fast writer could keep it going for ever."""
        self._records.append(ctypes.string_at(address, size))
        self._bytes_left -= max(size, 1)
        return 0 if self._bytes_left > 0 else -errno.EAGAIN

    def start(self, loop: Loop) -> None:
        if self._loop is None:
            self._loop = loop
            loop.watch(self._buffer.handle.fd, self.drain)

    def drain(self) -> None:
        if self._loop:
            self._bytes_left = self._buffer.spec.entries
            libbpf().ring_buffer__consume(self._manager)
            records, self._records = self._records, []
            if records:
                self._consume(records, time.monotonic_ns())

    def stop(self) -> None:
        """Drain it for the last time."""
        if loop := self._loop:
            try:
                self.drain()
            finally:
                self._loop = None
                loop.unwatch(self._buffer.handle.fd)

    def close(self) -> None:
        manager, self._manager = self._manager, None
        libbpf().ring_buffer__free(manager)
