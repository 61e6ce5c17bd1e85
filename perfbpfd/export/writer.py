"""Lines to a descriptor that may block, written by a thread so that nobody else ever waits."""

from __future__ import annotations

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable

MAX_QUEUED_BYTES = 4 << 20

# Told how many lines were not written.
Dropped = Callable[[int], None]


class Writer:
    """`open_output` runs in the thread, as opening a FIFO waits for a reader. The writer closes what it opens."""

    def __init__(self, open_output: Callable[[], int], failed: Callable[[OSError], None] | None = None) -> None:
        self._open = open_output
        self._failed = failed
        self._queue: deque[tuple[bytes, Dropped | None]] = deque()
        self._queued = 0
        self._closing = False
        # Set this to have the output opened anew before the next lines.
        self.reopen = False
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._queued < MAX_QUEUED_BYTES

    def write(self, lines: bytes, dropped: Dropped | None = None) -> None:
        with self._change:
            if self.has_room:
                self._queue.append((lines, dropped))
                self._queued += len(lines)
                self._change.notify()
            elif dropped:
                dropped(lines.count(b"\n"))

    def close(self, patience: float = 0) -> None:
        """The thread ends when it has written what is queued."""
        with self._change:
            self._closing = True
            self._change.notify()
        self._thread.join(patience)

    def _run(self) -> None:
        fd, failing = -1, False
        while True:
            with self._change:
                self._change.wait_for(lambda: self._queue or self._closing)
                if not self._queue:
                    break
                lines, dropped = self._queue.popleft()
            rest = memoryview(lines)
            try:
                if self.reopen and fd >= 0:
                    closing, fd = fd, -1
                    os.close(closing)
                self.reopen = False
                fd = self._open() if fd < 0 else fd
                while rest:
                    rest = rest[_write(fd, rest) :]
                failing = False
            except OSError as error:
                if self._failed and not failing:
                    self._failed(error)
                failing = True
            with self._change:
                self._queued -= len(lines)
                if rest and dropped:
                    dropped(bytes(rest).count(b"\n"))
        if fd >= 0:
            os.close(fd)


def _write(fd: int, data: memoryview) -> int:
    try:
        return os.write(fd, data)
    except BlockingIOError:
        poller = select.poll()
        poller.register(fd, select.POLLOUT)
        poller.poll()
        return 0


class LogHandler(logging.Handler):
    """Standard error may be the same blocked pipe as the event log."""

    def __init__(self) -> None:
        super().__init__()
        self._writer = Writer(lambda: os.dup(2))

    def emit(self, record: logging.LogRecord) -> None:
        self._writer.write(self.format(record).encode(errors="replace") + b"\n")

    def close(self) -> None:
        self._writer.close(patience=2)
        super().close()
