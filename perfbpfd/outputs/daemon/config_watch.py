"""`--watch-config`: noticing that the files of the configuration have changed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from perfbpfd.base.errors import ConfigError
from perfbpfd.probes.config.spec import Config

SECONDS_BETWEEN_LOOKS = 2.0
# A refused configuration may name a file that comes later, as when a Secret follows its ConfigMap.
_SECONDS_BETWEEN_RETRIES = 60.0

_Stamps = dict[str, tuple[int, int, int]]


class ConfigWatch:
    """It follows links at each look, since the kubelet changes a ConfigMap's files by moving one link above them."""

    def __init__(self, files_of: Callable[[Config], list[str]] | None) -> None:
        """With None, there is nothing to watch."""
        self._files_of = files_of or (lambda _: [])
        self._config = Config()
        self._loaded: _Stamps = {}
        self._seen: _Stamps = {}
        self._loaded_at = 0.0

    def _stamps(self) -> _Stamps:
        """What changes with each file that can be found."""
        stamps = {}
        with contextlib.suppress(ConfigError):
            for path in self._files_of(self._config):
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    stamps[path] = status.st_ino, status.st_size, status.st_ctime_ns
        return stamps

    def load(self, load: Callable[[], Config]) -> Config:
        """Load the configuration. Its files are looked at first, so that a change during the loading is noticed."""
        self._loaded, self._loaded_at = self._stamps(), time.monotonic()
        self._config = load()
        self._loaded = {path: self._loaded.get(path, stamp) for path, stamp in self._stamps().items()}
        return self._config

    def is_reload_due(self, has_failed: bool) -> bool:
        """A change must have stood for one look, or a file that is half written might be loaded."""
        seen_before, self._seen = self._seen, self._stamps()
        is_time_to_retry = has_failed and time.monotonic() - self._loaded_at >= _SECONDS_BETWEEN_RETRIES
        return self._seen == seen_before and (self._seen != self._loaded or is_time_to_retry)
