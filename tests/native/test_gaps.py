"""Whenever hits may have passed unseen, a gap is counted and the verdict says so."""

import json
import os
import shutil
import signal

import pytest

from tests.support.daemon import wait_for
from tests.support.following import gaps
from tests.support.objects import object_from
from tests.support.workloads import paused, run

CALLS = 'calls: {uprobe: "TARGET:call"}'
RECORDS = """
MAP(calls_total, PERF_EVENT_ARRAY, __u32, __u32, 0);
SEC("uprobe/TARGET:call")
int BPF_KPROBE(on_call, __u32 n) { return bpf_perf_event_output(ctx, &calls_total, BPF_F_CURRENT_CPU, &n, 4); }
"""
EXPORTER_FILE = """
metrics:
  counters:
    - {name: calls_total, help: A, perf_event_array: true, labels: [{name: n, size: 4, decoders: [{name: uint}]}]}
"""


def detached(engine):
    return engine.snapshot().value("perfbpfd_probe_detached_seconds_total")


def verdict(engine):
    return engine.snapshot().probes[0].verdict


def test_reloads_and_restarts_that_keep_the_hooks_leave_none(new_engine, keeper, configure, clock):
    for labels in ("[arg0]", "[arg0], max_series: 5"):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure(CALLS.replace("}", f", labels: {labels}}}")))
            engine.apply(configure(CALLS.replace("}", ", labels: [arg0], max_series: 9}")))
            assert (gaps(engine), detached(engine), verdict(engine)) == ({}, 0, "complete")
        clock.jump(100)


def test_a_suspension_is_one_gap_and_outlasts_a_restart(new_engine, keeper, configure, target, clock):
    config = configure(CALLS.replace("}", ", max_rate: 10}"))

    def is_in_state(state):
        return engine.snapshot().probes[0].state == state

    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        with paused(target, "steady", 200):
            wait_for(lambda: is_in_state("suspended"))
        assert verdict(engine).startswith("not counting: suspended (max_rate); 1 gap while it was suspended")
        clock.jump(50)
        wait_for(lambda: is_in_state("attached"))
        seconds = detached(engine)
        assert 50 < seconds < 80
    clock.jump(100)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        assert (gaps(engine), detached(engine)) == ({"suspended": 1}, seconds)
        assert verdict(engine) == f"1 gap while it was suspended by max_rate; {seconds:.3f} s without hooks"


def test_a_restart_without_hooks_is_one_from_the_last_daemons_end(new_engine, keeper, configure, clock):
    # There is room for the arena and the journal, and for no hook.
    keeper.size = 2
    for restarts in range(3):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure(CALLS))
            clock.jump(1000)
            assert engine.snapshot().probes[0].gaps == {"restart": restarts}
            assert detached(engine) == pytest.approx(100 * restarts, abs=30)
        clock.jump(100)


def test_the_time_for_which_a_binary_is_gone_is_one_also_over_a_restart(new_engine, keeper, configure, target, clock):
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configure(CALLS))
        os.rename(target, f"{target}.away")
        engine.apply(configure(CALLS))
        clock.jump(100)
        assert (gaps(engine), detached(engine)) == ({"waiting": 1}, pytest.approx(115, abs=15))
    clock.jump(100)
    os.rename(f"{target}.away", target)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(configure(CALLS))
        clock.jump(100)
        assert (gaps(engine), detached(engine)) == ({"waiting": 1}, pytest.approx(215, abs=15))


@pytest.mark.parametrize("max_series", [5, 50])
def test_a_binary_that_is_replaced_while_no_daemon_runs_is_one(new_engine, keeper, configure, target, max_series):
    config = configure(CALLS.replace("}", ", labels: [arg0], max_series: SIZE}"))
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config.replace("SIZE", "5"))
    os.replace(shutil.copy(target, f"{target}.new"), target)
    for _ in range(2):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(config.replace("SIZE", str(max_series)))
            assert gaps(engine) == {"late": 1}


def test_so_is_a_process_that_is_hooked_after_its_start(engine, configure, target):
    with paused(target, "wait") as first, paused(target, "wait") as second:
        engine.apply(configure(CALLS.replace("}", f", only: {{pid: {first.pid}}}}}")))
        assert gaps(engine) == {}
        engine.apply(configure(CALLS.replace("}", f", only: {{pid: {second.pid}}}}}")))
        assert gaps(engine) == {"late": 1}


def test_a_probe_that_has_never_attached_has_none_and_is_not_complete(engine, configure):
    engine.apply(configure(CALLS.replace(":call", ":nowhere")))
    assert (engine.snapshot().probes[0].gaps, verdict(engine)) == ({}, "not counting: failed (absent)")


def test_lost_hits_and_an_overflow_are_in_the_verdict(engine, configure, target):
    engine.apply(configure('calls: {uprobe: "TARGET:call", sum: 6 / arg0, labels: [arg0], max_series: 2}'))
    run(target, "count", 4)
    assert verdict(engine) == "hits lost to no_result: 1; hits without a series of their own, past max_series: 1"


def test_new_rings_keep_an_exporters_maps_and_lose_no_record(engine, configure, target, tmp_path):
    counting = 'MAP(seen_total, HASH, __u64, __u64, 64);\nSEC("uprobe/TARGET:call")\n'
    counting += "int BPF_KPROBE(count, __u64 n) { add_to(&seen_total, &n, 1); return 0; }\n"
    object_from(tmp_path, "own", (RECORDS + counting).replace("TARGET", str(target)))
    seen = "    - {name: seen_total, help: B, labels: [{name: n, size: 8, decoders: [{name: uint}]}]}"
    (tmp_path / "own.yaml").write_text(EXPORTER_FILE + seen)
    config = configure(f"own: {{ebpf_exporter: {tmp_path}/own.yaml, ring_pages: PAGES, max_series: SERIES}}")
    engine.apply(config.replace("PAGES", "64").replace("SERIES", "10"))
    with paused(target, "steady", 200) as load:
        wait_for(lambda: engine.snapshot().value("ebpf_exporter_seen_total", n=6))
        for pages in ("128", "32"):
            engine.apply(config.replace("PAGES", pages).replace("SERIES", "2"))
    snapshot, made = engine.snapshot(), int(load.output)
    assert snapshot.value("ebpf_exporter_seen_total") == snapshot.value("ebpf_exporter_calls_total") == made
    assert (snapshot.value("ebpf_exporter_seen_total", n=6), verdict(engine)) == (made // 7, "complete")


def test_counted_records_outlast_a_crash_and_the_restart_is_a_gap(keeper, configure, target, tmp_path):
    object_from(tmp_path, "own", RECORDS.replace("TARGET", str(target)))
    (tmp_path / "own.yaml").write_text(EXPORTER_FILE)
    config = configure(f"own: {{ebpf_exporter: {tmp_path}/own.yaml}}")
    daemon = keeper.start(config)
    run(target, "count", 3, "one", 2)
    [journal] = (keeper.stored[name] for name in keeper.named("journal"))
    # A scrape would put them into the journal, so this watches its tally of delivered records instead.
    wait_for(lambda: int.from_bytes(os.pread(journal, 8, 64), "little") == 4)
    daemon.stop(signal.SIGKILL)
    with keeper.start(config) as daemon:
        metrics, status = daemon.scrape(), json.loads(daemon.cli("status", "--json").stdout)
    assert metrics.by("ebpf_exporter_calls_total", "n") == {"0": 1, "1": 1, "2": 2}
    assert metrics.by("probe_gaps_total", "reason") == {"restart": 1}
    assert status["probes"][0]["verdict"] == "1 gap at a restart"
