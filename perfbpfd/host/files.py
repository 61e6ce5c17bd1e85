"""Noticing that the files behind a uprobe's path are no longer those that it was planned for."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from perfbpfd.host import binaries
from perfbpfd.host.binaries import Copy
from perfbpfd.host.facts import Facts

# How often to look into other mount namespaces, and whether replaced binaries are still in use.
_NAMESPACES_EVERY, _REPLACED_EVERY = 10.0, 60.0


def _identities(copies: Iterable[Copy]) -> set[str]:
    return {copy.identity for copy in copies}


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatch:
    def __init__(self) -> None:
        self._due = {period: time.monotonic() + period for period in (_NAMESPACES_EVERY, _REPLACED_EVERY)}

    def _is_due(self, period: float) -> bool:
        if time.monotonic() < self._due[period]:
            return False
        self._due[period] = time.monotonic() + period
        return True

    def stirrings(self, paths: Callable[[], set[str]]) -> Iterator[None]:
        """A glance each second. Yields when a path leads to another file, and when a closer look is due."""
        last = None
        while True:
            time.sleep(1)
            stamps = {path: _stamp(path) for path in paths()}
            if stamps and (stamps != last or time.monotonic() >= min(self._due.values())):
                yield
            last = stamps

    def changed(self, planned: Mapping[str, Mapping[str, list[Copy]]]) -> set[str]:
        """`planned` has each probe's copies by path. Returns the probes that need planning again."""
        namespaces, replaced, facts = self._is_due(_NAMESPACES_EVERY), self._is_due(_REPLACED_EVERY), Facts()
        own = {path: binaries.distinct(path, ()) for path in {path for files in planned.values() for path in files}}
        reachable = {path: facts.copies(path, replaced=False) for path in own if namespaces}

        def differs(path: str, copies: list[Copy]) -> bool:
            current = [copy for copy in copies if not copy.is_replaced]
            if _identities(own[path]) != _identities(copy for copy in copies if copy.own):
                return True
            if namespaces and _identities(reachable[path]) != _identities(current):
                return True
            return replaced and current != copies and _identities(facts.copies(path)) != _identities(copies)

        # Probes that were planned together share one list for a path, so it is judged once.
        lists = {(path, id(copies)): copies for files in planned.values() for path, copies in files.items()}
        stale = {key for key, copies in lists.items() if differs(key[0], copies)}
        if not stale:
            return set()
        return {name for name, files in planned.items() for path in files if (path, id(files[path])) in stale}
