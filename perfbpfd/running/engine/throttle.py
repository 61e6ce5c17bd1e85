"""`max_rate`: how fast a probe is hit, and for how long to suspend one that is hit too fast."""

from __future__ import annotations

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 600.0
# After this long without a suspension, the next pause is the shortest again.
_CALM = 60.0
_SHORTEST_WINDOW = 0.5


class RateMeter:
    """Turns a growing count into a rate."""

    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None

    def rate(self, now: float, hits: int) -> float:
        """Hits per second since the last measurement; 0 if there was none, or it is too recent to tell."""
        if self._last and now - self._last[0] < _SHORTEST_WINDOW:
            return 0.0
        last, self._last = self._last, (now, hits)
        return (hits - last[1]) / (now - last[0]) if last else 0.0


class Backoff:
    """Pauses that double for as long as a probe is too hot again soon after each."""

    def __init__(self) -> None:
        self.pause = 0.0
        self.resume_at = 0.0

    def suspend(self, now: float) -> None:
        has_been_calm = not self.pause or now - self.resume_at > _CALM
        self.pause = FIRST_PAUSE if has_been_calm else min(2 * self.pause, LONGEST_PAUSE)
        self.resume_at = now + self.pause
