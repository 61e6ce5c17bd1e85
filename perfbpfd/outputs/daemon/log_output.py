"""The daemon's log, on standard error."""

from __future__ import annotations

import logging
import os

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.line_output import LineOutput
from perfbpfd.outputs.export.line_writer import LineWriter

_PATIENCE = 2.0


class LogHandler(logging.Handler):
    """Writes on a thread of its own, since standard error may be the same blocked pipe as the event log."""

    def __init__(self) -> None:
        super().__init__()
        self._writer: LineWriter | None = LineWriter(LineOutput(lambda: os.dup(2)))
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        text = level + printable(self.format(record), keep="\n") + "\n"
        if self._dropped:
            text = f"warning: {self._dropped} messages were dropped while standard error was blocked\n{text}"
        if self._writer:
            self._dropped = 0 if self._writer.write(text.encode(errors="replace")) else self._dropped + 1

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close(_PATIENCE)
        super().close()
