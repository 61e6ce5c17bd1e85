"""A verdict on each function of a program, from perfbpfd's numbers and the reference's."""

import enum
import zlib
from typing import NamedTuple

# Runs that may be spent on finding which functions' probes harm a program.
_MOST_SEARCH_RUNS = 30
_RETRIES_OF_RACES = 3


class Kind(enum.Enum):
    RIGHT = "right"
    # Its hits are right, and each call that was not recorded is in the books.
    BOOKED_LOSS = "booked loss"
    # The same, but some of those calls did return, so perfbpfd has overlooked a way out of the function.
    UNSEEN_RETURN = "unseen return"
    UNSTEADY = "unsteady"
    # perfbpfd takes it, but it is outside the program's sample.
    UNPROBED = "unprobed"
    REFUSED = "refused"
    WRONG = "wrong"
    HARMED = "harmed"


class Verdict(NamedTuple):
    kind: Kind
    detail: str = ""


def _halves(items):
    return [items[: len(items) // 2], items[len(items) // 2 :]]


class Comparison:
    """Runs a program under probes until `verdicts` has each of its functions.

    Only what a probe records is told by function; its hits and losses are totals. So where those leave a doubt, the
    functions run again in smaller groups, and at last alone.
    """

    def __init__(self, program, reference, prober):
        self._reference, self._prober = reference, prober
        self._search_runs = 0
        self._recounted = set()
        # For each function with a booked loss, how many of its calls were recorded.
        self._recorded = {}
        self.verdicts = {function: Verdict(Kind.REFUSED, why) for function, why in prober.refusals.items()}
        # A hash of the name draws the same sample each time, from all over the program.
        drawn = sorted(prober.plans, key=lambda function: zlib.crc32(function.name.encode()))
        left_out = drawn[program.sample_size :] if program.sample_size else []
        self.verdicts.update(dict.fromkeys(left_out, Verdict(Kind.UNPROBED)))
        self._settle([function for function in prober.plans if function not in self.verdicts])
        for _ in range(_RETRIES_OF_RACES if program.races else 0):
            self._retry_wrong()
        self._look_for_unseen_returns()

    def _settle(self, functions):
        groups = self._prober.into_probes(each for each in functions if self._reference.calls(each))
        groups += self._prober.into_probes(each for each in functions if not self._reference.calls(each))
        while groups:
            readings = [pair for run in self._prober.into_runs(groups) for pair in self._harmless_readings(run)]
            self._recount_disputed(readings)
            groups = [smaller for group, reading in readings for smaller in self._judge(group, reading) if smaller]

    def _retry_wrong(self):
        """Where threads race, a function is wrong only if it is so in every run. Otherwise it is not compared."""
        wrong = {function: verdict for function, verdict in self.verdicts.items() if verdict.kind is Kind.WRONG}
        self._settle(wrong)
        for function, earlier in wrong.items():
            if self.verdicts[function].kind in (Kind.RIGHT, Kind.BOOKED_LOSS):
                self.verdicts[function] = Verdict(Kind.UNSTEADY, f"only under probes: {earlier.detail}")

    def _look_for_unseen_returns(self):
        lossy = [function for function, verdict in self.verdicts.items() if verdict.kind is Kind.BOOKED_LOSS]
        for function, returned in (self._reference.returns(lossy) if lossy else {}).items():
            if returned > self._recorded[function]:
                detail = f"{self.verdicts[function].detail}; {returned} returned"
                self.verdicts[function] = Verdict(Kind.UNSEEN_RETURN, detail)

    def _harmless_readings(self, groups):
        """Each group with its Reading. Functions whose probes harm the program get their verdict, and are left out."""
        outcome, readings = self._prober.run(groups)
        if outcome == self._reference.outcome:
            return list(zip(groups, readings, strict=True))
        functions = [function for group in groups for function in group]
        harm = f"status {outcome.status}, and the output ends in {outcome.output[-120:]!r}"
        if len(functions) > 1 and self._search_runs < _MOST_SEARCH_RUNS:
            self._search_runs += 2
            halves = _halves(groups) if len(groups) > 1 else [[half] for half in _halves(functions)]
            harmless = [pair for half in halves for pair in self._harmless_readings(half)]
            if sum(len(group) for group, _ in harmless) < len(functions):
                return harmless
        detail = harm if len(functions) == 1 else f"among {len(functions)} functions that were probed together: {harm}"
        self.verdicts.update(dict.fromkeys(functions, Verdict(Kind.HARMED, detail)))
        return []

    def _adds_up(self, group, reading):
        """Whether the hits are the calls, and each call was recorded or is booked as lost."""
        calls = [self._reference.calls(function) for function in group]
        if None in calls:
            return False
        missing = [expected - reading.recorded[function] for function, expected in zip(group, calls, strict=True)]
        return reading.hits == sum(calls) and min(missing) >= 0 and sum(missing) == sum(reading.lost.values())

    def _recount_disputed(self, readings):
        """A dispute only makes the reference look again. A function is excused only if that contradicts itself."""
        disputed = {
            function
            for group, reading in readings
            if not reading.failure and not self._adds_up(group, reading)
            for function in group
            if len(group) == 1 or reading.recorded[function] != self._reference.calls(function)
        }
        self._reference.recount(disputed - self._recounted)
        self._recounted |= disputed

    def _judge(self, group, reading):
        """Gives the verdicts that a reading allows. Returns the groups that must run again."""
        if reading.failure:
            if len(group) > 1:
                return _halves(group)
            self.verdicts[group[0]] = Verdict(Kind.REFUSED, reading.failure)
            return []
        calls = {function: self._reference.calls(function) for function in group}
        steady = [function for function in group if calls[function]]
        self.verdicts.update({function: Verdict(Kind.UNSTEADY) for function in group if not calls[function]})
        differing = [function for function in steady if reading.recorded[function] != calls[function]]
        adds_up = self._adds_up(group, reading)
        recorded_each_hit = reading.hits == sum(reading.recorded.values()) and not reading.lost
        if not (adds_up or recorded_each_hit or len(group) == 1):
            others = [function for function in steady if function not in differing]
            is_progress = len(others) < len(group)
            return [[function] for function in differing] + ([others] if is_progress else _halves(others))
        for function in steady:
            numbers = f"{calls[function]} calls, {reading.recorded[function]} recorded"
            if len(group) == 1:
                numbers += f", {reading.hits} hits, lost: {reading.lost}"
            if function in differing:
                self._recorded[function] = reading.recorded[function]
                self.verdicts[function] = Verdict(Kind.BOOKED_LOSS if adds_up else Kind.WRONG, numbers)
            else:
                self.verdicts[function] = Verdict(Kind.RIGHT if adds_up or recorded_each_hit else Kind.WRONG, numbers)
        return []
