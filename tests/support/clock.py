"""A clock for an Engine, so that a test need not wait for time to pass."""

from perfbpfd.base.clock import Clock


class JumpingClock(Clock):
    """The real time, plus all its jumps. An Engine notices a jump when it next wakes, as at a snapshot."""

    def __init__(self):
        self._ahead = 0.0

    def now(self):
        return super().now() + self._ahead

    def jump(self, seconds):
        self._ahead += seconds
