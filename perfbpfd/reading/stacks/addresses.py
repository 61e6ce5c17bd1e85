"""The names of single addresses, for usym(). A label is named some time after its hits, which have no time."""

from __future__ import annotations

import time
from collections.abc import Iterable

from perfbpfd.outputs.export.profile import UNKNOWN
from perfbpfd.reading.stacks import frames
from perfbpfd.reading.stacks.messages import NameAddress
from perfbpfd.reading.stacks.spaces import Spaces

_MOST_REMEMBERED_PER_PROCESS = 1 << 14


class AddressNames:
    """It remembers what it has answered, to tell when that no longer holds."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._given: dict[int, dict[NameAddress, str]] = {}

    def _name(self, request: NameAddress) -> str:
        """If several functions have lately been at the address, there is no telling which is meant."""
        pid, address, end_of_code = request
        spaces = self._spaces.with_earlier(pid)
        spaces = [space for space in spaces if space.has_code_up_to(end_of_code)] or spaces
        functions = {function for space in spaces for function in space.functions_lately_at(address)}
        names = {frame.name for frame in frames.frames_of(functions - {frames.NOWHERE}).values()}
        return names.pop() if len(names) == 1 else UNKNOWN.name

    def name(self, request: NameAddress) -> str:
        space = self._spaces.of(request.pid)
        space.refresh_generated_names(time.monotonic_ns())
        space.look_for(request.address)
        name, given = self._name(request), self._given.setdefault(request.pid, {})
        if len(given) < _MOST_REMEMBERED_PER_PROCESS:
            given.setdefault(request, name)
        return name

    def changed_names(self, pids: Iterable[int]) -> dict[NameAddress, str]:
        """The new name of each address in these processes that was last given another."""
        changed: dict[NameAddress, str] = {}
        for pid in self._given.keys() & pids:
            given = self._given[pid]
            self._given[pid] = {request: self._name(request) for request in given}
            changed.update(self._given[pid].items() - given.items())
        return changed

    def with_new_generated_code(self) -> list[int]:
        """The processes that have been asked about, and whose map of generated code has changed since the last call."""
        self._given = {pid: given for pid, given in self._given.items() if pid in self._spaces.by_pid}
        return [pid for pid in self._given if self._spaces.by_pid[pid].has_reused_generated_code()]
