"""The runtimes' part of the programs that send stacks. It is apart from the rest, since the compiler imports it."""

from __future__ import annotations

from perfbpfd.reading.stacks.runtimes.cpython import layouts


def header() -> str:
    """C that defines interpreted_frames(), for the prelude's stacks.h."""
    return layouts.header()


def constants() -> bytes:
    """What that finds at RUNTIMES_AT in a probe's table of rules."""
    return layouts.for_programs()
