"""The time that the Engine goes by."""

from __future__ import annotations

import time


class Clock:
    """Monotonic seconds, for everything that falls due: sweeps, expiry, and the pauses of `max_rate`.

    An Engine can be given a subclass whose time jumps, so that a test need not wait for an hour to pass.
    """

    def now(self) -> float:
        return time.monotonic()


def wall_clock_offset() -> int:
    """The nanoseconds to add to the kernel's monotonic time to get Unix time."""
    return time.time_ns() - time.monotonic_ns()
