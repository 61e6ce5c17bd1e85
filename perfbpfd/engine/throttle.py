"""`max_rate`: when to suspend a probe, and when to try it again."""

from __future__ import annotations

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 600.0
# After this long without a suspension, the next pause is the shortest again.
_CALM = 60.0
_SHORTEST_WINDOW = 0.5


class Throttle:
    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None
        self.pause = 0.0
        self.resume_at = 0.0

    def rate(self, now: float, hits: int) -> float:
        """Hits a second since the last call."""
        if self._last and now - self._last[0] < _SHORTEST_WINDOW:
            return 0.0
        last, self._last = self._last, (now, hits)
        return (hits - last[1]) / (now - last[0]) if last else 0.0

    def suspend(self, now: float) -> None:
        calm = not self.pause or now - self.resume_at > _CALM
        self.pause = FIRST_PAUSE if calm else min(2 * self.pause, LONGEST_PAUSE)
        self.resume_at, self._last = now + self.pause, None
