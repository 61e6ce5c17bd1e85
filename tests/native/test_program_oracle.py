"""A small part of `make test-programs`: the distribution's bash. Its oracle must also notice what is wrong."""

import os

import pytest

from tests.programs import reference as reference_module
from tests.programs import report
from tests.programs.catalog import PROGRAMS
from tests.programs.comparison import Comparison, Kind
from tests.programs.oracle import staged
from tests.programs.probing import Mode, Prober

BASH = PROGRAMS["bash"]


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    with staged(BASH, tmp_path_factory.mktemp("counts")) as stage_and_reference:
        yield stage_and_reference


def test_each_function_that_bash_calls_is_counted_and_timed_exactly(bash):
    stage, reference = bash
    probers = {mode: Prober(stage, reference.functions, mode, os.environ["CACHE_DIRECTORY"]) for mode in Mode}
    verdicts = {mode: Comparison(BASH, reference, prober).verdicts for mode, prober in probers.items()}
    numbers = report.tally(verdicts)
    assert (numbers["wrong"], numbers["harmed"]) == (0, 0), report.listing(verdicts)
    assert numbers["compared"] > 0.95 * numbers["functions"] > 300
    # Many of its functions end by jumping into libc, as to `free`, and cannot be timed.
    assert numbers["also timed"] > 0.75 * numbers["functions"]


class FaultyProber(Prober):
    """As if perfbpfd counted one call too many of the first function, and its probe on the last killed the program."""

    def run(self, groups):
        outcome, readings = super().run(groups)
        miscounted, *_, harmful = self.plans
        for index, group in enumerate(groups):
            if miscounted in group:
                readings[index].recorded[miscounted] += 1
                readings[index] = readings[index]._replace(hits=readings[index].hits + 1)
            if harmful in group:
                outcome = outcome._replace(status=-11)
        return outcome, readings


def test_the_oracle_names_the_function_that_is_miscounted_and_the_one_that_harms(bash, monkeypatch):
    monkeypatch.setattr(reference_module, "_RECOUNT_SECONDS", 0)
    stage, reference = bash
    functions = reference.functions[:3]
    prober = FaultyProber(stage, functions, Mode.COUNTED, os.environ["CACHE_DIRECTORY"])
    verdicts = Comparison(BASH, reference, prober).verdicts
    assert [verdicts[function].kind for function in functions] == [Kind.WRONG, Kind.RIGHT, Kind.HARMED]
