"""What only the daemon knows of a probe, in a memfd that outlives it. docs/restart-state.md has the format."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import struct
import threading
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from perfbpfd.base.errors import Keyword
from perfbpfd.base.memfd import create_memfd
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.running.state.changes import Changes, Tables, encode_tables, replay

MAGIC = b"perfbpfd"
VERSION = 2
# The header is the magic, the version, and the offsets at which the log begins and ends. The tallies follow.
_HEADER = struct.Struct("=8sQQQ")
_TALLIES_AT = 64
_FIRST_RECORD_AT = 4096
# A record is the length and the CRC-32 of its body, then the body.
_RECORD = struct.Struct("=QQ")
# A log is rewritten when it has doubled since the last time, and has grown by at least this much.
_LEAST_WASTE = 1 << 16

log = logging.getLogger(__name__)


class Tally(Keyword):
    """The counters in a journal's header, in their stored order."""

    # Events: read from the rings, never read, and not taken by the event log.
    DELIVERED = "delivered"
    ORPHANED = "orphaned"
    UNWRITTEN = "unwritten"
    # Hits that the kernel skipped.
    MISSED = "missed"
    # Records that did not fit rings whose writer keeps no count of that.
    RING_LOST = "ring_lost"
    # The inventory's BPF programs.
    LOADS = "loads"
    UNLOADS = "unloads"
    # How many skipped hits the attached programs showed when they were last asked.
    MISSED_MARK = "missed_mark"
    # Events that the log took, or that no log wanted; that are in a write just now; that were in one at a crash.
    WRITTEN = "written"
    WRITING = "writing"
    UNCERTAIN = "uncertain"
    # 1 while the log's last line is one of this probe's, and may be incomplete.
    MID_LINE = "mid_line"


_TALLIES = struct.Struct(f"={len(Tally)}q")


class Damaged(Exception):
    """What was stored cannot be used, and trying again will not help."""


@dataclass
class Contents:
    """All that a journal holds."""

    tallies: Mapping[Tally, int] = field(default_factory=dict)
    tables: Tables = field(default_factory=dict)


def read_exactly(handle: Handle, offset: int, size: int) -> bytes:
    """Raises Damaged if the descriptor is no file that long, and OSError if it cannot be read just now."""
    if size < 0 or offset + size > os.fstat(handle.fd).st_size:
        raise Damaged
    return os.pread(handle.fd, size, offset)


