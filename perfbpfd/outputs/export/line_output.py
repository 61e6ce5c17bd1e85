"""A file, pipe or socket that takes lines, and never joins a torn line to the next."""

from __future__ import annotations

import errno
import logging
import os
import select
import stat
from collections.abc import Callable

from perfbpfd.base.watcher import StopSignal

# How much to hand to a file at once. A crash leaves at most this much in doubt.
_FILE_WRITE_SIZE = 1 << 16
# No line of ours is longer.
_LONGEST_LINE = 1 << 20
_READER_POLL = 0.2

log = logging.getLogger(__name__)


class LineOutput:
    """Opens its descriptor with `open_fd` when there is something to write. One thread uses it.

    A line is torn by a disk that fills up, or by a writer that ends. If the lines are known to begin with
    `line_start`, a torn one is cut off the end of a file. Otherwise it is ended with a newline.
    """

    def __init__(self, open_fd: Callable[[], int], line_start: bytes = b"") -> None:
        self._open_fd = open_fd
        self._line_start = line_start
        self._fd = -1
        self.is_file = False
        # The output ends in a line that nobody is going to complete.
        self.is_torn = False

    def wait_until_writable(self, stop: StopSignal) -> bool:
        """Returns False if the signal is set first. Raises OSError."""
        while self._fd < 0:
            try:
                self._open()
            except OSError as error:
                if error.errno != errno.ENXIO:  # ENXIO: a FIFO that nobody reads yet
                    raise
                if not stop.sleep(_READER_POLL):
                    return False
        return not stop.is_set if self.is_file else stop.wait_for(self._fd, select.POLLOUT)

    def _open(self) -> None:
        self._fd = self._open_fd()
        self.is_file = stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self.is_file and self._line_start:
            self._mend_file()

    def piece_size(self, lines: bytes, start: int) -> int:
        """How many bytes from `start` to write at once: whole lines, unless the first is too long.

        A writable pipe takes PIPE_BUF bytes whole and at once, so a write to one neither blocks nor tears.
        """
        limit = min(_FILE_WRITE_SIZE if self.is_file else select.PIPE_BUF, len(lines) - start)
        end = lines.rfind(b"\n", start, start + limit) + 1
        return end - start if end else limit

    def write(self, piece: bytes) -> int:
        """Returns how many bytes were taken. Raises OSError."""
        try:
            if self.is_torn:
                os.write(self._fd, b"\n")
                self.is_torn = False
                return 0
            return os.write(self._fd, piece)
        except BlockingIOError:
            return 0

    def give_up_line(self) -> None:
        """The line that was begun will not be completed."""
        self.is_torn = True
        if self.is_file and self._line_start:
            self._mend_file()

    def _mend_file(self) -> None:
        """Cut a torn line of ours off the end of the file, or else note whether it ends in anybody's."""
        size = os.fstat(self._fd).st_size
        try:
            tail = self._unfinished_line(size) if size else b""
            self.is_torn = bool(tail)
            if tail and tail.startswith(self._line_start[: len(tail)]):
                os.ftruncate(self._fd, size - len(tail))
                os.lseek(self._fd, 0, os.SEEK_END)
                self.is_torn = False
        except OSError as error:
            log.warning("cannot check or mend the last line of the event log: %s", error.strerror)

    def _unfinished_line(self, size: int) -> bytes:
        # The descriptor may be open for writing only.
        with open(f"/proc/self/fd/{self._fd}", "rb", buffering=0) as file:
            if os.pread(file.fileno(), 1, size - 1) == b"\n":
                return b""
            return os.pread(file.fileno(), _LONGEST_LINE, max(size - _LONGEST_LINE, 0)).rpartition(b"\n")[2]

    def close(self) -> None:
        """The next write opens it again."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
