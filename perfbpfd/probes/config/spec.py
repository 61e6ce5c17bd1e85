"""What a configuration asks for, before any kernel is consulted. Everything here is frozen.

Two specs are equal if they ask for the same thing, wherever they stand in a file. Whether two probes
may share their totals is another question, which state/identity.py answers.
"""

from __future__ import annotations

import functools
import mmap
from collections.abc import Iterator
from dataclasses import field, replace
from typing import TYPE_CHECKING

from perfbpfd.base.errors import NOWHERE, Place
from perfbpfd.base.frozen import frozen
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.probes.language.syntax import Argument, Constant, Expr, Filter, Term, is_late, sides, walk
from perfbpfd.probes.measures.spec import OUTSTANDING, MeasureSpec
from perfbpfd.probes.sources import sources

if TYPE_CHECKING:
    from perfbpfd.probes.ebpf_exporter.spec import ExporterSpec

MAX_PROBES = 512
DEFAULT_MAX_PENDING = 10240
DEFAULT_MAX_OUTSTANDING = 1 << 18
MAX_TOTAL_SITES = 4096
THE_PROGRAM = "program"
DEFAULT_LISTEN = ("127.0.0.1", 19435)
# Each CPU's ring, without `ring_pages`. ebpf_exporter loses no record of a short burst, so its files get more.
_RING_BYTES, _EXPORTER_RING_BYTES = 256 << 10, 1 << 20

_LONGEST_HOOK_TEXT = 200


@frozen
class Rule:
    """One line of a label's `map`: a value, the range from `low` to `high`, or a prefix ending in `*`."""

    low: Constant
    high: Constant | None
    text: str


@frozen
class Column:
    """A label, or a field of an event."""

    name: str
    value: Expr
    rules: tuple[Rule, ...] = ()
    default: str | None = None
    size: int | None = None
    place: Place = field(default=NOWHERE, compare=False)


@frozen
class Targets:
    """A source and where to hook it: at all of `names`, or with `first` (`any` in YAML) at the first that works."""

    source: str
    names: tuple[str, ...]
    first: bool = False
    place: Place = field(default=NOWHERE, compare=False)

    def __str__(self) -> str:
        return f"{self.source} {(' or ' if self.first else ', ').join(self.names)}"


@frozen
class HookSpec:
    """Where to hook and what to read there. A probe has one, and a second with `until`.

    With `alternatives` (the option `any`), the hook is the first of those that works. Each is complete in itself.
    The hook's own fields are then the first one's targets and labels, and the filter and key that they all share.
    """

    targets: Targets
    filter: Filter = ()
    labels: tuple[Column, ...] = ()
    key: tuple[Expr, ...] = ()
    filter_place: Place = field(default=NOWHERE, compare=False)
    alternatives: tuple[HookSpec, ...] = ()
    # Only in `until`: which of its hits are ends, and the fields that it adds to the probe's events.
    when: Filter = ()
    events: tuple[Column, ...] = ()
    when_place: Place = field(default=NOWHERE, compare=False)
    # Only in an alternative: names that it uses, and that only some kernels have.
    other_kernels: tuple[str, ...] = ()

    @property
    def all_targets(self) -> tuple[Targets, ...]:
        """Its targets, or those of each alternative."""
        return tuple(hook.targets for hook in self.alternatives or (self,))

    def expressions(self) -> Iterator[Expr]:
        yield from sides((*self.filter, *self.when))
        yield from (column.value for column in (*self.labels, *self.events))
        yield from self.key


@frozen
class MetricSpec:
    """One metric of a probe. Its labels are the probe's, followed by its own.

    `name` is added to the probe's name in the metric's; it may be empty, as for a probe's only metric.
    """

    measure: MeasureSpec = field(default_factory=MeasureSpec)
    name: str = ""
    labels: tuple[Column, ...] = ()
    help: str = ""
    # What to keep of the latest hit of each bucket.
    exemplar: tuple[Column, ...] = ()


@frozen
class ProfileSpec:
    """Which stacks a probe keeps, and how many."""

    has_user: bool
    has_kernel: bool
    max_stacks: int
    place: Place = field(default=NOWHERE, compare=False)


@frozen
class SumExport:
    """Where a program keeps the sum of a histogram: in the field or table of this name, or else in this slot."""

    name: str = ""
    slot: int | None = None