def _write_all(handle: Handle, offset: int, content: bytes) -> None:
    if os.pwrite(handle.fd, content, offset) < len(content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _records(bodies: Iterable[bytes]) -> bytes:
    return b"".join(_RECORD.pack(len(body), zlib.crc32(body)) + body for body in bodies)


def _replay_log(content: bytes) -> Tables:
    tables: Tables = {}
    position = 0
    try:
        while position < len(content):
            length, checksum = _RECORD.unpack_from(content, position)
            position += _RECORD.size
            body = content[position : position + length]
            if zlib.crc32(body) != checksum:
                raise Damaged
            replay(body, tables)
            position += length
    except (struct.error, ValueError, TypeError, RecursionError):
        raise Damaged from None
    return tables


def peek(handle: Handle, tally: Tally) -> int:
    """One tally of a stored journal, without opening it. It is 0 if the journal is damaged or of another version."""
    try:
        magic, version, _, _ = _HEADER.unpack(read_exactly(handle, 0, _HEADER.size))
        tallies = _TALLIES.unpack(read_exactly(handle, _TALLIES_AT, _TALLIES.size))
    except Damaged:
        return 0
    return int(tallies[list(Tally).index(tally)]) if (magic, version) == (MAGIC, VERSION) else 0


class Journal:
    """A few tallies, which are overwritten, and a log of changes to tables. Any thread may use it.

    Every update takes effect with one write within the first page, which the death of the process cannot
    cut in two. Without a `handle` nothing outlives the process, and only the tallies are kept.
    """

    def __init__(self, handle: Handle | None, tallies: Mapping[Tally, int], start: int = 0, end: int = 0) -> None:
        self.handle = handle
        self._tallies = {tally: tallies.get(tally, 0) for tally in Tally}
        self._start, self._end = start, end
        self._compacted_size = end - start
        self._lock = threading.Lock()
        self._is_failing = False

    @classmethod
    def create(cls, contents: Contents, outlives_process: bool = True) -> Journal:
        if not outlives_process:
            return cls(None, contents.tallies)
        with contextlib.ExitStack() as undo:
            handle = undo.enter_context(Handle(create_memfd("perfbpfd-journal")))
            os.ftruncate(handle.fd, _FIRST_RECORD_AT)
            journal = cls(handle, contents.tallies)
            journal._replace_log(handle, _FIRST_RECORD_AT, _records(encode_tables(contents.tables)))
            _write_all(handle, _TALLIES_AT, _TALLIES.pack(*journal._tallies.values()))
            undo.pop_all()
        return journal

    @classmethod
    def open(cls, handle: Handle) -> tuple[Journal, Tables]:
        """Take over a stored journal. Raises Damaged or OSError, and the handle is then still the caller's."""
        magic, version, start, end = _HEADER.unpack(read_exactly(handle, 0, _HEADER.size))
        if (magic, version) != (MAGIC, VERSION):
            raise Damaged
        tallies = _TALLIES.unpack(read_exactly(handle, _TALLIES_AT, _TALLIES.size))
        tables = _replay_log(read_exactly(handle, start, end - start))
        return cls(handle, dict(zip(Tally, tallies, strict=True)), start, end), tables

    def __getitem__(self, tally: Tally) -> int:
        return self._tallies[tally]

    def add(self, amounts: Mapping[Tally, int]) -> None:
        """Add to several tallies at once."""
        with self._lock:
            for tally, amount in amounts.items():
                self._tallies[tally] += amount
            if self.handle and any(amounts.values()):
                try:
                    _write_all(self.handle, _TALLIES_AT, _TALLIES.pack(*self._tallies.values()))
                except OSError as error:
                    self._report(error)

    def new_changes(self) -> Changes:
        return Changes(is_wanted=self.handle is not None)

    def write(self, changes: Changes) -> bool:
        """Append the changes, and clear them. If that fails it returns False, and they stay for the next try."""
        if not changes:
            return True
        record = _records([changes.encode()])
        with self._lock:
            if self.handle:
                try:
                    _write_all(self.handle, self._end, record)
                    self._set_log(self.handle, self._start, self._end + len(record))
                except OSError as error:
                    self._report(error)
                    return False
            self._is_failing = False
        changes.clear()
        return True

    def compact(self) -> None:
        """Rewrite the log without what later changes have undone, if that is worth it.

        This is slow, but other threads can go on writing meanwhile. Only one thread may compact or close.
        """
        handle, start, end = self.handle, self._start, self._end
        if handle is None or end - start < 2 * self._compacted_size + _LEAST_WASTE:
            return
        try:
            compacted = _records(encode_tables(_replay_log(read_exactly(handle, start, end - start))))
            with self._lock:
                compacted += read_exactly(handle, end, self._end - end)
                fits_in_front = _FIRST_RECORD_AT + len(compacted) <= start
                self._replace_log(handle, _FIRST_RECORD_AT if fits_in_front else self._end, compacted)
                os.ftruncate(handle.fd, self._end)
        except OSError as error:
            self._report(error)

    def _replace_log(self, handle: Handle, start: int, content: bytes) -> None:
        _write_all(handle, start, content)
        self._set_log(handle, start, start + len(content))
        self._compacted_size = len(content)

    def _set_log(self, handle: Handle, start: int, end: int) -> None:
        _write_all(handle, 0, _HEADER.pack(MAGIC, VERSION, start, end))
        self._start, self._end = start, end

    def _report(self, error: OSError) -> None:
        if not self._is_failing:
            log.warning("cannot write a journal: %s; trying again at the next change", describe(error))
        self._is_failing = True

    def close(self) -> None:
        """Later updates are kept in memory only."""
        with self._lock:
            handle, self.handle = self.handle, None
        if handle:
            handle.close()
