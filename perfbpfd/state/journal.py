"""What only the daemon knows of a probe, in a memfd that can outlive it. The format is in docs/architecture.md."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from typing import Any

from perfbpfd.kernel.syscalls import Handle

VERSION = 1
# Counters that are written in place as they grow, so that a crash cannot set them back.
TALLIES = ("delivered", "orphaned", "unwritten", "missed", "ring_lost", "loads", "unloads", "missed_mark", "rings")

_MAGIC = int.from_bytes(b"perfbpfd", "little")
_CURRENT, _FIRST_TALLY = 2, 8
_HEADER_SIZE = 4096
_RECORD = struct.Struct("=QQ")


class Journal:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self._memory = mmap.mmap(handle.fd, _HEADER_SIZE)
        self._words = memoryview(self._memory).cast("Q")
        # Nobody will read the saved state unless the descriptor is kept somewhere.
        self.is_kept = False

    @classmethod
    def create(cls) -> Journal:
        handle = Handle(os.memfd_create("perfbpfd-journal"))
        os.ftruncate(handle.fd, _HEADER_SIZE)
        journal = cls(handle)
        journal._words[0], journal._words[1] = _MAGIC, VERSION
        journal._write(b"{}", _HEADER_SIZE)
        return journal

    @classmethod
    def adopt(cls, handle: Handle) -> tuple[Journal, dict[str, Any]] | None:
        """With its saved state. None if it is damaged or of another version; the handle then stays open."""
        try:
            magic, version, current = struct.unpack("=3Q", os.pread(handle.fd, 24, 0))
            length, checksum = _RECORD.unpack(os.pread(handle.fd, _RECORD.size, current))
            body = os.pread(handle.fd, min(length, os.fstat(handle.fd).st_size), current + _RECORD.size)
            if (magic, version, checksum) != (_MAGIC, VERSION, zlib.crc32(body)):
                return None
            state = json.loads(body)
            return cls(handle), state
        except (OSError, ValueError, OverflowError, struct.error):
            return None

    def __getitem__(self, tally: str) -> int:
        return self._words[_FIRST_TALLY + TALLIES.index(tally)]

    def add(self, tally: str, amount: int) -> None:
        # A writer may still report lines that it dropped after their probe has gone.
        if self.handle.fd >= 0:
            self._words[_FIRST_TALLY + TALLIES.index(tally)] += amount

    def save(self, state: dict[str, Any]) -> None:
        """The new state goes beside the old, and one store then switches to it."""
        if self.is_kept:
            body, current = json.dumps(state, separators=(",", ":")).encode(), self._words[_CURRENT]
            length, _ = _RECORD.unpack(os.pread(self.handle.fd, _RECORD.size, current))
            fits_before = _HEADER_SIZE + _RECORD.size + len(body) <= current
            self._write(body, _HEADER_SIZE if fits_before else current + _RECORD.size + length)

    def _write(self, body: bytes, offset: int) -> None:
        os.pwrite(self.handle.fd, _RECORD.pack(len(body), zlib.crc32(body)) + body, offset)
        self._words[_CURRENT] = offset

    def close(self) -> None:
        self.handle.close()
        self._words.release()
        self._memory.close()
