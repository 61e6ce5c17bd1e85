"""Hearing that the files behind a location may have changed: by their names, or by their content."""

from __future__ import annotations

import contextlib
import fnmatch
import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from perfbpfd.host import binaries, locations
from perfbpfd.host.inodes import Stamp
from perfbpfd.host.survey import Files, Found
from perfbpfd.kernel.inotify import Change, Inotify

_OF_FOLDERS = Change.CREATE | Change.DELETE | Change.MOVED_FROM | Change.MOVED_TO
_OF_FILES = Change.ATTRIB | Change.CLOSE_WRITE | Change.MOVE_SELF


def changed_paths(found: Found) -> list[str]:
    """The paths that no longer lead to what they did."""
    return [path for path, view in found.views.items() if Stamp.at(path) != view.file.stamp]


def has_new_file(location: str, found: Found, roots: Iterable[str]) -> bool:
    """Whether a location leads to a file that was not found, under any of these roots."""
    known = {None, *(view.file.stamp for view in found.views.values())}
    return any(Stamp.at(path) not in known for path in locations.ways_under(roots, location))


def have_changed(files: Files) -> bool:
    """Whether a look at the known paths, and under this process's root and the host's, shows anything new."""
    roots = binaries.home_roots()
    return any(changed_paths(found) or has_new_file(location, found, roots) for location, found in files.items())


class FileWatch:
    """Watches each file that was found, and the host's folders on the way to any that may come.

    What inotify cannot tell, such as a mount or a change by another host, is left to a look from time to time.
    """

    def __init__(self) -> None:
        self._inotify = Inotify()
        self.fd = self._inotify.fd
        # By watch: the globs for the names that matter in a folder, and the inode of a file.
        self._globs: dict[int, set[str]] = {}
        self._inodes: dict[int, set[str]] = {}

    def aim(self, files: Files) -> bool:
        """Watch these from now on. Returns whether they have changed since they were found."""
        before = {*self._globs, *self._inodes}
        self._globs, self._inodes = defaultdict(set), defaultdict(set)
        for location, found in files.items():
            for folder, glob in (step for root in binaries.home_roots() for step in locations.steps(root, location)):
                with contextlib.suppress(OSError):
                    if os.path.isdir(folder):
                        self._globs[self._inotify.add(folder, _OF_FOLDERS)].add(glob)
            for path, (file, _) in found.views.items():
                # A glob may also match a log, which is written all the time.
                changes = _OF_FILES | Change.MODIFY if file.may_be_binary else _OF_FILES
                with contextlib.suppress(OSError):
                    self._inodes[self._inotify.add(path, changes)].add(file.inode)
        for watch in before.difference(self._globs, self._inodes):
            self._inotify.remove(watch)
        return have_changed(files)

    def read(self) -> tuple[bool, Collection[str]]:
        """Whether anything may have changed since the last call, and the inodes that were written to."""
        has_changed, written = False, set[str]()
        for watch, changes, name in self._inotify.notices():
            is_on_the_way = any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self._globs.get(watch, ()))
            has_changed |= is_on_the_way or watch in self._inodes or bool(changes & Change.OVERFLOW)
            if changes & Change.MODIFY:
                written.update(self._inodes.get(watch, ()))
        return has_changed, written

    def close(self) -> None:
        self._inotify.close()
