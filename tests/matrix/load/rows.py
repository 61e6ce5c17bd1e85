"""A row of the table: one figure of a probe's, the reference for it, and the verdict on the two."""

from dataclasses import dataclass

from tests.support.counts import Between, Count, Verdict, judge_by_books

TOLERANCE = 0.05


@dataclass(frozen=True)
class Seconds(Between):
    """A reference time. It equals any time within the tolerance."""

    measured: float


@dataclass(frozen=True)
class Row:
    """`ours` and `reference` are as the table prints them. `remark` tells how any verdict but `exact` came about."""

    probe: str
    figure: str
    ours: str
    reference: str
    source: str
    verdict: Verdict
    remark: str = ""


def seconds(reference):
    """A reference time, or several by their labels, with the tolerance that times have."""
    if isinstance(reference, dict):
        return {label: seconds(each) for label, each in reference.items()}
    return Seconds((1 - TOLERANCE) * reference, (1 + TOLERANCE) * reference, reference)


def between(low, high):
    """A reference count that is known only by its bounds."""
    return low if low == high else Between(low, high)


def _by_label(figure):
    return figure if isinstance(figure, dict) else {None: figure}


def _bounds(number):
    if isinstance(number, Seconds):
        return number.measured, number.measured
    return (number.low, number.high) if isinstance(number, Between) else (number, number)


def _printed(figure):
    """A figure's total over its labels."""
    bounds = [_bounds(number) for number in _by_label(figure).values()]
    low, high = sum(low for low, _ in bounds), sum(high for _, high in bounds)
    if isinstance(low, float):
        return f"{low:,.3f} s"
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _differences(ours, reference):
    """The labels under which two figures differ, each with both numbers."""
    ours, reference = _by_label(ours), _by_label(reference)
    pairs = {label: (ours.get(label, 0), reference.get(label, 0)) for label in ours | reference if label is not None}
    return [f"{label}: {_printed(mine)} of {_printed(true)}" for label, (mine, true) in pairs.items() if true != mine]


def compare(growth, probe, figure, ours, reference, source, *, most_per_hit=1, none_expected=False, also=()):
    """The row for a number, or for numbers by labels, which must then agree label by label.

    `growth` has the probe's books for the time of the load, and those of the probes in `also` that share in the figure.
    They excuse a shortfall of `most_per_hit` for each hit that they show as skipped or lost. Two zeros prove nothing,
    so a reference of 0 is wrong unless that is the point of the row.
    """
    if isinstance(reference, dict):
        labels = ours | reference
        ours, reference = ({label: each.get(label, 0) for label in labels} for each in (ours, reference))
    exact = _by_label(reference).items()
    bounded = {label: number if isinstance(number, Between) else Between(number, number) for label, number in exact}
    count = Count(_by_label(ours), bounded, most_per_hit=most_per_hit)
    lost, missed = growth.books(probe, *also)
    verdict = judge_by_books(count, lost, missed)
    remark = ""
    if verdict is not Verdict.EXACT:
        books = f"{lost} lost or pending, {'no count of' if missed is None else missed} missed"
        remark = "; ".join([books, *_differences(ours, reference)])
    if not none_expected and not any(number.high for number in bounded.values()):
        verdict, remark = Verdict.WRONG, "the load caused nothing to compare"
    return Row(probe, figure, _printed(ours), _printed(reference), source, verdict, remark)
