"""A part that the engine has never heard of gets a map, a metric, a place in the store and its share of max_memory."""

from dataclasses import replace
from unittest import mock

import pytest

from perfbpfd import ProbeError
from perfbpfd.compiling.front_ends import builder
from perfbpfd.kernel import bpf
from perfbpfd.reading.readers.base import MetricReader
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.parts.base import Part
from tests.support.daemon import wait_for

CALLS = 'calls: {uprobe: "TARGET:call"}'
PLACEHOLDER = 40


class WordReader(MetricReader):
    def __init__(self, words, totals):
        self.words, self.totals, self.topics = words, totals, set()

    def read(self, names, now):
        self.totals.ledger.columns[0][self.totals.row((), now)] = self.words[0]


class Sweeps(Part):
    """Counts its sweeps in a map of its own, and notes each other step of its life."""

    shapes = (MetricShape("perfbpfd_sweeps", "gauge", "Sweeps", (), width=1),)

    def __init__(self, steps, entries):
        self.maps = {PLACEHOLDER: bpf.MapSpec("pb_sweeps", bpf.MAP_ARRAY, 4, 8, entries, bpf.F_MMAPABLE)}
        self.steps = steps

    def open(self):
        self.steps.append("open")
        self.resources.callback(self.steps.append, "close")
        self.around.readers.append(
            WordReader(self.around.words(PLACEHOLDER), self.around.totals.metric(self.shapes[0]))
        )

    def tune(self, newer):
        self.steps.append("tune")

    def sweep(self):
        self.around.words(PLACEHOLDER)[0] += 1


def with_sweeps(steps, entries=1):
    build_generated = builder.build_generated

    def build_with_another_part(plan, code):
        build = build_generated(plan, code)
        return replace(build, parts=(*build.parts, Sweeps(steps, entries)))

    return mock.patch.object(builder, "build_generated", build_with_another_part)


def test_it_goes_through_the_life_cycle(engine, configure, clock):
    def sweeps():
        clock.jump(10)
        return engine.snapshot().value("perfbpfd_sweeps")

    steps = []
    with with_sweeps(steps):
        engine.apply(configure(CALLS))
        wait_for(lambda: sweeps() >= 2)
        engine.apply(configure(CALLS.replace("}", ", help: Another}")))
        assert sweeps() >= 2
        engine.apply(configure("{}"))
    assert steps == ["open", "tune", "tune", "close"]


def test_its_map_outlasts_a_restart(new_engine, keeper, configure, clock):
    def sweeps():
        return engine.snapshot().value("perfbpfd_sweeps")

    with with_sweeps([]):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure(CALLS))
            wait_for(lambda: clock.jump(10) or sweeps() >= 2)
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure(CALLS))
            assert sweeps() >= 2


def test_its_map_counts_against_max_memory(engine, configure):
    steps = []
    with with_sweeps(steps, entries=1 << 20), pytest.raises(ProbeError, match="it can take 8"):
        engine.apply(configure(CALLS.replace("}", ", required: true}"), "max_memory: 4MiB"))
    assert steps == []
