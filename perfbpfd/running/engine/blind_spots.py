"""`gap_if_present`: finding the processes that do a probe's work in functions which it does not hook."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host import binaries, inodes, maps
from perfbpfd.host.facts import Facts
from perfbpfd.host.reading import link_target
from perfbpfd.probes.config.spec import THE_PROGRAM, ProbeSpec
from perfbpfd.reading.readers.base import remember

_MOST_ANSWERS = 1024


class _MappedFile(NamedTuple):
    """A file whose code a process runs. `way` is a path by which it can be opened."""

    path: str
    way: str
    inode: str
    is_program: bool

    def is_one_of(self, files: str) -> bool:
        """`files` is THE_PROGRAM, or a glob of files' names."""
        return self.is_program if files == THE_PROGRAM else fnmatch.fnmatch(os.path.basename(self.path), files)


def _mapped_files(pid: int) -> Iterator[_MappedFile]:
    program, by_start = link_target(f"/proc/{pid}/exe"), inodes.mapped_by(pid)
    for mapping in maps.parse(b"\n".join(maps.code_lines(pid))):
        if mapping.start in by_start:
            path = os.fsdecode(mapping.path)
            yield _MappedFile(path, mapping.link_in(pid), by_start[mapping.start], path == program)


class BlindSpots:
    """Finds the functions of `gap_if_present` in processes, and remembers which files have them."""

    def __init__(self) -> None:
        self._answers: OrderedDict[tuple[str, str], bool] = OrderedDict()

    def _has_function(self, way: str, function: str, facts: Facts) -> bool:
        for copy in binaries.distinct([way], []):
            if (copy.identity, function) not in self._answers:
                answer = facts.binary(copy).has_function(function)
                remember(self._answers, (copy.identity, function), answer, _MOST_ANSWERS)
            return self._answers[copy.identity, function]
        return False

    def of(self, pid: int, spec: ProbeSpec, hooked: Collection[str]) -> list[ProbeError]:
        """What the probe misses in one process. `hooked` are the inodes that it has hooks for."""
        if not spec.gap_if_present:
            return []
        found, facts, mapped = [], Facts(), list(_mapped_files(pid))
        is_static = bool(mapped) and all(file.is_program for file in mapped)
        unhooked = (file for file in mapped if file.inode not in hooked)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(facts.close_binaries)
            for file, wanted in itertools.product(unhooked, spec.gap_if_present):
                files, function = wanted.split(":")
                try:
                    if file.is_one_of(files) and self._has_function(file.way, function, facts):
                        message = f"{file.path} has its own {function}, which is not hooked"
                        found.append(ProbeError(Reason.BINARY, message))
                except ProbeError as error:
                    found.append(error)
        # Without symbols nothing tells which functions it has, but it can have them from nowhere else.
        if is_static and not found and mapped[0].inode not in hooked:
            return [ProbeError(Reason.BINARY, f"{mapped[0].path} is linked statically, and is not hooked")]
        return found
