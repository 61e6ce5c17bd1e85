"""The frames that the unwinder has met. Stacks hold only their ids."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable

from perfbpfd.base.errors import ProbeError
from perfbpfd.host.elf.spellings import MANGLED, spellings
from perfbpfd.outputs.export.profile import TRUNCATED, UNKNOWN, Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.messages import PackedStack, frame_ids

_frames: dict[int, Frame] = {}


def _demangled(frame: Frame) -> Frame:
    """Without binutils, its name stays as it is."""
    with contextlib.suppress(ProbeError):
        if MANGLED.fullmatch(frame.name) and (spelling := spellings([frame.name]).get(frame.name)):
            return frame._replace(name=spelling.shown)
    return frame


def packed(frame: Frame) -> PackedStack:
    """A stack of this one frame. Its id is a hash, and so the same in every run of the unwinder."""
    stack = hashlib.blake2b(ascii(frame).encode(), digest_size=WORD).digest()
    [frame_id] = frame_ids(stack)
    if frame_id not in _frames:
        _frames[frame_id] = _demangled(frame)
    return stack


def note(runtime: str, reason: str) -> PackedStack:
    """A frame that stands for some that have no names, and says why."""
    return packed(Frame(f"[{runtime}: {reason}]"))


def frames_of(stacks: Iterable[PackedStack]) -> dict[int, Frame]:
    """The frames in these stacks, by their ids."""
    return {frame_id: _frames[frame_id] for frame_id in set(frame_ids(b"".join(stacks)))}


NOWHERE, ENDS_EARLY, GENERATED = packed(UNKNOWN), packed(TRUNCATED), packed(Frame("[jit]"))
_CONSTANT_FRAMES = dict(_frames)


def forget(but: Iterable[PackedStack] = ()) -> None:
    """Only these stacks, and those that are named above, may be used afterwards."""
    kept = frames_of(but)
    _frames.clear()
    _frames.update(_CONSTANT_FRAMES | kept)
