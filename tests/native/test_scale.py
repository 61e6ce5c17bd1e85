"""What keeps the cost bounded: lanes for busy series, one map of cgroups' names, `max_memory`, and wide globs."""

import json

import pytest

from perfbpfd.compiling.compiler.description import SlotState
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.cgroups import NAMES_SIZE
from perfbpfd.reading.readers.cgroups import CgroupNames
from tests.support.arena import own_maps, slot_states, slots_of
from tests.support.daemon import cli, wait_for
from tests.support.workloads import paused, run


def test_a_series_that_two_cpus_share_is_counted_apart(new_engine, keeper, clock, configure, target):
    config = configure('calls: {uprobe: "TARGET:call", labels: [comm], sum: arg0}')

    def on_both_cpus(engine):
        """What the shared slot holds afterwards."""
        run(target, *("cpu", 0, "count", 2000, "cpu", 1, "count", 2000) * 2)
        slots, words = slots_of(engine)
        shared = slot_states(engine).index(SlotState.SPLIT)
        return words[slots.slots.at(shared) : slots.slots.at(shared + 1)].tolist()

    def lanes_in_use(engine):
        return sum(map(bool, slot_states(engine)[: slots_of(engine)[0].reserved]))

    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        assert on_both_cpus(engine) == on_both_cpus(engine)
        assert lanes_in_use(engine) == 2
        assert engine.snapshot().value("perfbpfd_calls_total", comm="target") == 8 * sum(range(2000))
    run(target, "count", 2000)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        wait_for(lambda: clock.jump(10) or (engine.snapshot() and lanes_in_use(engine) == 0))
        on_both_cpus(engine)
        snapshot = engine.snapshot()
    assert snapshot.value("perfbpfd_calls_total", comm="target") == 13 * sum(range(2000))
    assert (snapshot.value("perfbpfd_probe_hits_total"), snapshot.value("perfbpfd_probe_series")) == (26_000, 1)


def test_keys_that_share_a_home_keep_one_slot_each(engine, configure, target, scrape):
    engine.apply(configure('calls: {uprobe: "TARGET:call", labels: {key: arg0 * arg0 * 7919}, max_series: 1000}'))
    run(target, "cpu", 0, "count", 1000, "count", 1000, "count", 500)
    assert scrape().by("calls_total", "key") == {str(n * n * 7919): 3 if n < 500 else 2 for n in range(1000)}
    assert sum(map(bool, slot_states(engine))) == 1000


def test_probes_share_one_map_of_cgroups_over_restarts(new_engine, keeper, configure, in_cgroup):
    probes = [f'{name}: {{uprobe: "TARGET:call", labels: [unit]}}' for name in "abc"]
    for count in (2, 3):
        with new_engine(store=keeper.store()) as engine:
            engine.apply(configure("\n".join(probes[:count])))
            in_cgroup("one.service", "count", 1)
            assert [each["name"] for each in own_maps()].count("pb_cgroups") == 1
            totals = [engine.snapshot().value(f"perfbpfd_{name}_total", unit="one.service") for name in "abc"]
    assert totals == [2, 2, 1]


def test_a_shared_map_of_cgroups_is_swept_once_per_round():
    names, dead_id = CgroupNames(), 1 << 40
    first = bpf.Map.create(bpf.MapSpec("test", bpf.MAP_HASH, 8, NAMES_SIZE, 4), cpus=1)
    names.add_map(first)
    second = names.shared_map(first.spec)
    names.add_map(second)
    with first.handle, second.handle:
        first.update(dead_id.to_bytes(8, "little"), b"/gone.service".ljust(NAMES_SIZE, b"\0"))
        for paths in (first, second, first):
            names.sweep(paths, may_have_changed=True, now=lambda: 0.0)
        assert not first.is_empty()
        names.sweep(second, may_have_changed=False, now=lambda: 1.0)
        assert first.is_empty() and names.path(dead_id, may_wait=False) == "/gone.service"
    names.close(patience=1)


SIZED = """
    small: {uprobe: "TARGET:call"}
    wide: {uprobe: "TARGET:call", labels: [arg0], max_series: 100000}
    waiting: {uprobe: "TARGET:begin", latency: {key: [arg0], until: {uprobe: "TARGET:finish"}, max_pending: 200000}}
    loud: {uprobe: "TARGET:call", events: [pid], ring_pages: 512}
"""


def test_check_tells_the_memory_that_the_kernel_then_takes(start, target):
    daemon = start(SIZED)
    run(target, "count", 5)
    report = json.loads(cli("check", "--json", "--config", daemon.config).stdout)
    planned = {each["name"]: each["memory_bytes"] for each in report["probes"]}
    taken = daemon.scrape().by("probe_map_bytes", "probe")
    assert report["memory_bytes"] == sum(planned.values())
    for name in ("small", "waiting", "loud"):
        assert planned[name] * 0.6 < taken[name] <= planned[name]
    # Its map of keys takes room only as they come.
    assert planned["wide"] * 0.4 < taken["wide"] < planned["wide"] * 0.7


