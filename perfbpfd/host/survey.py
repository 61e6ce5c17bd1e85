"""Finding all the files that processes may be running under one location: a path, a glob or a short name.

Beside the file that this process sees there, containers and chroots have their own, and a process may still be running
one that has been replaced or renamed. A uprobe belongs to an inode, so each of these copies needs its own.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbpfd.host import binaries, inodes, locations, maps, privileges
from perfbpfd.host.binaries import Copy, Root
from perfbpfd.host.inodes import File
from perfbpfd.host.reading import names_in

# For each location, the names of the inodes that were found there.
KnownInodes = Mapping[str, Collection[str]]
# In `Found.unreachable`, this stands for files of which nothing is known.
UNKNOWN = ""
_NO_PTRACE = "the files that other processes have in containers or have replaced, for lack of CAP_SYS_PTRACE"
_NO_BTF = "any copy that has another's inode number, size and time, since this kernel's BTF cannot tell them apart"
# A process that forks and ends can slip through one listing of /proc.
_LISTINGS = 3


class View(NamedTuple):
    """A file, as the processes of one mount namespace see it."""

    file: File
    namespace: int


class Move(NamedTuple):
    """The offsets of a file for which a process has other memory in the file's place."""

    pid: int
    inode: str
    offsets: list[range]


@dataclass
class Found:
    """What is behind a location. Two are equal if a probe would be planned alike for both."""

    copies: list[Copy] = field(default_factory=list)
    # By inode, a few words on each file that a process runs and that cannot be opened.
    unreachable: dict[str, str] = field(default_factory=dict)
    # By the path through which this process has opened it.
    views: dict[str, View] = field(default_factory=dict, compare=False)
    # The paths that the location leads to under any root, without links.
    names: set[str] = field(default_factory=set, compare=False)
    # By inode, the processes that run it.
    users: dict[str, set[int]] = field(default_factory=dict, compare=False)
    moves: list[Move] = field(default_factory=list, compare=False)
    time: int = field(default_factory=time.monotonic_ns, compare=False)

    @property
    def inodes(self) -> set[str]:
        return {copy.inode for copy in self.copies}.union(self.unreachable) - {UNKNOWN}

    @property
    def witnesses(self) -> set[int]:
        """A thread for each file that is not this process's own. When one ends, that file may have gone out of use."""
        through = (int(copy.root.split("/")[2]) for copy in self.copies if copy.root)
        return {*through, *(min(self.users[inode]) for inode in self.unreachable if inode in self.users)}

    @property
    def unreachable_are_unused(self) -> bool:
        """Whether a file that cannot be opened may have lost its last process."""
        users = ((inode, min(self.users[inode])) for inode in self.unreachable if inode in self.users)
        return any(inode not in inodes.mapped_by(pid).values() for inode, pid in users)

    def add(self, path: str, view: View, is_own: bool) -> None:
        """Take in a view. It gives a new copy if its inode is new."""
        file = view.file
        if not any(copy.inode == file.inode for copy in self.copies):
            self.copies.append(Copy(path, file.identity, is_own, file.inode))
        elif not file.is_exact and privileges.may_trace():
            others = (each.file for each in self.views.values() if each.file.inode == file.inode)
            if any(other.device != file.device for other in others):
                self.unreachable[UNKNOWN] = _NO_BTF
        self.views[path] = view


# What a probe's locations stand for.
Files = Mapping[str, Found]


class _Process:
    """One process, as far as it is open to this one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        # /proc shows the memory and the root only through a thread that has not ended.
        self.thread, self.root = pid, binaries.root_of(pid)
        for thread in () if self.root else map(int, names_in(f"/proc/{pid}/task")[1:2]):
            self.thread, self.root = thread, binaries.root_of(thread)
        lines = maps.read(self.thread) if self.root else b""
        self.code = [each for each in maps.parse(b"\n".join(maps.code_in(lines))) if each.inode]
        self.moved = list(maps.moved_code(lines))

    @functools.cached_property
    def inodes(self) -> dict[int, str]:
        return inodes.mapped_by(self.pid)

    def name_of(self, mapping: maps.Mapping) -> str:
        """The path of a mapped file from the process's own root."""
        folder = self.root.folder if self.root else ""
        return mapping.path.removeprefix(folder) if mapping.path.startswith(f"{folder}/") else mapping.path


