"""A probe's number beside the true one, and the verdict on the two."""

import enum
import math
from dataclasses import dataclass

# The least share of the true number that a probe must show, whatever excuse the kernel or its books have for the rest.
FLOOR, FLOOR_IF_PROVOKED = 0.8, 0.1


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
    # If the numbers are sums with bounds: the most that one hit adds.
    most_per_hit: float | None = None


class Verdict(str, enum.Enum):
    EXACT = "exact"
    # Short, by no more than its books and perfbpfd_probe_missed_total show.
    BOOKED = "booked"
    # Short, at a hook whose skips this kernel does not count.
    UNCOUNTED = "uncounted"
    REFUSED = "refused"
    WRONG = "WRONG"


def _hits_lacking(shown, true, most_per_hit):
    """The fewest hits that would make a number up to the true one, or None if no number of them would."""
    if isinstance(true, Between) and most_per_hit and shown <= true.high:
        return math.ceil(max(true.low - shown, 0) / most_per_hit)
    if isinstance(shown, int) and isinstance(true, int) and shown <= true:
        return true - shown
    return None


def _pairs(count):
    """Each shown number with the true one."""
    shown, true = (each if isinstance(each, dict) else {None: each or 0} for each in (count.shown, count.true))
    return [(shown.get(key, 0), true.get(key, 0)) for key in shown.keys() | true.keys()]


def _shortfall(count):
    """By how many hits the shown numbers are too low in all, or None if any is too high or is no count."""
    lacking = [_hits_lacking(shown, true, count.most_per_hit) for shown, true in _pairs(count)]
    return None if None in lacking else sum(lacking)


def _is_below_floor(count):
    floor = FLOOR_IF_PROVOKED if count.provokes_skips else FLOOR
    return any(shown < floor * (true.low if isinstance(true, Between) else true) for shown, true in _pairs(count))


def judge_by_books(count, lost, missed):
    """The verdict, given the hits that are lost or pending, and those skipped: None if nothing counts them."""
    short = 0 if count.true == count.shown else _shortfall(count)
    if short is None or (count.is_alone and missed is not None and short != lost + missed):
        return Verdict.WRONG
    if short == 0:
        return Verdict.EXACT
    if _is_below_floor(count):
        return Verdict.WRONG
    if short <= lost + (missed or 0):
        return Verdict.BOOKED
    return Verdict.UNCOUNTED if missed is None and count.provokes_skips else Verdict.WRONG


def judge(count, metrics, probe):
    """The verdict and a few words on it, by a scrape of the daemon that runs the probe."""
    state, reason = metrics.state(probe)
    if state != "attached":
        return Verdict.REFUSED, reason
    missed = metrics.value("probe_missed_total", probe=probe)
    lost = metrics.value("probe_lost_total", probe=probe) + metrics.value("probe_pending_calls", probe=probe)
    verdict = judge_by_books(count, lost, missed)
    told = (
        f"{count.shown} of {count.true}; {lost} lost or pending, {'no count of' if missed is None else missed} missed"
    )
    return verdict, "" if verdict is Verdict.EXACT else told
