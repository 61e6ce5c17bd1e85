"""Writing lines on a thread of their own, so that nobody else ever waits for a slow output."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from perfbpfd.base.threads import start_thread
from perfbpfd.base.watcher import StopSignal
from perfbpfd.outputs.export.line_output import LineOutput

MAX_QUEUED_BYTES = 4 << 20
# How long a writer that has been told to give up may take to do so.
_LAST_MOMENT = 1.0


class Account(Protocol):
    """Is told what becomes of lines. Each line is in the end either written or dropped."""

    def writing(self, count: int, may_stop_mid_line: bool) -> None:
        """A write that would complete so many lines is about to begin."""

    def wrote(self, count: int, tried: int, is_mid_line: bool) -> None:
        """That write has ended, and has completed `count` of the `tried` lines."""

    def dropped(self, count: int) -> None:
        """So many lines will never be written."""


class LineWriter:
    """Queues lines for an output, and drops them when the queue is full or the output fails.

    `on_failure` is told of the first error of each spell of them.
    """

    def __init__(self, output: LineOutput, on_failure: Callable[[OSError], None] | None = None) -> None:
        self._output = output
        self._on_failure = on_failure
        self._is_failing = False
        self._queue: deque[tuple[bytes, Account | None]] = deque()
        self._queued_bytes = 0
        self._is_closing = False
        self._reopens = False
        self._change = threading.Condition()
        self._give_up = StopSignal()
        self._thread = start_thread("writer", self._run)

    @property
    def has_room(self) -> bool:
        return self._queued_bytes < MAX_QUEUED_BYTES and not self._is_closing

    def write(self, lines: bytes, account: Account | None = None) -> bool:
        """Queue whole lines. Returns False if they were dropped for lack of room."""
        with self._change:
            if self.has_room:
                self._queue.append((lines, account))
                self._queued_bytes += len(lines)
                self._change.notify()
                return True
        if account:
            account.dropped(lines.count(b"\n"))
        return False

    @property
    def is_torn(self) -> bool:
        """After `close`: whether the output may end in the middle of a line."""
        return self._output.is_torn or self._thread.is_alive()

    def reopen(self) -> None:
        """Have the output closed, and opened anew before the next lines, as after a file has been rotated."""
        self._reopens = True
        # This wakes an idle writer.
        self.write(b"")

    def note_torn_line(self) -> None:
        """Before the first line: an earlier writer may have left the output in the middle of one."""
        self._output.is_torn = True

    def close(self, patience: float) -> None:
        """Write what is queued for up to `patience` seconds, and drop the rest."""
        with self._change:
            self._is_closing = True
            self._change.notify()
        self._thread.join(patience)
        self._give_up.set()
        self._thread.join(_LAST_MOMENT)
        if not self._thread.is_alive():
            self._give_up.close()

    def _run(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._queue or self._is_closing)
                if not self._queue:
                    break
                lines, account = self._queue.popleft()
            done = self._write_lines(lines, account)
            if done < len(lines) and account:
                account.dropped(lines.count(b"\n", done))
            with self._change:
                self._queued_bytes -= len(lines)
        self._output.close()

    def _write_lines(self, lines: bytes, account: Account | None) -> int:
        """Returns how many bytes were written before the output failed or the writer gave up."""
        done = 0
        try:
            if self._reopens:
                self._reopens = False
                self._output.close()
            while done < len(lines) and self._output.wait_until_writable(self._give_up):
                done += self._write_piece(lines, done, account)
            self._is_failing = False
        except OSError as error:
            if self._on_failure and not self._is_failing:
                self._on_failure(error)
            self._is_failing = True
        if not _is_line_start(lines, done):
            self._output.give_up_line()
        return done

    def _write_piece(self, lines: bytes, start: int, account: Account | None) -> int:
        piece = lines[start : start + self._output.piece_size(lines, start)]
        if account is None:
            return self._output.write(piece)
        tried, taken = piece.count(b"\n"), 0
        account.writing(tried, not (_is_line_start(lines, start) and piece.endswith(b"\n")))
        try:
            taken = self._output.write(piece)
        finally:
            completed = tried if taken == len(piece) else piece.count(b"\n", 0, taken)
            account.wrote(completed, tried, self._output.is_torn or not _is_line_start(lines, start + taken))
        return taken


def _is_line_start(lines: bytes, position: int) -> bool:
    return position == 0 or lines[position - 1 : position] == b"\n"
