"""Events as JSON lines, and where they go."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.export.writer import Dropped, Writer
from perfbpfd.language.columns import CapturedColumn
from perfbpfd.language.values import Names

log = logging.getLogger(__name__)

Row = Sequence[Any]


def wall_clock_offset() -> int:
    """Nanoseconds to add to the kernel's monotonic clock."""
    return time.time_ns() - time.monotonic_ns()


class Formatter:
    """Works a column at a time, and prints each distinct value of a batch once."""

    def __init__(self, heading: dict[str, str], columns: Sequence[CapturedColumn]) -> None:
        self._columns = columns
        fields = "".join(f",{json.dumps(column.name)}:%s" for column in columns)
        self._template = '{"timestamp":%.6f,' + json.dumps(heading, separators=(",", ":"))[1:-1] + fields + "}\n"

    def lines(self, rows: Sequence[Row], times: Iterable[float], names: Names) -> bytes:
        fields = list(zip(*rows, strict=True))
        texts = [self._texts(column, rows, fields, names) for column in self._columns]
        return "".join(map(self._template.__mod__, zip(times, *texts, strict=False))).encode()

    @staticmethod
    def _texts(column: CapturedColumn, rows: Sequence[Row], fields: Sequence[Row], names: Names) -> Iterable[Any]:
        keys = fields[column.position]
        parts = [keys]
        if column.fold_position is not None:
            parts.append(fields[column.fold_position])
        if column.fault and any(fields[column.fault[0]]):
            parts.append(fields[column.fault[0]])
        if len(parts) > 1:
            keys = list(zip(*parts, strict=True))
        elif column.printer.is_plain_number and not max(keys) >> 63:
            return keys
        shown = {key: json.dumps(column.show(row, names)) for key, row in dict(zip(keys, rows, strict=True)).items()}
        return map(shown.__getitem__, keys)


def _opener(target: str) -> Callable[[], int]:
    if target in ("stdout", "stderr"):
        return lambda: os.dup(1 if target == "stdout" else 2)
    # Events hold paths and command lines, so the file is private.
    return lambda: os.open(target, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o600)


def check_event_log(target: str) -> None:
    if target and not Path(target).is_fifo():
        try:
            os.close(_opener(target)())
        except OSError as error:
            raise HostError(
                f"cannot write the event log {target}: {error.strerror}; choose another event_log"
            ) from None


class EventBus:
    """Hands lines to the event log and to each `perfbpfd tail`."""

    def __init__(self) -> None:
        self._log: Writer | None = None
        self._target = ""
        # Each is given a probe's name and its lines.
        self.listeners: set[Callable[[str, bytes], None]] = set()

    @property
    def wanted(self) -> bool:
        return bool(self._log or self.listeners)

    def log_to(self, target: str, patience: float = 0) -> None:
        """Also reopens a file that has been rotated."""

        def failed(error: OSError) -> None:
            log.warning("cannot write the event log %s: %s", target, error.strerror)

        # Two writers on one output would cut into each other's lines.
        if self._log and target == self._target:
            self._log.reopen = not Path(target).is_fifo()
            return
        self._target = target
        old, self._log = self._log, Writer(_opener(target), failed) if target else None
        if old:
            old.close(patience)

    def publish(self, probe: str, lines: bytes, dropped: Dropped | None = None) -> None:
        if self._log:
            self._log.write(lines, dropped)
        for listener in list(self.listeners):
            listener(probe, lines)
