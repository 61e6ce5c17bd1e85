"""The frames that the unwinder has met. Stacks hold only their ids."""

from __future__ import annotations

import contextlib
import hashlib
import subprocess
from collections.abc import Iterable

from perfbpfd.base.errors import ProbeError
from perfbpfd.host.elf.spellings import MANGLED, spellings
from perfbpfd.outputs.export.profile import TRUNCATED, UNKNOWN, Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.messages import PackedStack, frame_ids

_frames: dict[int, Frame] = {}
# The ids of those whose names are still mangled.
_mangled: set[int] = set()


def packed(frame: Frame) -> PackedStack:
    """A stack of this one frame. Its id is a hash, and so the same in every run of the unwinder."""
    stack = hashlib.blake2b(ascii(frame).encode(), digest_size=WORD).digest()
    [frame_id] = frame_ids(stack)
    if _frames.setdefault(frame_id, frame) is frame and MANGLED.fullmatch(frame.name):
        _mangled.add(frame_id)
    return stack


def frames_of(stacks: Iterable[PackedStack]) -> dict[int, Frame]:
    """The frames in these stacks, with their names demangled. Without c++filt, those stay as they are."""
    ids = set(frame_ids(b"".join(stacks)))
    if mangled := ids & _mangled:
        _mangled.difference_update(mangled)
        with contextlib.suppress(ProbeError, OSError, subprocess.SubprocessError):
            shown = spellings({_frames[each].name for each in mangled})
            for frame_id in mangled:
                if spelling := shown.get(_frames[frame_id].name):
                    _frames[frame_id] = _frames[frame_id]._replace(name=spelling.shown)
    return {frame_id: _frames[frame_id] for frame_id in ids}


NOWHERE, ENDS_EARLY, GENERATED = packed(UNKNOWN), packed(TRUNCATED), packed(Frame("[jit]"))
_CONSTANT_FRAMES = dict(_frames)


def forget() -> None:
    """Only the stacks that are named above may be used afterwards."""
    _frames.clear()
    _frames.update(_CONSTANT_FRAMES)
    _mangled.clear()
