"""Where everything lies in a probe's arena, as plain data.

This is all that the readers know of a layout. It is stored with the arena, so that a later release can
read the arena whatever its own compiler would make of the probe. Positions count 64-bit words.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

from perfbpfd.base.errors import Gap, Keyword
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.columns import CapturedColumn


class MapId(enum.IntEnum):
    """The placeholders by which generated programs name their maps. Each metric with labels has one more."""

    ARENA = 0
    PENDING = 2
    EVENTS = 3
    CGROUPS = 4
    # These lie beyond those of the metrics, which take the lowest that are free.
    PEERS = 49
    PEER_ENDS = 50
    CONNECTIONS = 51
    OTHERS = 52
    NOTES = 53
    STATEMENTS = 54
    TLS_CALLS = 55
    ITEMS = 56
    ACCOUNTS = 57
    GROUPS = 58
    # The ITEMS of the maps that these have taken over from, while its items move. Otherwise ITEMS again.
    EARLIER_ITEMS = 59
    OUTER = 60
    PODS = 61
    RULES = 62
    STACKS = 63


REQUEST_MAPS = (MapId.CONNECTIONS, MapId.OTHERS, MapId.NOTES, MapId.STATEMENTS, MapId.TLS_CALLS)


class SlotState(enum.IntEnum):
    """The first word of a slot. docs/architecture.md has the ways between these."""

    FREE = 0
    CLAIMED = 1
    LIVE = 2
    ORPHAN = 3
    RETIRED = 4
    # Live, and CPUs count its hits in lanes of their own where they can.
    SPLIT = 5


class Book(Keyword):
    """The counters that programs keep of their own work."""

    # Starts. A probe with a lone hook does not count them: each hit lands in exactly one other place.
    HITS = "hits"
    FILTERED = "filtered"
    READ_FAULT = "read_fault"
    NO_RESULT = "no_result"
    NEGATIVE = "negative"
    BUSY = "busy"
    MISSED_RETURN = "missed_return"
    EXPIRED = "expired"
    PENDING_FULL = "pending_full"
    RESTARTED = "restarted"
    SKIPPED = "skipped"
    UNMATCHED = "unmatched"
    LABELS_CUT = "labels_cut"
    EVENTS_SENT = "events_sent"
    EVENTS_LOST = "events_lost"
    UNNAMED = "unnamed"
    LONG_KEY = "long_key"
    UNTYPED = "untyped"
    # Outstanding items that ended because another start had their key.
    REPLACED = "replaced"
    # How a request can be lost.
    UNANSWERED = "unanswered"
    QUEUE_FULL = "queue_full"
    OUT_OF_SYNC = "out_of_sync"
    UNREADABLE = "unreadable"
    # Connections that may hide requests.
    HIDDEN_BY_TLS = "hidden_by_tls"
    HIDDEN_BY_HTTP2 = "hidden_by_http2"
    UNPARSED = "unparsed"
    UNTRACKED = "untracked"
    HOOKED_LATE = "hooked_late"


# How any probe can lose a hit, and how only a probe with two hooks can.
LOSSES = (Book.READ_FAULT, Book.NO_RESULT, Book.NEGATIVE, Book.BUSY)
PAIR_LOSSES = (Book.MISSED_RETURN, Book.EXPIRED, Book.PENDING_FULL, Book.RESTARTED, Book.SKIPPED)
REQUEST_LOSSES = (Book.UNANSWERED, Book.QUEUE_FULL, Book.OUT_OF_SYNC, Book.UNREADABLE)
# The gaps that programs count, by their books.
COUNTED_GAPS = {
    Book.HIDDEN_BY_TLS: Gap.TLS,
    Book.HIDDEN_BY_HTTP2: Gap.HTTP2,
    Book.UNPARSED: Gap.UNPARSED,
    Book.UNTRACKED: Gap.UNTRACKED,
    Book.HOOKED_LATE: Gap.LATE,
}
# The last three are only for a probe that compares the names of pods, pairs its hooks by a string, or needs the size
# of a register whose type it does not know.
ALL_LOSSES = (*LOSSES, *PAIR_LOSSES, *REQUEST_LOSSES, Book.UNNAMED, Book.LONG_KEY, Book.UNTYPED)
# The books that the sweeper's program adds to. Its argument is a position here.
SWEPT = (Book.MISSED_RETURN, Book.EXPIRED)
# In seconds: how long a timed call may wait, or a call may hide those inside it, unless the probe has a `timeout`.
DEFAULT_TIMEOUT = 600.0
# In an arena, this stands for no timeout.
NO_TIMEOUT_NS = (1 << 63) - 1
# The id of a cell that a program is filling or emptying.
CELL_IN_WORK = 1


@frozen
class Run:
    """`count` places, `stride` words apart."""

    first: int
    count: int = 1
    stride: int = 1

    def at(self, index: int) -> int:
        return self.first + index * self.stride

    def words(self, offset: int = 0, count: int | None = None) -> slice:
        """The word at `offset` in each place, or in the first `count` places."""
        start = self.first + offset
        return slice(start, start + (self.count if count is None else count) * self.stride, self.stride)


@frozen
class RecordFormat:
    """A key or an event's record. Unpacked with the struct module's `format`, it is a row for `columns` to print."""

    format: str
    columns: tuple[CapturedColumn, ...]


@frozen
class SlotsDescription:
    """The slots of a metric with labels. A slot is its state, then a key and a series at these offsets."""

    slots: Run
    key_offset: int
    series_offset: int
    key: RecordFormat
    # The placeholder of the hash map that leads from a key to its slot. A key need not be in it.
    keys_map: int
    # The list of slots for programs to try, its length, and how far they have come in it.
    free: int
    free_count: int
    cursor: int
    # How often a program has claimed a slot.
    claims: int
    # So many slots at the start are never on that list. They are the CPUs' lanes, or one that stands for no slot.
    reserved: int = 0
    # The table that leads from a key's hash to a slot. An arena of the first release has none.
    shortcuts: Run | None = None

    @property
    def capacity(self) -> int:
        """How many slots can be given to keys."""
        return self.slots.count - self.reserved


@frozen
class ExemplarsDescription:
    """Each bucket's exemplar, counted from the first word of its series. It is a version, and then a record."""

    buckets: Run
    # It begins with the time and the value.
    record: RecordFormat


