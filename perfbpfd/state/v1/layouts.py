"""The arena that version 1 would have laid out for a probe. That version stored no description of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiler.description import ArenaDescription
from perfbpfd.compiler.plan import plan
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.state.v1.names import content_name


@dataclass(frozen=True)
class RecognisedArena:
    """What version 1 stored under the name `content`."""

    content: str
    maps: Mapping[int, MapSpec]
    description: ArenaDescription


def recognise(spec: ProbeSpec, facts: Facts, contents: Collection[str]) -> RecognisedArena | None:
    """The arena among the stored `contents` that version 1 made for this probe, if there is one."""
    try:
        made = plan(spec, facts)
    except ProbeError:
        return None
    assert made.recording and made.arena
    layouts = (made.recording.arena.layout, made.recording.event and made.recording.event.layout)
    content = content_name(spec, made.maps, repr(layouts))
    return RecognisedArena(content, made.maps, made.arena) if content in contents else None
