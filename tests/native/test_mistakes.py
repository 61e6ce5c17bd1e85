"""A mistake in the configuration costs a running probe neither its hits nor its totals."""

import os
import threading

import pytest

from perfbpfd import FailedAfterChange, ProbeError
from tests.support.daemon import wait_for
from tests.support.workloads import paused, run

CALLS = 'calls: {uprobe: "TARGET:call", labels: [arg1], max_series: 1024}'
OTHER = 'other: {uprobe: "TARGET:narrow"}'
TOP = "max_memory: 8MiB"
UNSAFE_C = "int f(struct pt_regs *ctx) { return *(volatile int *)((char *)ctx + 4096); }"


def total(engine):
    return engine.snapshot().value("perfbpfd_calls_total")


def states(engine):
    return {probe.name: probe.state for probe in engine.snapshot().probes}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (":call", ":cal", "absent"),
        (":call", ".gone:call", "binary"),
        ("1024", "100000", "limit"),
        ("8MiB", "64KiB", "limit"),
        ("[arg1]", "[task.tgdi]", "mismatch"),
    ],
)
def test_a_new_version_that_cannot_attach_is_refused_whole(engine, configure, target, old, new, reason):
    engine.apply(configure(f"{CALLS}\ngone: {{uprobe: 'TARGET:nap'}}", TOP))
    run(target, "count", 3)
    edited = configure(f"{OTHER}\n{CALLS}", TOP).replace(old, new)
    with pytest.raises(ProbeError) as refusal:
        engine.apply(edited)
    assert (refusal.value.reason, isinstance(refusal.value, FailedAfterChange)) == (reason, False)
    assert states(engine) == {"calls": "attached", "gone": "attached"}
    run(target, "count", 4)
    assert total(engine) == 7
    assert {probe.verdict for probe in engine.snapshot().probes} == {"complete"}


def test_so_is_one_that_only_the_verifier_refuses(engine, configure, target, tmp_path):
    (tmp_path / "unsafe.c").write_text(UNSAFE_C)
    engine.apply(configure(CALLS))
    run(target, "count", 3)
    program = f'calls: {{program: {{file: {tmp_path}/unsafe.c, attach: {{f: {{uprobe: "TARGET:call"}}}}}}}}'
    with pytest.raises(ProbeError, match="the verifier refuses"):
        engine.apply(configure(f"{OTHER}\n{program}"))
    run(target, "count", 4)
    assert (states(engine), total(engine)) == ({"calls": "attached"}, 7)


@pytest.mark.parametrize("scope", ["pid: 4194000", "unit: misspelt.service"])
def test_so_is_a_new_scope_that_has_no_process(engine, configure, target, scope):
    with paused(target, "wait", "count", 3) as child:
        engine.apply(configure(CALLS.replace("}", f", only: {{pid: {child.pid}}}}}")))
        with pytest.raises(ProbeError, match="no process is in its new scope"):
            engine.apply(configure(CALLS.replace("}", f", only: {{{scope}}}}}")))
    assert total(engine) == 3


def test_a_probe_that_waits_gets_its_totals_back_when_the_edit_is_undone(engine, configure, target):
    engine.apply(configure(CALLS))
    run(target, "count", 3)
    os.rename(target, f"{target}.away")
    engine.apply(configure(CALLS))
    engine.apply(configure(CALLS.replace(":call", ":cal")))
    assert engine.snapshot().probes[0].books == {}
    os.rename(f"{target}.away", target)
    engine.apply(configure(CALLS))
    run(target, "count", 4)
    assert total(engine) == 7


@pytest.mark.parametrize(("old", "new"), [(":call", ":cal"), (":call", ".gone:call"), ("1024", "100000")])
def test_a_restart_into_a_wrong_probe_leaves_it_counting(new_engine, keeper, configure, target, old, new):
    good = configure(f"{CALLS}\n{OTHER}", TOP)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(good)
        run(target, "count", 3)
    for _ in range(2):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(good.replace(old, new))
            run(target, "count", 4)
            calls, other = engine.snapshot().probes
            assert (calls.books, "goes on counting" in calls.cause, other.state) == ({}, True, "attached")
    with new_engine(store=keeper.store()) as engine:
        engine.apply(good.replace(old, new))
        engine.apply(good)
        assert (total(engine), engine.snapshot().probes[0].verdict) == (11, "complete")


def test_the_maps_of_a_probe_that_waits_count_against_max_memory(engine, configure, target):
    probe = '{}: {{uprobe: "{}:call", labels: [arg0], max_series: {}}}\n'.format
    other = f"{target}.other"
    os.link(target, other)
    engine.apply(configure(probe("first", other, 24000), TOP))
    os.unlink(other)
    engine.apply(configure(probe("first", other, 24000) + probe("second", target, 24000), TOP))
    assert [each.reason for each in engine.snapshot().probes] == ["binary", "limit"]


def test_one_probe_may_grow_by_what_another_gives_up(engine, configure):
    probes = 'a: {{uprobe: "TARGET:call", labels: [arg0], max_series: {}}}\n'.format
    for first, second in (10, 24000), (24000, 10):
        engine.apply(configure(probes(first) + probes(second).replace("a:", "b:"), TOP))
        assert states(engine) == {"a": "attached", "b": "attached"}


def test_an_empty_log_in_a_journal_is_damage(new_engine, keeper, configure, target):
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configure(CALLS))
    keeper.catch_up()
    [journal] = (keeper.stored[name] for name in keeper.named("journal"))
    # The header then says that the log ends where it begins.
    os.pwrite(journal, os.pread(journal, 8, 16), 24)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configure(CALLS))
        run(target, "count", 2)
        assert total(engine) == 2


def test_a_watcher_ends_with_the_last_probe_that_needs_it(engine, configure, target):
    def watchers():
        return {"programs", "interfaces"}.intersection(thread.name for thread in threading.enumerate())

    with paused(target, "wait") as child:
        engine.apply(configure(f'calls: {{uprobe: "TARGET:call", labels: [ifname(arg0)], only: {{pid: {child.pid}}}}}'))
        wait_for(lambda: len(watchers()) == 2)
        engine.apply(configure(CALLS))
        wait_for(lambda: watchers() == {"programs"})
        engine.apply(configure("{}"))
        wait_for(lambda: not watchers())
