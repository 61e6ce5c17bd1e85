"""The files that keep ending the child which reads them."""

from __future__ import annotations

import logging
import time

from perfbpfd.base.children.process import ChildEnded, Ending
from perfbpfd.base.text import printable

_MINUTES_REMEMBERED = 10

log = logging.getLogger(__name__)


class FatalFiles:
    """A file is refused for a while once two children have ended over it, or one has spent all its CPU time on it."""

    def __init__(self, child_name: str) -> None:
        self._child_name = child_name
        # By a file's identity: until when its last failure is remembered, and why it is refused if it is.
        self._failures: dict[str, tuple[float, str]] = {}

    def blame(self, identity: str, path: str, ended: ChildEnded) -> None:
        """Note that a child ended while it was reading a file."""
        now, cause = time.monotonic(), ""
        self._failures = {other: failure for other, failure in self._failures.items() if failure[0] > now}
        if identity in self._failures or ended.how is Ending.OUT_OF_CPU_TIME:
            cause = f"{self._child_name} {ended}"
            log.warning(
                "%s while reading %s, which is left out for %d minutes", cause, printable(path), _MINUTES_REMEMBERED
            )
        self._failures[identity] = now + 60 * _MINUTES_REMEMBERED, cause

    def refusal(self, identity: str) -> str:
        """Why a file must not be read now, or nothing if it may be."""
        until, cause = self._failures.get(identity, (0.0, ""))
        return cause if time.monotonic() < until else ""
