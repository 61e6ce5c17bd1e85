"""A checked probe: what the check pass makes of a spec at one site, or at one pair of sites.

Every type error has been raised and every name resolved by now. The tree says what each hook reads, compares and
records, but not where anything lies in memory. Its leaves are the nodes of language/nodes.py.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.watches import Watches
from perfbpfd.probes.language.nodes import (
    Bytes,
    ChoiceOfBytes,
    FarCgroup,
    KernfsNode,
    LoadString,
    NamedStack,
    Node,
    PodText,
    SavedBytes,
    Unambiguous,
    UserStack,
    Word,
)
from perfbpfd.probes.language.updates import Update
from perfbpfd.probes.language.values import Pattern, Printer
from perfbpfd.probes.sources.nesting import StackPlace
from perfbpfd.probes.sources.request import RequestTarget

# How much of a string is searched for a needle, with its NUL. No label or field can be longer either.
SEARCHED_SIZE = 1024


class Sign(enum.Enum):
    """How two words are put in order."""

    UNSIGNED = enum.auto()
    SIGNED = enum.auto()
    # For a register of unknown type: signed in `>= 0`, and otherwise unsigned.
    AS_CONSTANT = enum.auto()


@frozen
class NumberTest:
    """A filter's comparison of a word with a constant, which may be negative."""

    operator: str
    constant: int
    sign: Sign
    # For == and != on a value with two numberings: another number that is as good as the constant.
    second: int | None = None


@frozen
class BytesTest:
    """A filter's comparison of the first bytes of a value with a pattern. A whole string's pattern has its NUL."""

    operator: str
    pattern: Pattern
    # Whether its code can look for a needle anywhere in a string, and the one to look for in place of the pattern.
    can_search: bool = False
    needle: bytes | None = None


Test = NumberTest | BytesTest


@frozen
class Holds(Word):
    """1 if a value passes a test, and otherwise 0."""

    subject: Node
    test: Test

    @property
    def can_fail_itself(self) -> bool:
        return is_search(self.test) or has_any_length(self.subject)


@frozen
class SameBytes(Word):
    """1 if two values are equal, and otherwise 0. It fails if they are equal as far as they go, but were cut."""

    left: Bytes
    right: Bytes

    @property
    def can_fail_itself(self) -> bool:
        return may_be_cut(self.left) and may_be_cut(self.right)


@frozen
class KeyString(Bytes):
    """A string in the key of `until`: the string itself if it fits, and otherwise a hash of all of it.

    It fails if the string is longer than a label can be, so that no two keys are paired by their beginnings.
    """

    address: Word

    @property
    def can_fail_itself(self) -> bool:
        return True


@frozen
class Subject:
    """A value that a clause reads once, and the tests that it makes on it."""

    node: Node
    tests: tuple[Test, ...]
    # Only `!=` and `!~` hold for a value that is absent.
    passes_if_absent: bool = False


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

    pattern: Pattern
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
    exemplar: tuple[Column, ...] = ()
    # It only counts the starts of `outstanding`. Its labels and its amount are those of the items.
    counts_items: bool = False


@frozen
class Profile:
    """The stacks that a hook takes. Their weights are added up in metrics that follow the probe's own.

    The first takes the sampled hits. Without a user stack it has labels: the first metric's, and then `kernel`.
    With `sample`, a second takes all hits.
    """

    kernel: tuple[Column, ...]
    user: UserStack | None
    # If not, each hit weighs 1.
    weighs_by_value: bool
    # Of those metrics.
    updates: tuple[Update, ...]
    feeds: tuple[tuple[int, int], ...]


class OwnerOffsets(NamedTuple):
    """Where a task has its first thread, and where that has what tells one run of a program from any other."""

    leader: int
    pid: int
    started: int
    execs: int
    exit_state: int
    signal: int
    # In the struct at `signal`: how many threads live.
    live: int


@frozen
class Items:
    """What each hit of a probe with `outstanding` begins. It stays under `key` until a hit of the Release has that."""

    key: tuple[Node, ...]
    # The key of an item that the hit ends first, or nothing.
    replaces: tuple[Node, ...]
    # Without one, each item weighs 1.
    amount: Amount | None
    labels: tuple[Column, ...]
    # None if the items outlive the process in which they began.
    owner: OwnerOffsets | None
    # For its profile, as in Profile.
    kernel_stack: tuple[Column, ...]
    user_stack: NamedStack | None

    @property
    def has_stacks(self) -> bool:
        return bool(self.kernel_stack or self.user_stack)

    @property
    def may_have_long_key(self) -> bool:
        return _has_key_string(self.key)

    def nodes(self) -> Iterator[Node]:
        """Every value that it reads."""
        yield from (*self.key, *self.replaces)
        yield from (column.node for column in (*self.labels, *self.kernel_stack))
        yield from filter(None, (self.amount and self.amount.node, self.user_stack))


@frozen
class Release:
    """The hook that ends the item under `key`, if its hit passes `when`."""

    key: tuple[Node, ...]
    when: tuple[Clause, ...]

    def nodes(self) -> Iterator[Node]:
        """Every value that it reads."""
        yield from self.key
        yield from (subject.node for clause in self.when for subject in clause)


@frozen
class Saved:
    """A value that the start reads for the end."""

    node: Node
    # It is a string whose address is saved too, so that the end can read it if the start could not.
    is_read_again: bool


