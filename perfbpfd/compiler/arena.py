"""The one mmapped array of a probe: books, filter table, series and calls in flight.

The daemon reads it with plain loads. A system call on a map would make the kernel skip
probes on that CPU for as long as it ran. docs/architecture.md tells how the parts work.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from perfbpfd.language.layout import Layout, power_of_two

# The placeholders by which programs name a probe's maps.
ARENA, KEYS, PENDING, EVENTS, CGROUPS = range(5)
# A slot's states. prelude.h has the first four; only the daemon retires.
FREE, CLAIMED, LIVE, ORPHAN, RETIRED = range(5)
CELLS = 256
CGROUP_NAME_SIZE = 1024
CGROUP_PATH_SIZE = 768

LOSSES = ("read_fault", "negative", "busy")
PAIR_LOSSES = ("missed_return", "expired", "pending_full", "restarted")
# What the sweeper may book, by its argument.
SWEPT = ("missed_return", "expired")
BOOKS = ("hits", "filtered", *LOSSES, *PAIR_LOSSES, "unmatched", "events_sent", "events_lost")


@dataclass(frozen=True)
class Arena:
    cpus: int
    series_words: int
    table_words: int
    scratch_words: int
    scratch_levels: int
    # For a probe with labels: the key, and how many keys it can hold.
    key: Layout | None
    capacity: int
    # For a probe with two hooks: what joins them, what the first saves, and whether a thread owns each call.
    match: Layout | None
    call: Layout | None
    by_thread: bool

    @property
    def cpu_slots(self) -> int:
        """A power of two, so that programs can mask the CPU's number and need not test it."""
        return power_of_two(self.cpus)

    @cached_property
    def cpu(self) -> Layout:
        """`home` is the series of a probe without labels, and the overflow series of one with."""
        layout = Layout("cpu")
        layout.add("home", self.series_words)
        for book in BOOKS:
            layout.add(book)
        layout.align()
        return layout

    @cached_property
    def slot(self) -> Layout:
        layout = Layout("slot")
        layout.add("state")
        layout.add("key", inner=self.key)
        layout.add("series", self.series_words)
        layout.align()
        return layout

    @cached_property
    def cell(self) -> Layout:
        layout = Layout("cell")
        layout.add("id")
        layout.add("call", inner=self.call)
        layout.align()
        return layout

    @cached_property
    def layout(self) -> Layout:
        layout = Layout("arena")
        layout.add("zero")
        layout.add("bank")
        layout.add("tables", 2 * self.table_words)
        layout.align()
        for name in ("cursor", "free_count", "claims", "cgroups_met", "spilled", "doomed_cell", "doomed_since"):
            layout.add(name)
        layout.add("swept", len(SWEPT))
        if self.match:
            layout.add("doomed", inner=self.match)
        layout.align()
        layout.add("cpus", self.cpu_slots, self.cpu)
        if self.scratch_words:
            block = Layout("scratch")
            block.add("busy")
            block.add("words", self.scratch_words)
            block.align()
            layout.add("scratch", self.cpu_slots * self.scratch_levels, block)
        if self.by_thread:
            layout.add("cells", CELLS, self.cell)
        if self.key:
            layout.add("free", self.capacity)
            layout.add("recent", power_of_two(self.capacity))
            layout.align()
            layout.add("slots", self.capacity, self.slot)
        return layout

    @cached_property
    def books(self) -> dict[str, list[slice]]:
        """The words whose sum is each book: one a CPU, and the sweeper's."""
        first, stride, swept = self.layout.word("cpus"), self.cpu.words, self.layout.word("swept")
        spans = {book: [slice(first + self.cpu.word(book), first + self.cpus * stride, stride)] for book in BOOKS}
        for n, book in enumerate(SWEPT):
            spans[book].append(slice(swept + n, swept + n + 1))
        return spans
