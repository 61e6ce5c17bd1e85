"""Opening the event log: a file, a FIFO, or standard output or error."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path

from perfbpfd.base.errors import HostError
from perfbpfd.outputs.export.json_lines import LINE_START
from perfbpfd.outputs.export.line_output import LineOutput
from perfbpfd.outputs.export.line_writer import LineWriter

_STANDARD_FDS = {"stdout": 1, "stderr": 2}

log = logging.getLogger(__name__)


def _open(target: str) -> int:
    if target in _STANDARD_FDS:
        return os.dup(_STANDARD_FDS[target])
    # Events hold paths and command lines, so the file is private. Without O_NONBLOCK, a FIFO would wait for a reader.
    return os.open(target, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_CLOEXEC, 0o600)


def is_rotatable(target: str) -> bool:
    """Whether another file can take the log's place, so that it is worth opening it again."""
    return target not in _STANDARD_FDS and not Path(target).is_fifo()


def check_event_log(target: str) -> None:
    """Raise HostError if the log cannot be opened. A FIFO is left alone, since closing it would end its reader."""
    if target and not Path(target).is_fifo():
        try:
            os.close(_open(target))
        except OSError as error:
            problem = f"cannot write the event log {target}: {error.strerror}"
            raise HostError(problem, "choose another event_log") from None


def open_event_log(target: str) -> LineWriter:
    def report(error: OSError) -> None:
        log.warning("cannot write the event log %s: %s", target, error.strerror)

    return LineWriter(LineOutput(functools.partial(_open, target), LINE_START), report)
