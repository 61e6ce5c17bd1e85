"""A probe's number beside the true one, and the verdict on the two."""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Between:
    """A true value that is known only so well. It equals any number within these bounds."""

    low: float
    high: float

    def __eq__(self, number):
        return number is not None and self.low <= number <= self.high


@dataclass(frozen=True)
class Count:
    """What a probe shows, and what the workload or the kernel says. Both are numbers, or numbers by labels."""

    shown: object
    true: object
    # The workload tries to make the kernel skip the probe.
    provokes_skips: bool = False
    # Nothing else passes the probe's only hook, so the skipped hits must make up the difference exactly.
    is_alone: bool = False


class Verdict(str, enum.Enum):
    EXACT = "exact"
    # Short, by no more than its books and perfbpfd_probe_missed_total show.
    BOOKED = "booked"
    # Short, at a hook whose skips this kernel does not count.
    UNCOUNTED = "uncounted"
    REFUSED = "refused"
    WRONG = "WRONG"


def _shortfall(count):
    """By how much the shown numbers are too low in all, or None if any is too high or is no count."""
    shown, true = (each if isinstance(each, dict) else {None: each or 0} for each in (count.shown, count.true))
    pairs = [(shown.get(key, 0), true.get(key, 0)) for key in shown.keys() | true.keys()]
    if all(isinstance(ours, int) and isinstance(theirs, int) and ours <= theirs for ours, theirs in pairs):
        return sum(theirs - ours for ours, theirs in pairs)
    return None


def judge(count, metrics, probe):
    """The verdict and a few words on it, by a scrape of the daemon that runs the probe."""
    state, reason = metrics.state(probe)
    if state != "attached":
        return Verdict.REFUSED, reason
    missed = metrics.value("probe_missed_total", probe=probe)
    lost = metrics.value("probe_lost_total", probe=probe) + metrics.value("probe_pending_calls", probe=probe)
    short = 0 if count.true == count.shown else _shortfall(count)
    told = (
        f"{count.shown} of {count.true}; {lost} lost or pending, {'no count of' if missed is None else missed} missed"
    )
    if short is None or (count.is_alone and missed is not None and short != lost + missed):
        return Verdict.WRONG, told
    if short == 0:
        return Verdict.EXACT, ""
    if short <= lost + (missed or 0):
        return Verdict.BOOKED, told
    return Verdict.UNCOUNTED if missed is None and count.provokes_skips else Verdict.WRONG, told
