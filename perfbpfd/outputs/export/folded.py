"""A profile as folded text: a line for each stack, as `root;...;leaf WEIGHT`, whatever its labels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from perfbpfd.base.text import printable
from perfbpfd.outputs.export.call_tree import Detail
from perfbpfd.outputs.export.profile import Frame, Profile

_MOST_SHARED_WORDS = 1 << 14
_name_of = operator.attrgetter("name")


@functools.lru_cache(_MOST_SHARED_WORDS)
def _word(name: str) -> str:
    return printable(name).replace(";", ":")


def _words(frames: tuple[Frame, ...]) -> tuple[str, ...]:
    return tuple(map(_word, map(_name_of, frames)))


DETAIL = Detail(has_labels=False, has_lines=False, keys=_words)


def write(profile: Profile) -> Iterator[bytes]:
    """The lines of a profile that has been trimmed with DETAIL."""
    for (_, frames), weight in profile.weighted():
        yield f"{';'.join(_words(frames[:]))} {weight}\n".encode(errors="replace")