@frozen
class MetricDescription:
    """The series of one metric."""

    # For each word of a series: the column of the measure's totals that it adds to, and how far to shift it left.
    feeds: tuple[tuple[int, int], ...]
    # Each CPU's own series: the only ones of a metric without labels, and the overflow series of one with.
    per_cpu: Run
    slots: SlotsDescription | None
    exemplars: ExemplarsDescription | None = None


@frozen
class CallsDescription:
    """The starts that wait for their ends. A saved start begins with its time and its thread."""

    # A cell is a call's id, or 0, and then the saved start. Without cells, all starts are in the PENDING map.
    cells: Run | None
    # With cells: how many starts found theirs taken, and are in the map.
    spilled: int
    # Where to tell the sweeper's program which start to close: its cell (or the number of cells), time and key.
    sweep_cell: int
    sweep_since: int
    sweep_key: int
    # The longest that a start may wait, in nanoseconds. An end that comes later books it as expired.
    timeout: int | None
    # Each start waits for the return of its own call, and not for the end that `until` gives.
    pairs_by_call: bool


@frozen
class FilterDescription:
    """The filter's table, in two banks of `bank_words`. The lowest bit of `bank` says which is in use."""

    bank: int
    tables: int
    bank_words: int


@frozen
class ArenaDescription:
    """One arena. Every recorded hit goes to each of `metrics`, but for a profile's, which come last."""

    # The words whose sum is each book.
    books: Mapping[Book, tuple[Run, ...]]
    metrics: tuple[MetricDescription, ...]
    filter: FilterDescription
    # For a probe with two hooks.
    calls: CallsDescription | None
    # For a probe with events. A record begins with its time.
    event: RecordFormat | None
    # For a probe that names cgroups: how often a program has met one that it had no name for.
    cgroups_met: int | None