@frozen
class Nesting:
    """What a start reads to tell whether its call is inside another of the probe's."""

    place: StackPlace
    # Only calls for which this is equal are inside each other.
    per: Word

    def nodes(self) -> tuple[Word, ...]:
        return self.place.stack, self.place.position, self.place.return_address, self.place.return_slot, self.per


@frozen
class StartHook:
    """The first of two hooks, which saves a start under `key` if its filter lets the hit pass."""

    key: tuple[Node, ...]
    filter: tuple[Clause, ...]
    saved: tuple[Saved, ...]
    # In its lower half, the thread whose exit proves that no end will come, or 0. In its upper half the thread that
    # started, if that is known and may be another.
    thread: Word
    # The end is this call's return, and the key is the call's id. Otherwise any end with the key closes the start.
    pairs_by_call: bool
    # Whether a start replaces an earlier one with the same key.
    replaces: bool
    # With `outermost`.
    nesting: Nesting | None = None

    @property
    def may_have_long_key(self) -> bool:
        return _has_key_string(self.key)

    def nodes(self) -> Iterator[Node]:
        """Every value that it reads."""
        yield from self.key
        yield from (subject.node for clause in self.filter for subject in clause)
        yield from (saved.node for saved in self.saved)
        yield from self.nesting.nodes() if self.nesting else ()


@frozen
class RecordingHook:
    """The hook that records hits: a probe's only one, or the end, which first takes the start saved under `key`."""

    key: tuple[Node, ...]
    uses_latency: bool
    filter: tuple[Clause, ...]
    labels: tuple[Column, ...]
    metrics: tuple[Metric, ...]
    event: tuple[Column, ...]
    # What a hit must pass before it counts as an end at all.
    when: tuple[Clause, ...] = ()
    profile: Profile | None = None
    # One hit in so many gets an event and a stack.
    sample: int = 1
    items: Items | None = None
    # With `split`: the arguments of the prelude's SPLIT_LATENCY.
    split: tuple[Word, ...] = ()

    @property
    def profile_labels(self) -> tuple[Column, ...]:
        return self.labels + self.metrics[0].own_labels

    def nodes(self) -> Iterator[Node]:
        """Every value that it reads."""
        yield from self.key
        yield from (subject.node for clause in (*self.when, *self.filter) for subject in clause)
        yield from (column.node for column in (*self.labels, *self.event))
        for metric in self.metrics:
            yield from (column.node for column in (*metric.own_labels, *metric.exemplar))
            if metric.amount:
                yield metric.amount.node
        if self.profile:
            yield from (column.node for column in self.profile.kernel)
            yield from filter(None, [self.profile.user])
        yield from self.items.nodes() if self.items else ()
        yield from self.split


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
    holding_off_id: int | None = None
    release: Release | None = None
    # With the source `request`, its start and its end are routines, which a parser calls.
    requests: RequestTarget | None = None
    # As in Site, for its first hook.
    guard: Word | None = None

    def parts(self) -> Iterator[Node]:
        """Every node of every value that its hooks read."""
        values = (value for hook in (self.start, self.recording, self.release) if hook for value in hook.nodes())
        return (part for value in values for part in value.walk())

    def tests(self) -> Iterator[tuple[Node, Test]]:
        """Each test, in filters and in conditions, with the value that it is made on."""
        clauses = (*(self.start.filter if self.start else ()), *self.when, *self.recording.filter)
        yield from ((subject.node, test) for clause in clauses for subject in clause for test in subject.tests)
        yield from ((part.subject, part.test) for part in self.parts() if isinstance(part, Holds))

    @property
    def when(self) -> tuple[Clause, ...]:
        """What a hit of its `until` must pass to be an end."""
        return (self.release or self.recording).when

    @property
    def names_cgroups(self) -> bool:
        return any(isinstance(part, KernfsNode) for part in self.parts())

    @property
    def knows_peers(self) -> bool:
        return any(isinstance(part, FarCgroup) for part in self.parts())

    @property
    def may_be_untyped(self) -> bool:
        return any(isinstance(part, Unambiguous) for part in self.parts())

    @property
    def saves_absent_values(self) -> bool:
        """Whether its start may save a value that is absent."""
        return self.start is not None and any(saved.node.may_be_absent for saved in self.start.saved)

    @property
    def compares_pods(self) -> bool:
        return any(isinstance(part, PodText) for part in self.parts())


def _has_key_string(key: Iterable[Node]) -> bool:
    return any(isinstance(node, KeyString) for part in key for node in part.walk())


def is_search(test: Test) -> bool:
    return isinstance(test, BytesTest) and test.can_search


def size_of(node: Node) -> int | None:
    """How many bytes a value has, or None if it is a word."""
    return node.size if isinstance(node, Bytes) else None


def has_any_length(node: Node) -> bool:
    """Whether it is a string in memory that may go on past the bytes that the node reads."""
    return isinstance(node, LoadString) and node.longest is None


def may_be_cut(node: Node) -> bool:
    """Whether it is a string whose copy has a mark if there was more of it."""
    if isinstance(node, ChoiceOfBytes):
        return may_be_cut(node.if_true) or may_be_cut(node.if_false)
    return has_any_length(node) or (isinstance(node, SavedBytes) and node.may_be_cut)
