"""A checked probe: what the check pass makes of a spec at one site, or at one pair of sites.

Every type error has been raised and every name resolved by now. The tree says what each hook reads, compares and
records, but not where anything lies in memory. Its leaves are the nodes of language/nodes.py.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

from perfbpfd.base.frozen import frozen
from perfbpfd.compiler.watches import Watches
from perfbpfd.language.nodes import Bytes, LoadString, Node, Word
from perfbpfd.language.updates import Update
from perfbpfd.language.values import Printer


class Sign(enum.Enum):
    """How two words are put in order."""

    UNSIGNED = enum.auto()
    SIGNED = enum.auto()
    # For a register of unknown type: signed if the constant is negative.
    AS_CONSTANT = enum.auto()


@frozen
class NumberTest:
    """A filter's comparison of a word with a constant, which may be negative."""

    operator: str
    constant: int
    sign: Sign


@frozen
class BytesTest:
    """A filter's comparison of the first bytes of a value with a pattern. A whole string's pattern has its NUL."""

    operator: str
    pattern: bytes


@frozen
class Subject:
    """A value that a clause reads once, and the tests that it makes on it."""

    node: Node
    tests: tuple[NumberTest | BytesTest, ...]


# A clause holds when any test on any of its subjects does.
Clause = tuple[Subject, ...]


@frozen
class NumberRule:
    """A line of a `map` for the numbers from `low` to `high`. `text` counts the column's texts from 1."""

    low: int
    high: int
    signed: bool
    text: int


@frozen
class BytesRule:
    """A line of a `map` for the values that begin with a pattern."""

    pattern: bytes
    text: int


@frozen
class Fold:
    """A column's `map`. The first rule that fits gives the text; else `default` does, where 0 keeps the value."""

    texts: tuple[str, ...]
    rules: tuple[NumberRule | BytesRule, ...]
    default: int


@frozen
class Column:
    """A label, or a field of an event."""

    name: str
    node: Node
    printer: Printer
    fold: Fold | None


@frozen
class Amount:
    """The value that a measure records."""

    node: Word
    is_lost_if_negative: bool
    can_exceed_32_bits: bool


@frozen
class Metric:
    """One metric. Its key has the probe's labels, followed by `own_labels`."""

    amount: Amount | None
    own_labels: tuple[Column, ...]
    updates: tuple[Update, ...]
    # As in MetricDescription.
    feeds: tuple[tuple[int, int], ...]


@frozen
class Saved:
    """A value that the start reads for the end."""

    node: Node
    # It is a string whose address is saved too, so that the end can read it if the start could not.
    is_read_again: bool


@frozen
class StartHook:
    """The first of two hooks, which saves a start under `key` if its filter lets the hit pass."""

    key: tuple[Node, ...]
    filter: tuple[Clause, ...]
    saved: tuple[Saved, ...]
    # The thread whose exit proves that no end will come, or 0.
    thread: Word
    # The end is this call's return, and the key is the call's id. Otherwise any end with the key closes the start.
    pairs_by_call: bool
    # Whether a start replaces an earlier one with the same key.
    replaces: bool


@frozen
class RecordingHook:
    """The hook that records hits: a probe's only one, or the end, which first takes the start saved under `key`."""

    key: tuple[Node, ...]
    uses_latency: bool
    filter: tuple[Clause, ...]
    labels: tuple[Column, ...]
    metrics: tuple[Metric, ...]
    event: tuple[Column, ...]


@frozen
class SkipCheck:
    """How an end finds out whether the kernel has skipped one of the probe's programs since the start."""

    watches: Watches
    # From entry to return: how often the thread had changed its CPU at the start, and how often it has by the end.
    migrations: tuple[Word, Word] | None = None
    # A return may be lost without a skip.
    loses_returns: bool = False


@frozen
class CheckedProbe:
    """A whole probe, with one hook or two."""

    start: StartHook | None
    recording: RecordingHook
    # The kernel never runs two of its programs at once on a CPU.
    exclusive: bool
    skip_check: SkipCheck | None = None
    # As in SkipPlan.
    witnessed: int | None = None

    def nodes(self) -> Iterator[Node]:
        """Every value that its hooks read."""
        recording = self.recording
        hooks: list[StartHook | RecordingHook] = [self.start, recording] if self.start else [recording]
        for hook in hooks:
            yield from hook.key
            yield from (subject.node for clause in hook.filter for subject in clause)
        if self.start:
            yield from (saved.node for saved in self.start.saved)
        yield from (column.node for column in (*recording.labels, *recording.event))
        for metric in recording.metrics:
            yield from (column.node for column in metric.own_labels)
            if metric.amount:
                yield metric.amount.node

    @property
    def names_cgroups(self) -> bool:
        return any(node.names_cgroups for node in self.nodes())


def size_of(node: Node) -> int | None:
    """How many bytes a value has, or None if it is a word."""
    return node.size if isinstance(node, Bytes) else None


def has_any_length(node: Node) -> bool:
    """Whether it is a string in memory that may go on past the bytes that the node reads."""
    return isinstance(node, LoadString) and node.longest is None
