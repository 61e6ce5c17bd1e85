"""The names of stored descriptors, and of the tables in a journal.

A descriptor is stored as OWNER.GENERATION.ROLE. The owner is a probe, or the inventory. The generation names one
set of its descriptors that belong together, and the role one descriptor of that set.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from perfbpfd.host.inodes import NAME_LENGTH
from perfbpfd.running.state.journal import VERSION


class StoredName(NamedTuple):
    """The part of a descriptor's name after its owner."""

    generation: str
    role: str


class HookName(NamedTuple):
    """What follows the role in the names of a hook's descriptors. It tells the next daemon what the hook is."""

    # Hashes of its place, and of its code.
    place: str
    code: str
    # In a binary: the identity of the file. For one process: that, and the thread that the hook is tied to.
    file: str = ""
    pid: int = 0
    thread: int = 0

    @property
    def inode(self) -> str:
        return self.file[:NAME_LENGTH]

    def __str__(self) -> str:
        further = (self.file, self.pid, self.thread) if self.pid else (self.file,) if self.file else ()
        return "_".join((self.place + self.code, *map(str, further)))

    @classmethod
    def parse(cls, text: str) -> HookName:
        hashes, _, rest = text.partition("_")
        file, _, ids = rest.partition("_")
        pid, _, thread = ids.partition("_")
        return cls(hashes[:HASH_LENGTH], hashes[HASH_LENGTH:], file, int(pid or 0), int(thread or 0))


HASH_LENGTH = 16
JOURNAL_ROLE = "journal"
SWITCH = StoredName(str(VERSION), "switch")
MAP_ROLE, EVENT_ROLE, PROGRAM_ROLE, RING_ROLE = "map-", "event-", "program-", "ring-"
# The name of a sampling hook begins with this. Closing such an event waits for nothing.
SAMPLING_MARK = "s"
# A hook is two descriptors.
HOOK_ROLES = (PROGRAM_ROLE, EVENT_ROLE)

# The probe's identity, the shapes of its metrics, and which maps are in use.
PROBE_TABLE = "probe"
# For each set of maps, by its generation, what the maps are.
MAPS_TABLE = "maps"
# What the maps that have gone added to each book.
BOOKS_TABLE = "books"
# By reason, the occasions on which hits may have passed unseen.
GAPS_TABLE = "gaps"
# The time without hooks so far, when the present gap began, when hooks that are not stored were last seen, and the
# inodes behind each location.
DETACHED_TABLE = "detached"
# For the inventory: each program's run time and runs, as last read.
RUN_TIMES_TABLE = "run_times"


def _unique_text() -> str:
    return os.urandom(8).hex()


def new_generation() -> str:
    return f"{VERSION}-{_unique_text()}"


def is_current(generation: str) -> bool:
    """Whether this version of the restart state made the name."""
    return generation.partition("-")[0] == str(VERSION)


def hooks_generation(token: int, choice: str) -> str:
    """The generation of a set of hooks: what the switch holds while they are on, and a hash of what `any` chose."""
    return f"{VERSION}-{token}-{choice}"


def token_of(generation: str) -> int:
    """The token in what `hooks_generation` returned."""
    return int(generation.split("-")[1])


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


def cpus_table(generation: str, metric: int) -> str:
    """For each CPU's series in an arena: the label set that it feeds, and its words when it began to."""
    return f"{generation}/cpus/{metric}"


def slots_table(generation: str, metric: int) -> str:
    """The same for each slot."""
    return f"{generation}/slots/{metric}"


def keys_table(generation: str, metric: int) -> str:
    """For each key of a table in a user's program, its value as last read."""
    return f"{generation}/keys/{metric}"


def rings_table(generation: str) -> str:
    """By `ring_key`, the role of the event that a perf event array holds there."""
    return f"{generation}/rings"


def ring_key(placeholder: int, cpu: int) -> str:
    return f"{int(placeholder)}/{cpu}"
