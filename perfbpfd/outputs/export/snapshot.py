"""What an Engine knew at one moment. It never changes once it is made, so any thread may read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field

from perfbpfd.base.errors import ProbeState, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.export.books import book_families
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.verdict import COMPLETE, what_is_missing


@frozen
class ProbeStatus:
    """One probe: its state, its books and its metrics."""

    name: str
    help: str
    hook: str
    state: ProbeState
    reason: Reason
    # Why it is not attached, for people.
    cause: str
    warnings: tuple[str, ...] = ()
    # The targets that `any` settled on.
    chosen: tuple[str, ...] = ()
    # By the keys of books.BOOKS. What cannot be known is left out.
    books: Mapping[str, int] = field(default_factory=dict)
    # Lost hits, by reason.
    lost: Mapping[str, int] = field(default_factory=dict)
    families: tuple[Family, ...] = ()
    has_profile: bool = False
    # The Unix time at which its books began from 0, or 0 if that is not known.
    began: float = 0.0
    # How the kprobes or uprobes of its globs are attached.
    paths: tuple[str, ...] = ()
    # The occasions on which hits may have passed unseen, by reason, and the time without hooks. `gaps` is empty
    # until it has first attached.
    gaps: Mapping[str, int] = field(default_factory=dict)
    detached_seconds: float = 0.0
    # Why frames of its profile have no names, each as "word: reason".
    profile_notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """`complete`, or what its numbers lack and why."""
        return "; ".join(what_is_missing(self)) or COMPLETE


@frozen
class Snapshot:
    """Every probe, and in `families` the metrics that belong to none."""

    # In monotonic seconds.
    time: float
    # Every probe of the first configuration has been tried.
    ready: bool
    probes: tuple[ProbeStatus, ...]
    families: tuple[Family, ...]

    def all_families(self) -> Iterator[Family]:
        """Every metric, in the order of a scrape."""
        for probe in self.probes:
            yield from probe.families
        yield from book_families(self.probes)
        yield from self.families

    def value(self, name: str, /, **labels: object) -> float:
        """The sum of the series that have this name and these labels, as a scrape would show them; 0 if none has.

        A histogram goes by its name with `_count`, `_sum` or `_bucket`.
        """
        return sum(family.total(name, labels) for family in self.all_families())
