"""What the daemon and its unwinder say to each other. Each message is pickled."""

from __future__ import annotations

from typing import NamedTuple

from perfbpfd.export.profile import Frame

# The frames of a stack, from its root to its leaf.
Frames = tuple[Frame, ...]


class Follow(NamedTuple):
    """Follow the mappings of these processes, or with None of all."""

    pids: frozenset[int] | None


class OpenRing(NamedTuple):
    """Read the ring of an event whose descriptor follows, in place of any that the channel had on this CPU."""

    channel: int
    cpu: int
    pages: int
    key_size: int


class CloseChannel(NamedTuple):
    channel: int


class Flush(NamedTuple):
    """Send all that has been in the rings so far."""


class NameAddress(NamedTuple):
    pid: int
    address: int


Request = Follow | OpenRing | CloseChannel | Flush | NameAddress


class Reply(NamedTuple):
    """The answer to a request, or why there is none."""

    text: str = ""
    error: OSError | None = None


class Counted(NamedTuple):
    """The samples of one channel that have the same key and the same stack."""

    channel: int
    key: bytes
    frames: Frames
    weight: int
    # Of the first of them, in monotonic nanoseconds.
    time: int


class Batch(NamedTuple):
    """What has been unwound since the last batch: for profiles, and by their tickets for events."""

    counted: list[Counted]
    tickets: dict[int, Frames]
