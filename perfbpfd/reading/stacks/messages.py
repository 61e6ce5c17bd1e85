"""What the daemon and its unwinder say to each other. Each message is pickled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from perfbpfd.outputs.export.profile import Frame

# The frames of a stack, from its root to its leaf.
Frames = tuple[Frame, ...]
# The ids of a stack's frames, from its leaf to its root, a word each. It is small, and quick to hash and to send.
PackedStack = bytes


class Follow(NamedTuple):
    """Follow the mappings of these processes, or with None of all."""

    pids: frozenset[int] | None


class OpenChannel(NamedTuple):
    """Get ready for records with keys of this size. The descriptor of the probe's table of steps follows."""

    channel: int
    key_size: int


class OpenRing(NamedTuple):
    """Read the ring of an event whose descriptor follows, in place of any that the channel had on this CPU."""

    channel: int
    cpu: int
    pages: int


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


Request = Follow | OpenChannel | OpenRing | CloseChannel | Flush | NameAddresses


class Reply(NamedTuple):
    """The answer to a request, or why there is none."""

    names: tuple[str, ...] = ()
    error: OSError | None = None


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


def frame_ids(stack: PackedStack) -> Iterable[int]:
    return memoryview(stack).cast("Q")


def unpack(stack: PackedStack, frames: Mapping[int, Frame]) -> Frames:
    return tuple(map(frames.__getitem__, frame_ids(stack)))[::-1]
