"""The metrics that every probe has: its state, and the books of its hits and events."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeState
from perfbpfd.export.family import Family
from perfbpfd.language.columns import LabelSet

if TYPE_CHECKING:
    from perfbpfd.export.snapshot import ProbeStatus

# By a book's key in ProbeStatus.books: the end of its metric's name, and its help.
BOOKS = {
    "hits": ("hits_total", "Times that the hook ran; of two hooks, the first"),
    "recorded": ("recorded_total", "Hits that reached the probe's metric"),
    "filtered": ("filtered_total", "Hits that the filter turned away"),
    "pending": ("pending_calls", "Timed calls that have begun and not ended"),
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
# Label sets, their values, and the times at which they began.
_Samples = tuple[tuple[LabelSet, ...], Sequence[int], tuple[float, ...]]


def book_families(probes: Sequence[ProbeStatus]) -> Iterator[Family]:
    """One family per book, with a series for each probe that keeps it."""
    everyone, beginnings = tuple((probe.name,) for probe in probes), tuple(probe.began for probe in probes)

    def family(name: str, help_: str, labels: LabelSet, samples: _Samples) -> Family:
        type_ = "counter" if name.endswith("_total") else "gauge"
        series, values, began = samples
        return Family(f"perfbpfd_probe_{name}", type_, help_, ("probe", *labels), series, (values,), began=began)

    def of_probes(values: Sequence[int | None]) -> _Samples:
        """From a value for each probe, which is None if it has no such book."""
        is_kept = [value is not None for value in values]
        kept = [value for value in values if value is not None]
        return tuple(itertools.compress(everyone, is_kept)), kept, tuple(itertools.compress(beginnings, is_kept))

    def labelled(samples: Sequence[tuple[LabelSet, int, float]]) -> _Samples:
        series, values, began = zip(*samples, strict=True) if samples else ((), (), ())
        return series, values, began

    yield family("up", "1 while attached", (), of_probes([int(probe.state is ProbeState.ATTACHED) for probe in probes]))
    states = [((probe.name, str(probe.state), str(probe.reason)), 1, probe.began) for probe in probes]
    yield family("state", "1 for the probe's present state", ("state", "reason"), labelled(states))
    chosen = [((probe.name, target), 1, probe.began) for probe in probes for target in dict.fromkeys(probe.chosen)]
    yield family("target_info", "The target that `any` chose", ("target",), labelled(chosen))
    lost = [((probe.name, reason), n, probe.began) for probe in probes for reason, n in probe.lost.items()]
    yield family("lost_total", "Hits that could not be recorded", ("reason",), labelled(lost))
    for key, (name, help_) in BOOKS.items():
        yield family(name, help_, (), of_probes([probe.books.get(key) for probe in probes]))