@frozen
class MapExport:
    """A map of a user's program, and how to export it as a metric."""

    name: str
    map: str
    type: str
    # None stands for every field of the key.
    labels: tuple[Column, ...] | None
    value: str
    bucket: str
    measure: MeasureSpec
    linear: bool
    help: str = ""
    place: Place = field(default=NOWHERE, compare=False)
    # Its slots are logarithms that were rounded down, which is one less than bcc's.
    rounds_down: bool = False
    sum: SumExport | None = None

    @property
    def first_slot(self) -> int:
        """The slot of a histogram's first bucket. bpf_log2l() has no use for slot 0."""
        return 0 if self.linear or self.rounds_down else 1


@frozen
class ObjectConstant:
    """The value for one of an object's constants, as it was written."""

    name: str
    value: str | tuple[str, ...]
    place: Place = field(default=NOWHERE, compare=False)


@frozen
class ObjectSpec:
    """A compiled object, and the options that only such a program has."""

    content: bytes = field(repr=False, compare=False)
    sha256: str
    # Each program, with the name of its section.
    sections: tuple[tuple[str, str], ...] = ()
    licence: bytes = b""
    constants: tuple[ObjectConstant, ...] = ()
    # Outputs, each with the name of its records' struct.
    record_types: tuple[tuple[str, str], ...] = ()
    # The programs that run once, when the others have been attached.
    starters: tuple[str, ...] = ()
    # The programs that have no hook, each with a warning that says why.
    unattached: tuple[tuple[str, str], ...] = ()
    # If it can run on no host: the message and the hints.
    fault: tuple[str, ...] = ()


@frozen
class ProgramSpec:
    """A user's own program: its C for bcc or else its object, the hook of each function, and what to read from it."""

    path: str
    text: str
    hooks: tuple[tuple[str, Targets], ...]
    metrics: tuple[MapExport, ...]
    outputs: tuple[str, ...]
    # The texts of the user's own files that it includes, directly or not.
    headers: tuple[str, ...] = ()
    object: ObjectSpec | None = None
    # For an object of ebpf_exporter's, the file that says what to read from it.
    exporter: ExporterSpec | None = None


@frozen
class Only:
    """The processes that get a probe's breakpoints. `kind` is unit, cgroup or pid."""

    kind: str
    value: str

    def __str__(self) -> str:
        return f"{self.kind} {self.value}"


@frozen
class Outermost:
    """Only the outermost of nested calls is recorded. With `per`, calls nest only if that value is the same in both."""

    per: Expr | None = None
    place: Place = field(default=NOWHERE, compare=False)


