"""The Engine, as a Python program uses it."""

import os
import re
import signal
import threading
from dataclasses import replace
from unittest import mock

import pytest

import perfbpfd
from perfbpfd.compiling.compiler import plan
from perfbpfd.probes.config.load import load_text
from perfbpfd.reading.readers.arena import ArenaReader
from tests.support.daemon import ROOT, wait_for
from tests.support.workloads import run

CALLS = 'calls: {uprobe: "TARGET:call", labels: [comm, arg0]}'


def held():
    """This process's threads, descriptors and signal handlers."""
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)]
    return set(threading.enumerate()), sorted(os.listdir("/proc/self/fd")), handlers


def states(engine):
    return {probe.name: probe.state for probe in engine.snapshot().probes}


def test_it_counts_reloads_and_leaves_nothing_behind(configure, target, tmp_path):
    busy = 'busy: {uprobe: "TARGET:call", latency: , labels: [unit, ifname(arg0)], events: [cmdline, user]}'
    before = held()
    for _ in range(2):
        with perfbpfd.Engine() as engine:
            engine.apply(configure(CALLS))
            run(target, "count", 3, "name", "app", "count", 2)
            engine.apply(configure(f"{CALLS}\n{busy}").replace("stdout", str(tmp_path / "log")))
            run(target, "one", 1)
            snapshot = engine.snapshot()
        assert snapshot.value("perfbpfd_calls_total") == 6
        assert snapshot.value("perfbpfd_calls_total", comm="app") == 2
        assert snapshot.value("perfbpfd_calls_total", comm="target", arg0=1) == 2
        assert snapshot.value("perfbpfd_calls_total", comm="nobody") == 0
        assert snapshot.value("perfbpfd_busy_seconds_count") == 1
        assert held() == before
    assert len((tmp_path / "log").read_text().splitlines()) == 2


def test_two_engines_keep_apart(new_engine, configure, target):
    with new_engine() as first:
        first.apply(configure(CALLS))
        with new_engine() as second:
            run(target, "count", 3)
            second.apply(configure(CALLS))
            run(target, "count", 2)
            assert second.snapshot().value("perfbpfd_calls_total") == 2
        run(target, "count", 1)
        assert first.snapshot().value("perfbpfd_calls_total") == 6


def test_a_wrong_configuration_raises_and_changes_nothing(engine, configure, target):
    engine.apply(configure(CALLS))
    with pytest.raises(perfbpfd.ConfigError, match="did you mean labels"):
        engine.apply(configure(CALLS.replace("labels", "lables")))
    with pytest.raises(perfbpfd.ProbeError, match="no function gone"):
        engine.apply(configure('must: {uprobe: "TARGET:gone", required: true}'))
    run(target, "count", 3)
    assert engine.snapshot().value("perfbpfd_calls_total") == 3


def test_a_rename_fits_the_limit_on_sites(engine, configure, target, monkeypatch):
    monkeypatch.setattr(plan, "MAX_TOTAL_SITES", 3)
    probe = '{}: {{uprobe: ["TARGET:call", "TARGET:narrow"]}}\n'.format
    engine.apply(configure(probe("old") + probe("surplus")))
    assert states(engine) == {"old": "attached", "surplus": "failed"}
    engine.apply(configure(probe("new")))
    run(target, "count", 3)
    assert engine.snapshot().value("perfbpfd_new_total") == 3


def test_a_probe_that_attaches_late_gets_its_watchers(engine, configure, target):
    os.rename(target, f"{target}.away")
    engine.apply(configure('late: {uprobe: "TARGET:call", events: [arg0]}'))
    assert states(engine) == {"late": "waiting"}
    os.rename(f"{target}.away", target)
    wait_for(lambda: "uevents" in [thread.name for thread in threading.enumerate()], "the watcher of CPUs")
    assert states(engine) == {"late": "attached"}


def test_the_manuals_example_runs(target, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    example = example.replace("/usr/bin/app:handle", f"{target}:call")
    exec(example, {"run_the_workload": lambda: run(target, "name", "app", "count", 7)})
    assert capsys.readouterr().out == "7\n"


def test_a_probe_that_cannot_be_read_fails_alone_and_loses_nothing(engine, configure, target):
    engine.apply(configure(f'{CALLS}\nother: {{uprobe: "TARGET:call"}}'))
    run(target, "count", 3)
    real = ArenaReader.read

    def read(reader, *arguments):
        if reader.topics:
            raise MemoryError
        real(reader, *arguments)

    with mock.patch.object(ArenaReader, "read", read):
        assert states(engine) == {"calls": "failed", "other": "attached"}
        assert engine.snapshot().value("perfbpfd_other_total") == 3
    assert engine.snapshot().value("perfbpfd_calls_total") == 3


def test_a_bundled_probe_keeps_its_totals_when_a_release_changes_its_hook(new_engine, keeper, configure, target):
    def bundled_on(function):
        config = load_text(configure(f'bundled: {{uprobe: "TARGET:{function}", labels: {{n: arg0.as(int)}}}}'))
        return replace(config, probes=(replace(config.probes[0], overrides=frozenset()),))

    with new_engine(store=keeper.store()) as engine:
        engine.apply(bundled_on("call"))
        run(target, "one", 5, "narrow", 5)
    run(target, "one", 5)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(bundled_on("narrow"))
        run(target, "one", 5, "narrow", 5, "narrow", 6)
        assert [engine.snapshot().value("perfbpfd_bundled_total", n=n) for n in (5, 6)] == [3, 1]
    assert len(keeper.named("event-")) == 1


def test_starts_that_cannot_move_are_booked_as_lost(engine, configure, target):
    probe = 't: {{uprobe: "TARGET:begin", latency: {{key: arg0, until: {{uprobe: "TARGET:finish"}}, max_pending: {}}}}}'
    engine.apply(configure(probe.format(10)))
    run(target, "begin", 1, 0, "finish", 1, 0, "begin", 2, 0)
    engine.apply(configure(probe.format(100)))
    run(target, "finish", 2, 0)
    [status] = engine.snapshot().probes
    assert [status.books[book] for book in ("hits", "recorded", "pending", "unmatched_ends")] == [2, 1, 0, 1]
    assert status.lost["expired"] == 1
