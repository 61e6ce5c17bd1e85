"""What a configuration asks for, before any kernel is consulted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

from perfbpfd.model.errors import Place
from perfbpfd.model.expr import Constant, Expr, Filter, is_late
from perfbpfd.model.text import digest

MAX_PROBES = 512
MAX_SITES = 512
MAX_TOTAL_SITES = 4096
OVERFLOW = "__overflow__"
DEFAULT_LISTEN = ("127.0.0.1", 19435)

NOWHERE = Place("")


@dataclass(frozen=True)
class Rule:
    """One line of a label's `map`: a value, the range from `low` to `high`, or a prefix ending in `*`."""

    low: Constant
    high: Constant | None
    text: str


@dataclass(frozen=True)
class Column:
    """A label, or a field of an event."""

    name: str
    value: Expr
    rules: tuple[Rule, ...] = ()
    default: str | None = None
    size: int | None = None
    place: Place = field(default=NOWHERE, repr=False, compare=False)


@dataclass(frozen=True)
class Targets:
    """Where to hook: all of `names`, or the first that works."""

    source: str
    names: tuple[str, ...]
    first: bool = False
    place: Place = field(default=NOWHERE, repr=False, compare=False)


@dataclass(frozen=True)
class End:
    """A hook and what is read there. A probe has one, or two with `until`."""

    targets: Targets
    filter: Filter = ()
    labels: tuple[Column, ...] = ()
    key: tuple[Expr, ...] = ()
    filter_place: Place = field(default=NOWHERE, repr=False, compare=False)

    def expressions(self) -> Iterator[Expr]:
        yield from (comparison.left for clause in self.filter for comparison in clause)
        yield from (column.value for column in self.labels)
        yield from self.key


@dataclass(frozen=True)
class MeasureSpec:
    kind: str = "count"
    value: Expr | None = None
    unit: str = ""
    # One of the kernel's units in the exported unit. Bounds are in the exported unit.
    factor: Fraction = Fraction(1)
    bounds: tuple[Fraction, ...] = ()
    place: Place = field(default=NOWHERE, repr=False, compare=False)


@dataclass(frozen=True)
class MapExport:
    """A map of a user's program, as a metric."""

    name: str
    map: str
    type: str
    labels: tuple[Column, ...] | None
    value: str
    bucket: str
    measure: MeasureSpec
    linear: bool
    help: str = field(default="", repr=False)
    place: Place = field(default=NOWHERE, repr=False, compare=False)


@dataclass(frozen=True)
class ProgramSpec:
    path: str = field(repr=False)
    text: str
    hooks: tuple[tuple[str, Targets], ...]
    metrics: tuple[MapExport, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class ProbeSpec:
    """Fields left out of the repr may change while the probe goes on counting."""

    name: str
    body: End | ProgramSpec
    until: End | None = None
    measure: MeasureSpec = MeasureSpec()
    events: tuple[Column, ...] = ()
    restart: str = "replace"
    max_series: int = 1024
    max_pending: int = 10240
    ring_pages: int = 64
    timeout: float | None = field(default=None, repr=False)
    help: str = field(default="", repr=False)
    expire: float | None = field(default=None, repr=False)
    max_rate: int | None = field(default=None, repr=False)
    required: bool = field(default=False, repr=False)
    hot: bool = field(default=False, repr=False)
    place: Place = field(default=NOWHERE, repr=False, compare=False)

    @property
    def identity(self) -> str:
        return digest(self)

    @property
    def ends(self) -> tuple[End, ...]:
        return tuple(end for end in (self.body, self.until) if isinstance(end, End))

    @property
    def labels(self) -> tuple[Column, ...]:
        return tuple(column for end in self.ends for column in end.labels)

    @property
    def targets(self) -> tuple[Targets, ...]:
        if isinstance(self.body, ProgramSpec):
            return tuple(targets for _, targets in self.body.hooks)
        return tuple(end.targets for end in self.ends)

    @property
    def hook(self) -> str:
        """Its targets, in a few words."""
        texts = (f"{each.source} {(' or ' if each.first else ', ').join(each.names)}" for each in self.targets)
        text = (" until " if self.until else "; ").join(texts)
        return text if len(text) <= 200 else text[:197] + "..."

    def expressions(self) -> Iterator[Expr]:
        for end in self.ends:
            yield from end.expressions()
        yield from (column.value for column in self.events)
        if self.measure.value:
            yield self.measure.value

    @property
    def needs_end(self) -> bool:
        return self.until is not None or any(map(is_late, self.expressions()))


@dataclass(frozen=True)
class WebSpec:
    """Prometheus's web configuration file."""

    cert_file: str = ""
    key_file: str = ""
    client_ca_file: str = ""
    client_auth: str = "NoClientCert"
    client_sans: tuple[str, ...] = ()
    min_version: str = "TLS12"
    max_version: str = "TLS13"
    users: tuple[tuple[str, str], ...] = ()
    headers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Config:
    probes: tuple[ProbeSpec, ...] = ()
    listen: tuple[str, int] = DEFAULT_LISTEN
    event_log: str = ""
    web: WebSpec = WebSpec()
    inventory: bool = True
    run_time: bool = False
