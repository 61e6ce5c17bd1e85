"""What the daemon and its unwinder say to each other."""

from __future__ import annotations

from collections import abc
from typing import NamedTuple

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.host.elf.handover import DebugFiles, OpenFile, WantsDebugFiles
from perfbpfd.host.maps import Mapping
from perfbpfd.outputs.export.profile import Frame

# The frames of a stack, from its root to its leaf.
Frames = tuple[Frame, ...]
# The ids of a stack's frames, from its leaf to its root, a word each. It is small, and quick to hash and to send.
PackedStack = bytes
# The size of the memory in which the unwinder notes the identity and the path of the file that it is reading.
NOTE_BYTES = 4096


class RingKey(NamedTuple):
    """Names a ring: of a channel's stacks, or else of the changes of mappings, in one process or in all."""

    cpu: int
    channel: int | None = None
    pid: int | None = None


class OpenChannel(NamedTuple):
    """Get ready for records with keys of this size, and take the probe's table of rules."""

    channel: int
    key_size: int
    table: Descriptor


class OpenRing(NamedTuple):
    """Read the ring of an event, in place of any that had this key."""

    key: RingKey
    pages: int
    event: Descriptor


class CloseRing(NamedTuple):
    key: RingKey


class Survey(NamedTuple):
    """Ask for the present mappings of all followed processes."""


class CloseChannel(NamedTuple):
    channel: int


class Flush(NamedTuple):
    """Send all that has been in the rings so far."""


class NameAddress(NamedTuple):
    """An address to be named, in a process whose program's code ends at `end_of_code`, if that is not 0."""

    pid: int
    address: int
    end_of_code: int


class NameAddresses(NamedTuple):
    """Name the function at each of these addresses."""

    addresses: list[NameAddress]


class Unwind(NamedTuple):
    """Name the frames of a record that has a copy of a stack, and no key. The leaf comes first."""

    record: bytes


class ReadFiles(NamedTuple):
    """Read the code that these processes have mapped, ahead of their first stacks, for at most so many seconds."""

    pids: list[int]
    seconds: float


Order = OpenChannel | OpenRing | CloseRing | Survey | CloseChannel | Flush | NameAddresses | Unwind | ReadFiles


class Request(NamedTuple):
    """An order of the daemon's. Its Reply has the same number."""

    number: int
    order: Order


class Reply(NamedTuple):
    """The answer to a request, or why there is none."""

    number: int
    names: tuple[str, ...] = ()
    errno: int = 0


class WantsMaps(NamedTuple):
    """The unwinder asks for the mappings of a process, or with None of all that are followed."""

    pid: int | None


class Maps(NamedTuple):
    """For each process that has any, the lines of /proc/PID/maps that tell of code."""

    lines: dict[int, bytes]


class WantsMappedFile(NamedTuple):
    """The unwinder asks for the file behind a mapping. `pids` are its process and the ancestors of that."""

    mapping: Mapping
    pids: tuple[int, ...]


class MappedFile(NamedTuple):
    """Without a file, `is_gone` tells one that is out of reach from one that has changed or is refused."""

    file: OpenFile | None
    is_gone: bool


class WantsPerfMap(NamedTuple):
    """The unwinder asks for a process's perf-PID.map. One from before this Unix time, in nanoseconds, is another's."""

    pid: int
    began: int


class PerfMap(NamedTuple):
    """The file if there is one, and the process's user if it still runs."""

    file: OpenFile | None
    user: int | None


class WantsMemory(NamedTuple):
    """The unwinder asks to read the memory of a process in which a runtime's library has code at this address."""

    pid: int
    address: int


class Memory(NamedTuple):
    fd: Descriptor


Wanted = WantsMaps | WantsMappedFile | WantsDebugFiles | WantsPerfMap | WantsMemory


class Found(NamedTuple):
    """The daemon's answer to what the unwinder wants. It is None if the daemon cannot look just now."""

    what: Maps | MappedFile | DebugFiles | PerfMap | Memory | None


class Renamed(NamedTuple):
    """Other code has come to addresses that were named. These are their names from now on."""

    names: dict[NameAddress, str]


class Counted(NamedTuple):
    """The samples of one channel that have the same key, with the weight of each stack."""

    channel: int
    key: bytes
    # Of the first of them, in monotonic nanoseconds.
    time: int
    weights: dict[PackedStack, int]


class Batch(NamedTuple):
    """What has been unwound since the last batch: for profiles, and by their tickets for events."""

    counted: list[Counted]
    tickets: dict[int, PackedStack]
    # Those of all these stacks, by their ids.
    frames: dict[int, Frame]


def frame_ids(stack: PackedStack) -> abc.Iterable[int]:
    return memoryview(stack).cast("Q")


def unpack(stack: PackedStack, frames: abc.Mapping[int, Frame]) -> Frames:
    return tuple(map(frames.__getitem__, frame_ids(stack)))[::-1]
