"""The matrix's verdict on a probe's number. It must be able to fail."""

import pytest

from tests.support.counts import Between, Count, Verdict, judge
from tests.support.metrics import Metrics

THROTTLED = Between(1.3, 1.4)


def scrape(missed):
    """Of an attached probe that has lost nothing. `missed` is None where the kernel counts no skips."""
    samples = {'state{probe="p",state="attached",reason=""}': 1, 'missed_total{probe="p"}': missed}
    samples |= {'lost_total{probe="p"}': 0, 'pending_calls{probe="p"}': 0}
    return Metrics("".join(f"perfbpfd_probe_{name} {value}\n" for name, value in samples.items() if value is not None))


@pytest.mark.parametrize(
    ("count", "missed", "verdict"),
    [
        (Count(1800, 1800), None, Verdict.EXACT),
        (Count(1799, 1800), None, Verdict.WRONG),
        (Count(1799, 1800), 1, Verdict.BOOKED),
        (Count(1798, 1800), 1, Verdict.WRONG),
        (Count(900, 1800), 900, Verdict.WRONG),
        (Count(900, 1800, provokes_skips=True), 900, Verdict.BOOKED),
        (Count(900, 1800, provokes_skips=True, is_alone=True), 901, Verdict.WRONG),
        (Count(900, 1800, provokes_skips=True), None, Verdict.UNCOUNTED),
        (Count(1801, 1800, provokes_skips=True), None, Verdict.WRONG),
        (Count(1.25, THROTTLED, most_per_hit=0.1), 1, Verdict.BOOKED),
        (Count(1.15, THROTTLED, most_per_hit=0.1), 1, Verdict.WRONG),
        (Count(1.25, THROTTLED), 1, Verdict.WRONG),
        (Count(0.5, THROTTLED, most_per_hit=0.1), 100, Verdict.WRONG),
    ],
)
def test_a_shortfall_passes_only_as_far_as_skips_explain_it(count, missed, verdict):
    assert judge(count, scrape(missed), "p")[0] is verdict


@pytest.mark.parametrize("missed", [None, 1800])
@pytest.mark.parametrize(("shown", "true"), [(0, 1800), (None, 1800), (1, 1800), ({"a": 900}, {"a": 900, "b": 900})])
def test_a_probe_that_counts_next_to_nothing_is_wrong_on_any_kernel(shown, true, missed):
    assert judge(Count(shown, true, provokes_skips=True), scrape(missed), "p")[0] is Verdict.WRONG
