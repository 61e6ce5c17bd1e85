"""A probe's gaps: the occasions on which hits may have passed unseen, and the time that it had no hooks."""

from __future__ import annotations

import math
from collections.abc import Mapping

from perfbpfd.base.errors import Gap
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import Journal
from perfbpfd.running.state.names import DETACHED_TABLE, GAPS_TABLE


class Gaps:
    """The worker keeps them, in the probe's journal, and any thread may read them.

    Times are monotonic seconds, which mean the same to the next daemon: no store outlasts a boot.
    """

    def __init__(self, journal: Journal, tables: Tables) -> None:
        self._journal = journal
        self._changes = journal.new_changes()
        # By reason. Any probe can have a gap at a restart, so that one shows from the start.
        self.counts: dict[str, int] = {Gap.RESTART.value: 0, **tables.get(GAPS_TABLE, {})}
        detached = tables.get(DETACHED_TABLE, {})
        # The seconds of the gaps that have ended, and when the present one began, if there is one.
        self._time: tuple[float, float | None] = detached.get("seconds", 0.0), detached.get("since")
        self._last_seen: float | None = detached.get("last_seen")
        # For each location of its binaries, the inodes that were found there.
        self.inodes: Mapping[str, list[str]] = detached.get("inodes", {})

    def detached_seconds(self, now: float) -> float:
        """For how long the probe has been without hooks, since it first had any. Each gap is rounded up to 1 ms."""
        seconds, since = self._time
        return seconds if since is None else round(seconds + math.ceil(max(now - since, 0) * 1000) / 1000, 3)

    def count(self, reason: Gap, gaps: int = 1) -> None:
        """Count gaps during which the probe has hooks, but not all that it should."""
        self.counts = {**self.counts, reason.value: self.counts.get(reason, 0) + gaps}
        self._changes.set(GAPS_TABLE, reason.value, self.counts[reason])
        self._journal.write(self._changes)

    def begin(self, reason: Gap, now: float) -> None:
        """The probe's hooks are going. A gap that is under way already only goes on."""
        seconds, since = self._time
        if since is None:
            self._set_time(seconds, now)
            self.count(reason)

    def begin_at_last_sighting(self, reason: Gap, now: float) -> None:
        """The same after a restart. Hooks that went with the last daemon did so after its last `note_attached`."""
        self.begin(reason, self._last_seen or now)

    def note_attached(self, now: float | None) -> None:
        """Tell the next daemon when hooks that will go with this process were still there; None for other hooks."""
        if now != self._last_seen:
            self._last_seen = now
            self._changes.set(DETACHED_TABLE, "last_seen", now)
            self._journal.write(self._changes)

    def note_inodes(self, inodes: Mapping[str, list[str]]) -> None:
        """Tell the next daemon which files to keep hooked, although their names may no longer lead to them."""
        if inodes != self.inodes:
            self.inodes = inodes
            self._changes.set(DETACHED_TABLE, "inodes", inodes)
            self._journal.write(self._changes)

    def end(self, now: float) -> None:
        """The probe's hooks are on."""
        if self._time[1] is not None:
            self._set_time(self.detached_seconds(now), None)
            self._journal.write(self._changes)

    def _set_time(self, seconds: float, since: float | None) -> None:
        self._time = seconds, since
        self._changes.set(DETACHED_TABLE, "seconds", seconds)
        self._changes.set(DETACHED_TABLE, "since", since)