class Survey:
    """One look at the host's processes, taken when it is first needed. Everything may raise ProbeError."""

    def __init__(self, known: KnownInodes) -> None:
        self._known = known
        self._found: dict[str, Found] = {}

    @functools.cached_property
    def _processes(self) -> list[_Process]:
        found: dict[int, _Process] = {}
        for _ in range(_LISTINGS):
            found |= {pid: _Process(pid) for pid in binaries.all_pids() if pid not in found}
        return list(found.values())

    def find(self, location: str) -> Found:
        if location not in self._found:
            found = Found()
            with inodes.held():
                names = {root: self._add_views(found, location, root, path) for root, path in self._roots().items()}
                self._add_mapped(found, location, names)
            if privileges.may_trace() and "CAP_SYS_PTRACE" not in privileges.capabilities():
                found.unreachable[UNKNOWN] = _NO_PTRACE
            self._found[location] = found
        return self._found[location]

    def _roots(self) -> dict[Root | None, str]:
        """A path to each root. This process's own comes first, and its path is empty."""
        paths = {binaries.root_of("self"): ""}
        for process in self._processes:
            if process.root:
                paths.setdefault(process.root, f"/proc/{process.thread}/root")
        return paths

    @staticmethod
    def _add_views(found: Found, location: str, root: Root | None, root_path: str) -> set[str]:
        """Take in the files that a location leads to under one root, and return their paths there without links."""
        names = set()
        for path in locations.paths_under(root_path, location):
            real_path = binaries.inside(root_path, path)
            names.add(real_path.removeprefix(root_path))
            if file := inodes.file_at(way := real_path if root_path else path):
                found.add(way, View(file, root.namespace if root else 0), is_own=not root_path)
        found.names |= names
        return names

    def _add_mapped(self, found: Found, location: str, names: Mapping[Root | None, set[str]]) -> None:
        """Take in who runs which file, and the files that only a mapping leads to."""
        known = found.inodes.union(self._known.get(location, ()))
        is_covered = functools.cache(functools.partial(locations.covered, location))
        # A file that has kept its inode under another name shows only to the kernel, which is slower to ask.
        has_lost_any = known != found.inodes
        numbers = {number for view in found.views.values() for number in (view.file.number, view.file.stamp.number)}

        def mappings_of(process: _Process) -> Iterator[tuple[maps.Mapping, str]]:
            for mapping in (*process.code, *(mapping for mapping, _ in process.moved)):
                name = process.name_of(mapping)
                has_its_name = name in names[process.root] or is_covered(name)
                may_be_one = has_its_name or has_lost_any or mapping.inode in numbers
                if may_be_one and (inode := process.inodes.get(mapping.start)) and (has_its_name or inode in known):
                    yield mapping, inode

        opened = found.inodes
        for process in self._processes:
            if process.root is None:
                for inode in known.intersection(process.inodes.values()) if has_lost_any else ():
                    found.users.setdefault(inode, set()).add(process.pid)
                continue
            for mapping, inode in mappings_of(process):
                link = mapping.link_in(process.thread)
                if inode not in opened:
                    file = inodes.file_at(link)
                    if file and file.inode == inode:
                        found.add(link, View(file, process.root.namespace), is_own=False)
                        opened.add(inode)
                    elif not os.path.lexists(link):  # The process has just ended.
                        continue
                found.users.setdefault(inode, set()).add(process.pid)
                found.moves += (Move(process.pid, inode, offsets) for each, offsets in process.moved if each == mapping)
        for inode in found.users.keys() - opened:
            found.unreachable[inode] = f"a former {location} that a process still runs, which cannot be opened any more"
