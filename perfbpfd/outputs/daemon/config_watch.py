"""`--watch-config`: noticing that the files of the configuration have changed."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

from perfbpfd.probes.config import files
from perfbpfd.probes.config.spec import Config

SECONDS_BETWEEN_LOOKS = 2.0
# A configuration may have been refused for a reason that lies in none of its files.
_SECONDS_BETWEEN_RETRIES = 60.0


class ConfigWatch:
    """Watches every path that the last load looked at, whether or not that load succeeded.

    It follows links at each look, since the kubelet changes a ConfigMap's files by moving one link above them.
    """

    def __init__(self) -> None:
        # The stamp of each path: from just before it was read, and at the last look.
        self._loaded: dict[str, Hashable] = {}
        self._seen: dict[str, Hashable] = {}
        self._loaded_at = 0.0

    def load(self, load: Callable[[], Config]) -> Config:
        """Load the configuration, and watch its files from now on."""
        with files.one_reading() as reading:
            self._loaded, self._loaded_at = reading.stamps, time.monotonic()
            return load()

    def is_reload_due(self, has_failed: bool) -> bool:
        """A change must have stood for one look, or a file that is half written might be loaded."""
        seen_before, self._seen = self._seen, {path: files.stamp(path) for path in self._loaded}
        is_time_to_retry = has_failed and time.monotonic() - self._loaded_at >= _SECONDS_BETWEEN_RETRIES
        return self._seen == seen_before and (self._seen != self._loaded or is_time_to_retry)
