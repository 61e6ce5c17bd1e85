"""Noticing that the files behind a uprobe's path are no longer those that the probe was planned for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from perfbpfd.base.clock import Clock
from perfbpfd.base.watcher import StopSignal
from perfbpfd.host import binaries, locations
from perfbpfd.host.binaries import Copy
from perfbpfd.host.facts import Facts

# How often to look at each path, into other mount namespaces, and whether replaced binaries are still in use.
_PATHS_EVERY, _NAMESPACES_EVERY, _REPLACED_EVERY = 1.0, 10.0, 60.0

# For each path, glob or short name, the files that were found behind it.
Files = Mapping[str, list[Copy]]


def paths_to_watch(files: Files) -> set[str]:
    """The paths that are worth a look every second. New matches of a glob or a short name wait for the closer look."""
    found = {copy.path for copies in files.values() for copy in copies if copy.own}
    return found.union(files)


def _identities(copies: Iterable[Copy]) -> set[str]:
    return {copy.identity for copy in copies}


def _change_stamp(path: str) -> tuple[int, ...]:
    """Something that changes when the path leads to another file or content. It is empty if there is no file."""
    if not locations.is_one_path(path):
        return ()
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatch:
    """A cheap look at each path every second, which says when the costly look of `outdated` is worth it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._due = {period: clock.now() + period for period in (_NAMESPACES_EVERY, _REPLACED_EVERY)}

    def _is_due(self, period: float) -> bool:
        if self._clock.now() < self._due[period]:
            return False
        self._due[period] = self._clock.now() + period
        return True

    def possible_changes(self, paths: Callable[[], Iterable[str]], stop: StopSignal) -> Iterator[None]:
        """For a Watcher. Yields when a path leads to another file, and when a closer look is due."""
        before = None
        while stop.sleep(_PATHS_EVERY):
            now = {path: _change_stamp(path) for path in paths()}
            if now and (now != before or self._clock.now() >= min(self._due.values())):
                yield
            before = now

    def outdated(self, planned: Mapping[str, Files]) -> set[str]:
        """The names of the probes that need planning again, given the files that each was planned for."""
        checks_namespaces, checks_replaced = self._is_due(_NAMESPACES_EVERY), self._is_due(_REPLACED_EVERY)
        facts = Facts()
        paths = {path for files in planned.values() for path in files}
        own = {path: binaries.distinct(locations.paths_under("", path), ()) for path in paths}
        reachable = {path: facts.copies(path, replaced=False) for path in paths if checks_namespaces}

        def has_changed(path: str, copies: list[Copy]) -> bool:
            current = [copy for copy in copies if not copy.is_replaced]
            if _identities(own[path]) != _identities(copy for copy in copies if copy.own):
                return True
            if checks_namespaces and _identities(reachable[path]) != _identities(current):
                return True
            return checks_replaced and current != copies and _identities(facts.copies(path)) != _identities(copies)

        # Probes that were planned together share one list for a path, so each list is judged once.
        lists = {(path, id(copies)): copies for files in planned.values() for path, copies in files.items()}
        changed = {key for key, copies in lists.items() if has_changed(key[0], copies)}
        if not changed:
            return set()
        return {name for name, files in planned.items() for path in files if (path, id(files[path])) in changed}
