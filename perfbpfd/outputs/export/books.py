"""The metrics that every probe has: its state, and the books of its hits and events."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeState
from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language.columns import LabelSet

if TYPE_CHECKING:
    from perfbpfd.outputs.export.snapshot import ProbeStatus

# By a book's key in ProbeStatus.books: the end of its metric's name, and its help.
BOOKS = {
    "hits": ("hits_total", "Times that the hook ran; of two hooks, the first"),
    "recorded": ("recorded_total", "Hits that reached the probe's metric"),
    "filtered": ("filtered_total", "Hits that the filter turned away"),
    "pending": ("pending_calls", "Timed calls that have begun and not ended"),
    "oldest_pending_ns": ("oldest_pending_seconds", "The age of the oldest timed call that has not ended, or 0"),
    "replaced": ("replaced_total", "Outstanding starts that ended because another had their key; outside the books"),
    "unmatched_ends": ("unmatched_ends_total", "Ends that found no start; outside the books"),
    "missed": ("missed_total", "Hits for which the kernel did not run the program; outside the books"),
    "events_delivered": ("events_delivered_total", "Records read from the rings"),
    "events_lost": ("events_lost_total", "Records that did not fit the rings, or were in them at a restart"),
    "events_unwritten": (
        "events_unwritten_total",
        "Delivered records that a blocked or failing event log did not take",
    ),
    "events_uncertain": (
        "events_uncertain_total",
        "Unwritten records that may be in the log all the same, since a crash cut their write short",
    ),
    "series": ("series", "Label sets in use, in all of the probe's metrics together"),
    "overflow": ("overflow_total", "Recorded hits that went to the overflow series"),
    "labels_cut": ("labels_cut_total", "Values of labels that were longer than their size"),
    "map_bytes": ("map_bytes", "Kernel memory of the probe's maps and rings"),
}


def book_families(probes: Sequence[ProbeStatus]) -> Iterator[Family]:
    """One family per book, with a series for each probe that keeps it."""
    began = {probe.name: probe.began for probe in probes}

    def family(name: str, help_: str, labels: LabelSet, samples: Mapping[LabelSet, int]) -> Family:
        return Family(
            name=f"perfbpfd_probe_{name}",
            type="counter" if name.endswith("_total") else "gauge",
            help=help_,
            labels=("probe", *labels),
            series=tuple(samples),
            columns=(tuple(samples.values()),),
            began=tuple(began[series[0]] for series in samples),
        )

    up: dict[LabelSet, int] = {(probe.name,): int(probe.state is ProbeState.ATTACHED) for probe in probes}
    yield family("up", "1 while attached", (), up)
    states: dict[LabelSet, int] = {(probe.name, str(probe.state), str(probe.reason)): 1 for probe in probes}
    yield family("state", "1 for the probe's present state", ("state", "reason"), states)
    chosen: dict[LabelSet, int] = {(probe.name, target): 1 for probe in probes for target in probe.chosen}
    yield family("target_info", "The target that `any` chose", ("target",), chosen)
    lost: dict[LabelSet, int] = {(probe.name, reason): n for probe in probes for reason, n in probe.lost.items()}
    yield family("lost_total", "Hits that could not be recorded", ("reason",), lost)
    gaps: dict[LabelSet, int] = {(probe.name, reason): n for probe in probes for reason, n in probe.gaps.items()}
    yield family("gaps_total", "Occasions on which hits may have passed unseen", ("reason",), gaps)
    detached: dict[LabelSet, int] = {
        (probe.name,): round(probe.detached_seconds * 1000) for probe in probes if probe.gaps
    }
    in_milliseconds = family("detached_seconds_total", "Time without hooks, since it first attached", (), detached)
    yield replace(in_milliseconds, factor=Fraction(1, 1000))
    for key, (name, help_) in BOOKS.items():
        book = family(name, help_, (), {(probe.name,): probe.books[key] for probe in probes if key in probe.books})
        yield replace(book, factor=Fraction(1, 10**9)) if key.endswith("_ns") else book
