"""`gap_if_present`: finding the processes that do a probe's work in functions which it does not hook."""

from __future__ import annotations

import contextlib
import fnmatch
import os
from collections import OrderedDict
from collections.abc import Collection, Iterator

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host import binaries, inodes, maps
from perfbpfd.host.facts import Facts
from perfbpfd.host.reading import link_target
from perfbpfd.probes.config.spec import THE_PROGRAM, ProbeSpec
from perfbpfd.reading.readers.base import remember

_MOST_ANSWERS = 1024


def _unhooked_files(pid: int, hooked: Collection[str]) -> Iterator[tuple[str, str, bool]]:
    """Each file whose code a process runs: its path, a way to open it, and whether it is the program itself."""
    program, by_start = link_target(f"/proc/{pid}/exe"), inodes.mapped_by(pid)
    for mapping in maps.parse(b"\n".join(maps.code_lines(pid))):
        if mapping.start in by_start and by_start[mapping.start] not in hooked:
            path = os.fsdecode(mapping.path)
            yield path, mapping.link_in(pid), path == program


class BlindSpots:
    """It remembers which files have which functions."""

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
        found, facts = [], Facts()
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(facts.close_binaries)
            for path, way, is_program in _unhooked_files(pid, hooked):
                for files, function in (each.split(":") for each in spec.gap_if_present):
                    is_meant = is_program if files == THE_PROGRAM else fnmatch.fnmatch(os.path.basename(path), files)
                    try:
                        if is_meant and self._has_function(way, function, facts):
                            found.append(
                                ProbeError(Reason.BINARY, f"{path} has its own {function}, which is not hooked")
                            )
                    except ProbeError as error:
                        found.append(error)
        return found