def test_map_bytes_follows_the_calls_that_wait(engine, configure, target, scrape, as_time_passes):
    engine.apply(configure('crowd: {uprobe: "TARGET:gather", latency: {timeout: 1000h}}'))
    before = scrape().value("probe_map_bytes")
    with paused(target, "linger", 600, "wait"):
        wait_for(lambda: scrape().value("probe_pending_calls") == 600)
        assert as_time_passes(lambda metrics: metrics.value("probe_map_bytes") > before, step=10)


def test_a_probe_past_max_memory_fails_alone_and_a_running_one_keeps_its_room(start, configure):
    daemon = start(SIZED, top="max_memory: 30MiB")
    assert daemon.scrape().by("probe_up", "probe") == {"small": 1, "wide": 0, "waiting": 1, "loud": 1}
    assert "of max_memory (30MiB) are left\n  lower max_series, or raise max_memory" in daemon.log
    checked = cli("check", "--config", daemon.config)
    assert (checked.returncode, "lower max_series" in checked.stderr) == (1, True)
    assert "kernel memory: up to 4." in checked.stdout

    daemon.reload(configure(SIZED, top="max_memory: 40MiB"))
    assert daemon.scrape().by("probe_up", "probe") == {"small": 1, "wide": 0, "waiting": 1, "loud": 1}
    daemon.reload(configure(SIZED, top="max_memory: 1G"))
    assert daemon.scrape().value("probe_up") == 4


@pytest.mark.parametrize(
    ("probe", "lowered"),
    [
        ("CALL, labels: [arg0], max_series: HUGE", "max_series"),
        ("CALL, latency: {max_pending: LARGE}", "max_pending"),
        ("CALL, events: [pid], ring_pages: LARGE", "ring_pages"),
        ("perf_event: cpu-clock, profile: {stacks: [kernel], max_stacks: LARGE}", "max_stacks"),
        ("CALL, labels: [arg0], max_series: LARGE, events: [pid], ring_pages: LARGE", "ring_pages and max_series"),
        ("CALL, profile: [user], ring_pages: LARGE", None),
        ("CALL, labels: [cgroup], max_series: LARGE", None),
    ],
)
def test_the_remedy_for_max_memory_names_options_only_if_lowering_them_helps(probe, lowered, configure, tmp_path):
    def check(large, huge):
        config = tmp_path / "probes.yaml"
        options = probe.replace("CALL", 'uprobe: "TARGET:call"')
        options = options.replace("LARGE", str(large)).replace("HUGE", str(huge))
        config.write_text(configure(f"calls: {{{options}}}", top="max_memory: 2MiB"))
        return cli("check", "--config", config)

    remedy = f"lower {lowered}, or raise max_memory" if lowered else "lowering this probe's options is not enough"
    assert remedy in check(32768, 1_000_000).stderr
    assert check(1, 1).returncode == (0 if lowered else 1)


def test_a_wide_glob_counts_alike_through_a_link_and_through_perf_events(new_engine, keeper, configure, target):
    glob = f'uprobe: "{target}:[bcefgnrtv][aeio]*[!s]", labels: [function]'
    config = configure(f"linked: {{{glob}, latency: }}\napart: {{{glob}, multi_links: false}}")
    steps = ("count", 7, "narrow", 1, "text", "x", "begin", 1, 2, "finish", 1, 2, "eight", "receive", "nest", 3)
    expected = {"call": 7, "narrow": 1, "text": 1, "begin": 1, "finish": 1, "eight": 1, "receive": 1, "nest": 3}
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        run(target, *steps)
        assert len([name for name in keeper.named("event-") if name.startswith("linked.")]) in (2, 3)
    run(target, *steps)
    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        linked, apart = engine.snapshot().probes
        timed, counted = (
            {name: engine.snapshot().value(f"perfbpfd_{metric}", function=name) / 2 for name in expected}
            for metric in ("linked_seconds_count", "apart_total")
        )
    assert (linked.paths, apart.paths) == (("uprobe_multi",), ("the perf_uprobe PMU",))
    assert timed == counted == expected
    assert linked.books["recorded"] == linked.books["hits"] == apart.books["hits"]


@pytest.mark.parametrize("change", ["max_series: 20", "max_series: 4", "max_series: 12, multi_links: false"])
def test_series_keep_their_room_in_new_maps(change, engine, configure, target, scrape):
    probe = 'calls: {uprobe: "TARGET:call", labels: {key: 999 - arg0}, filter: "FILTER", OPTIONS}'

    def apply(options, wanted):
        engine.apply(configure(probe.replace("OPTIONS", options).replace("FILTER", wanted)))

    apply("max_series: 12", "arg0 >= 997")
    run(target, "count", 1000)
    apply(change, "arg0 >= 0")
    # The keys that have a series come last, after more than enough others to take every slot.
    run(target, "count", 1000, "count", 1000)
    counts = scrape().by("calls_total", "key")
    assert ([counts[key] for key in "012"], sum(counts.values())) == ([3, 3, 3], 2003)
