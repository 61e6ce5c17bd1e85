"""From the kernel's records of mappings to the runs of probed files, also by processes that have gone since."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perfbpfd.host import binaries, locations, maps
from perfbpfd.host.file_watch import has_new_file
from perfbpfd.host.inodes import Stamp
from perfbpfd.host.survey import Files, Found
from perfbpfd.host.task_records import Ended, Entered, Executed, Mapped, Record

_MOST_REMEMBERED = 1 << 14


class Sighting(NamedTuple):
    """What a record tells of a file. The device and the number may be an overlay's, or a whole btrfs volume's."""

    location: str
    device: int
    number: int
    # Of the process, if that has been heard of.
    namespace: int | None
    # What the process's own path led to a moment later, if it still lived.
    stamp: Stamp | None

    def inode_in(self, found: Found) -> str | None:
        """Which of the files that were found it was. None if it was none, or if that cannot be told."""
        # A device without a major number may have several files of one number, unless `stat` shows that device too.
        for file, _ in found.views.values():
            is_unique = os.major(file.device) or file.device == file.stamp.device
            if is_unique and (file.device, file.number) == (self.device, self.number):
                return file.inode
        for path, (file, namespace) in found.views.items():
            may_be_it = self.namespace in (None, namespace) and self.number in (file.number, file.stamp.number)
            # If the process has gone, a living one in its namespace stands in for it.
            if file.stamp == (self.stamp or (may_be_it and Stamp.at(path))):
                return file.inode
        return None


class Run(NamedTuple):
    """A process has mapped a file's code, or has put other memory in the place of the `moved` offsets of that."""

    file: Sighting
    pid: int
    time: int
    moved: range | None = None


class RunFinder:
    """Follows the records of all tasks, as far as they concern some locations. One thread may use it."""

    def __init__(self) -> None:
        self._files: Files = {}
        self._locations: dict[bytes, list[str]] = {}
        self._namespaces: dict[int, int] = {}
        # For each process, its mappings of probed files.
        self._mappings: dict[int, list[tuple[Mapped, Sighting]]] = {}
        # The mappings of other files that it has seen, by their namespace and file.
        self._others: set[tuple[object, ...]] = set()
        self._newcomers: set[int] = set()
        self._suspects: set[int] = set()

    def aim(self, files: Files) -> None:
        self._files, self._locations, self._others = files, {}, set()

    def _locations_of(self, path: bytes) -> list[str]:
        if path not in self._locations:
            name = os.fsdecode(path).removesuffix(maps.DELETED)
            self._locations[path] = [
                each for each, found in self._files.items() if name in found.names or locations.covered(each, name)
            ]
        return self._locations[path]

    def runs_in(self, records: Iterable[Record]) -> Iterator[Run]:
        for record in records:
            if isinstance(record, Mapped):
                _, pid, _, _, _, major, minor, number, path = record
                key = self._namespaces.get(pid), major, minor, number, path
                if key not in self._others:
                    yield from self._mapped(record, key)
            elif isinstance(record, Entered):
                self._namespaces[record.pid] = record.namespace
            elif isinstance(record, Executed):
                self._mappings.pop(record.pid, None)
            elif isinstance(record, Ended) and record.thread == record.pid:
                self._mappings.pop(record.pid, None)
                self._namespaces.pop(record.pid, None)
                self._suspects.discard(record.pid)
        for remembered in (self._locations, self._namespaces, self._mappings, self._others):
            if len(remembered) > _MOST_REMEMBERED:
                remembered.clear()

    def _mapped(self, record: Mapped, key: tuple[object, ...]) -> Iterator[Run]:
        pid, namespace = record.pid, self._namespaces.get(record.pid)
        matches = self._locations_of(record.path) if record.number else ()
        for location in matches:
            stamp = None if record.major else Stamp.at(f"/proc/{pid}/root{os.fsdecode(record.path)}")
            file = Sighting(location, os.makedev(record.major, record.minor), record.number, namespace, stamp)
            self._mappings.setdefault(pid, []).append((record, file))
            self._suspects.add(pid)
            yield Run(file, pid, record.time)
        if matches:
            return
        if record.path != b"//anon" and not record.path.endswith(maps.DELETED.encode()):
            self._others.add(key)
            self._newcomers.add(pid)
        else:
            self._suspects.add(pid)
            for earlier, file in self._mappings.get(pid, ()):
                start, end = (
                    max(record.start, earlier.start),
                    min(record.start + record.size, earlier.start + earlier.size),
                )
                if start < end:
                    shift = earlier.offset - earlier.start
                    yield Run(file, pid, record.time, range(start + shift, end + shift))

    def newcomers_see_new_files(self) -> bool:
        """Whether a process that has run another file for the first time has a root with a file that was not found.

        That is how a new container is heard of, mostly before it runs the probed file, and whatever its links are.
        """
        newcomers, self._newcomers = self._newcomers, set()
        roots = {binaries.root_of(pid): f"/proc/{pid}/root" for pid in newcomers}
        for watched in (None, binaries.root_of("self"), binaries.root_of(1)) if roots else ():
            roots.pop(watched, None)
        if not roots:
            return False
        return any(has_new_file(location, found, roots.values()) for location, found in self._files.items())

    def suspects_have_moved_code(self) -> bool:
        """Whether a process that has mapped code since the last call has moved some, of which no record need tell."""
        suspects, self._suspects = self._suspects, set()
        known = {move.pid for found in self._files.values() for move in found.moves}
        moved = (mapping for pid in suspects - known for mapping, _ in maps.moved_code(maps.read(pid)))
        numbers = {view.file.stamp.number for found in self._files.values() for view in found.views.values()}
        return any(mapping.inode in numbers or self._locations_of(os.fsencode(mapping.path)) for mapping in moved)
