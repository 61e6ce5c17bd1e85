"""The names of stored descriptors, and of the tables in a journal.

A descriptor is stored as OWNER.CONTENT.ROLE. The owner is a probe, or the inventory. The content names one
set of its descriptors that belong together, and the role one descriptor of that set.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from perfbpfd.running.state.journal import VERSION


class StoredName(NamedTuple):
    """The part of a descriptor's name after its owner."""

    content: str
    role: str


JOURNAL_ROLE = "journal"
SWITCH = StoredName(str(VERSION), "switch")
MAP_ROLE, EVENT_ROLE, PROGRAM_ROLE, RING_ROLE = "map-", "event-", "program-", "ring-"
# The name of a sampling hook begins with this. Closing such an event waits for nothing.
SAMPLING_MARK = "s"
# A hook is two descriptors.
HOOK_ROLES = (PROGRAM_ROLE, EVENT_ROLE)

# The probe's identity, the shapes of its metrics, and which maps are in use.
PROBE_TABLE = "probe"
# For each set of maps, by its content, what the maps are.
MAPS_TABLE = "maps"
# What the maps that have gone added to each book.
BOOKS_TABLE = "books"
# For the inventory: each program's run time and runs, as last read.
RUN_TIMES_TABLE = "run_times"


def _unique_text() -> str:
    return os.urandom(8).hex()


def new_content() -> str:
    return f"{VERSION}-{_unique_text()}"


def is_current(content: str) -> bool:
    """Whether this version of the restart state made the name."""
    return content.partition("-")[0] == str(VERSION)


def hooks_content(token: int, choice: str) -> str:
    """The content of a set of hooks: what the switch holds while they are on, and a hash of what `any` chose."""
    return f"{VERSION}-{token}-{choice}"


def token_of(content: str) -> int | None:
    """The token in what `hooks_content` returned. The hooks of version 1 have no switch, and so no token."""
    return int(content.split("-")[1]) if is_current(content) else None


def map_role(placeholder: int) -> str:
    return f"{MAP_ROLE}{int(placeholder)}"


def new_ring_role() -> str:
    return RING_ROLE + _unique_text()


def totals_table(metric: int) -> str:
    """By label set, what has been added to a metric's totals for good."""
    return f"totals/{metric}"


def latest_table(metric: int) -> str:
    """By label set, a gauge's value and its time."""
    return f"latest/{metric}"


def began_table(metric: int) -> str:
    """By label set, the Unix time at which the series began."""
    return f"began/{metric}"


def cpus_table(content: str, metric: int) -> str:
    """For each CPU's series in an arena: the label set that it feeds, and its words when it began to."""
    return f"{content}/cpus/{metric}"


def slots_table(content: str, metric: int) -> str:
    """The same for each slot."""
    return f"{content}/slots/{metric}"


def keys_table(content: str, metric: int) -> str:
    """For each key of a table in a user's program, its value as last read."""
    return f"{content}/keys/{metric}"


def rings_table(content: str) -> str:
    """By `ring_key`, the role of the event that a perf event array holds there."""
    return f"{content}/rings"


def ring_key(placeholder: int, cpu: int) -> str:
    return f"{int(placeholder)}/{cpu}"
