"""Bounds on the work on debug information and on code without rules: no file may cost another its stacks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

# A file may take so many seconds of CPU time at once, and this share of the time in the long run.
_MOST_SECONDS, _SHARE_OF_TIME = 2.0, 0.02


class MemoryPool:
    """The memory for one kind of data, in bytes: for all files and for each. A file's first few are always granted."""

    def __init__(self, most: int, most_of_file: int, granted: int = 0) -> None:
        self.left, self.most_of_file, self.granted = most, most_of_file, granted


class MemoryAllowance:
    """One file's part of a pool. It is given back when this object goes."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._taken = 0

    def reserve(self, size: int) -> bool:
        """Take so many more bytes, if there is room for them."""
        pool, total = self._pool, self._taken + size
        if total > pool.granted and (total > pool.most_of_file or size > pool.left):
            return False
        self._taken, pool.left = total, pool.left - size
        return True

    def __del__(self) -> None:
        self._pool.left += self._taken


class TimeAllowance:
    """The CPU time that one kind of work on one file may take."""

    def __init__(self) -> None:
        self._seconds_left = _MOST_SECONDS
        self._counted_at = time.monotonic()

    @property
    def is_used_up(self) -> bool:
        now = time.monotonic()
        self._seconds_left = min(self._seconds_left + (now - self._counted_at) * _SHARE_OF_TIME, _MOST_SECONDS)
        self._counted_at = now
        return self._seconds_left <= 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._seconds_left -= time.thread_time() - began