@frozen
class ProbeSpec:
    """One probe. docs/configuration.md describes each option."""

    name: str
    body: HookSpec | ProgramSpec
    # The hook that ends a timed call.
    until: HookSpec | None = None
    # Not used by a user's program, whose metrics are in its body.
    metrics: tuple[MetricSpec, ...] = (MetricSpec(),)
    events: tuple[Column, ...] = ()
    restart: str = "replace"
    after_skip: str = "lose"
    max_series: int = 1024
    max_pending: int = DEFAULT_MAX_PENDING
    # None if the configuration gives none. `pages_per_ring` is the size in either case.
    ring_pages: int | None = None
    timeout: float | None = None
    help: str = ""
    expire: float | None = None
    max_rate: int | None = None
    required: bool = False
    hot: bool = False
    only: Only | None = None
    outermost: Outermost | None = None
    # For all its functions, or for those that are named.
    unsafe_returns: bool | tuple[str, ...] = False
    multi_links: bool = True
    profile: ProfileSpec | None = None
    sample: int = 1
    # With `from: return`: the clock starts when the probe's own function returns.
    from_return: bool = False
    # With `outstanding`: the hook of its `until`, the key of an item that each hit ends, and the room for items.
    release: HookSpec | None = None
    replaces: tuple[Expr, ...] = ()
    max_outstanding: int = DEFAULT_MAX_OUTSTANDING
    needs_only: bool = False
    # The functions through which nothing unwinds. They get a return probe, which costs less than the safe ways.
    never_unwind: tuple[str, ...] = ()
    # As FILES:FUNCTION, those that would do the work of its targets unseen. FILES is THE_PROGRAM, or a glob of names.
    gap_if_present: tuple[str, ...] = ()
    # For a bundled probe, the options that the user's file replaces or removes. None for any other probe.
    overrides: frozenset[str] | None = None
    place: Place = field(default=NOWHERE, compare=False)

    @property
    def hooks(self) -> tuple[HookSpec, ...]:
        """The probe's own hook, then that of `until` in either measure. A user's program has neither."""
        return tuple(hook for hook in (self.body, self.until, self.release) if isinstance(hook, HookSpec))

    @property
    def exporter(self) -> ExporterSpec | None:
        return self.body.exporter if isinstance(self.body, ProgramSpec) else None

    @property
    def pages_per_ring(self) -> int:
        """The pages of each CPU's ring for events. By default they make the same bytes with any size of page."""
        return self.ring_pages or (_EXPORTER_RING_BYTES if self.exporter else _RING_BYTES) // mmap.PAGESIZE

    @property
    def labels(self) -> tuple[Column, ...]:
        """The labels that all of its metrics have."""
        return tuple(column for hook in self.hooks for column in hook.labels)

    @property
    def event_fields(self) -> tuple[Column, ...]:
        """The fields of its events: its own, and then those of `until`."""
        return self.events + (self.until.events if self.until else ())

    @property
    def targets(self) -> tuple[Targets, ...]:
        """Everywhere that it may hook."""
        if isinstance(self.body, ProgramSpec):
            return tuple(targets for _, targets in self.body.hooks)
        return tuple(targets for hook in self.hooks for targets in hook.all_targets)

    @functools.cached_property
    def hook_text(self) -> str:
        """Its targets in a few words, for people."""
        if isinstance(self.body, ProgramSpec):
            text = "; ".join(map(str, self.targets))
        else:
            text = " until ".join(" or ".join(dict.fromkeys(map(str, hook.all_targets))) for hook in self.hooks)
        return text if len(text) <= _LONGEST_HOOK_TEXT else text[: _LONGEST_HOOK_TEXT - 3] + "..."

    def expressions(self) -> Iterator[Expr]:
        for hook in self.hooks:
            yield from hook.expressions()
        yield from self.replaces
        if self.outermost and self.outermost.per:
            yield self.outermost.per
        yield from (column.value for column in self.events)
        for metric in self.metrics:
            yield from (column.value for column in (*metric.labels, *metric.exemplar))
            if metric.measure.value:
                yield metric.measure.value

    def parts(self) -> list[Expr]:
        """Each of its expressions, and every part of those."""
        return [part for expr in self.expressions() for part in walk(expr)]

    def terms_of(self, hook: HookSpec) -> set[str]:
        """The terms that stand inside `until` if that is the hook, or else outside it. `args.NAME` is "args"."""
        written = replace(self, until=None, release=None) if hook is self.body else hook
        parts = [part for expr in written.expressions() for part in walk(expr)]
        names = {part.name for part in parts if isinstance(part, Term)}
        return names | {"args"} if any(isinstance(part, Argument) for part in parts) else names

    @property
    def may_end_elsewhere(self) -> bool:
        """Whether the end of a hit may be in another thread than its start."""
        keys = (each.key for hook in self.hooks for each in (hook, *hook.alternatives))
        return self.follows_requests or (self.until is not None and any(keys))

    @property
    def follows_requests(self) -> bool:
        """Whether its source finds the start and the end of each hit by itself, as `request` does."""
        return isinstance(self.body, HookSpec) and sources()[self.body.targets.source].pairs_by_itself

    @property
    def outstanding(self) -> MetricSpec | None:
        """Its metric with that measure, if it has one."""
        return next((metric for metric in self.metrics if metric.measure.kind == OUTSTANDING), None)

    @property
    def profiled(self) -> MetricSpec:
        """The metric whose labels and weights its profile has."""
        return self.outstanding or self.metrics[0]

    @property
    def needs_end(self) -> bool:
        """Whether a hit is recorded only at a second hook: that of `until`, or the return."""
        if self.release:
            return replace(self, release=None).needs_end
        has_end = self.until is not None or self.outermost is not None or self.follows_requests
        return has_end or any(map(is_late, self.expressions()))


@frozen
class Config:
    """A whole configuration."""

    probes: tuple[ProbeSpec, ...] = ()
    listen: tuple[str, int] = DEFAULT_LISTEN
    event_log: str = ""
    web: WebSpec = field(default_factory=WebSpec)
    inventory: bool = True
    run_time: bool = False
    # In bytes. None stands for a share of what the host has.
    max_memory: int | None = None
