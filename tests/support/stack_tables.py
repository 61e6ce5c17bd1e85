"""Stack tables and profiles that are filled without a kernel or an unwinder."""

from array import array
from fractions import Fraction

from perfbpfd.base.clock import Clock
from perfbpfd.outputs.export.profile import Profile
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.profile import StackTable
from perfbpfd.reading.stacks.messages import Counted


def profile_of(counted, probe="probe", labels=("unit",), **fields):
    return Profile(probe, "count", Fraction(1), labels, counted, None, 1.0, 2.0, **fields)


class FilledTable:
    """A StackTable to which stacks are added as their frames, from the root."""

    def __init__(self, max_stacks):
        self.table = StackTable()
        self.table.max_stacks = max_stacks
        self._names = HostNames(Clock())
        self._ids = {}

    def add(self, frames, weight=1, now=0):
        ids = [self._ids.setdefault(frame, len(self._ids)) for frame in frames]
        counted = Counted(0, b"", 0, {array("Q", reversed(ids)).tobytes(): weight})
        self.table.add(counted, dict(zip(ids, frames, strict=True)), None, self._names, now)

    def profile(self):
        return profile_of(self.table.counted(total=0))
