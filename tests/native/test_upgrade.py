"""An earlier release counts, then hands over to this checkout. Every total must arrive whole."""

import json
import signal
from collections import Counter
from unittest import mock

import pytest

from perfbpfd.kernel import bpf
from perfbpfd.running.engine.deployment import Deployment
from tests.support.daemon import get
from tests.support.metrics import falls
from tests.support.objects import object_from
from tests.support.profiles import folded
from tests.support.releases import COMMITS, LATEST, release
from tests.support.workloads import paused, run

EACH_MEASURE = """
    plain: {uprobe: "TARGET:call"}
    keyed: {uprobe: "TARGET:call", filter: "arg0 < 6, unit != none.service", labels: [arg0, comm], max_series: 4}
    folded: {uprobe: "TARGET:call", labels: {n: {value: arg0, map: {0..2: low}, default: high}, s: str(arg1)}}
    added: {uprobe: "TARGET:call", sum: {value: arg0, unit: bytes}, labels: [function, cgroup]}
    level: {uprobe: "TARGET:narrow", gauge: arg0.as(int)}
    levels: {uprobe: "TARGET:narrow", gauge: arg0.as(int), labels: {odd: arg0 & 1}}
    sizes: {uprobe: "TARGET:call", histogram: {value: arg0, buckets: [1, 4]}, labels: [comm]}
    timed: {uprobe: "TARGET:call", latency: , filter: retval != 3, labels: {sum: retval + arg0}}
    noted: {uprobe: "TARGET:call", events: [arg0, comm]}
"""
PROGRAM = """
struct note { long n; };
BPF_HASH(calls, u64, u64);
BPF_HASH(last, u32, u64);
BPF_PERF_OUTPUT(notes);
int on_call(struct pt_regs *ctx, long n)
{
    u64 key = n;
    u32 zero = 0;
    struct note note = {n};
    calls.atomic_increment(key);
    last.update(&zero, &key);
    return notes.perf_submit(ctx, &note, sizeof(note));
}
"""
OWN = """
    own:
      program:
        file: own.c
        attach: {on_call: {uprobe: "TARGET:call"}}
        metrics: {calls: {}, last: {type: gauge, labels: []}}
"""
# What 0.1.0 added to the early 0.1.0. HERE stands for `only` the process that makes the load.
ADDED = """
    several:
      uprobe: TARGET:call
      labels: [comm]
      metrics:
        calls: {labels: {odd: arg0 & 1}}
        sizes: {histogram: {value: arg0.as(u64), unit: bytes, buckets: native, exemplar: [pid]}}
    scoped: {uprobe: "TARGET:call", HERE}
    stacks: {uprobe: "TARGET:call", profile: [user], HERE}
    object: {program: {file: own.bpf.o, constants: {step: 3}, metrics: {stepped: {}, calls: {map: calls_total}}}}
    theirs: {ebpf_exporter: own.yaml}
"""
OBJECT = """
const volatile int step = 1;
__u64 stepped;
MAP(calls_total, HASH, __u64, __u64, 64);
SEC("uprobe/TARGET:call")
int BPF_KPROBE(on_call, __u64 n) { ADD(stepped, step); add_to(&calls_total, &n, 1); return 0; }
"""
EXPORTER_FILE = (
    "metrics: {counters: [{name: calls_total, help: A, labels: [{name: n, size: 8, decoders: [{name: uint}]}]}]}"
)


@pytest.fixture(params=COMMITS)
def earlier(request):
    """The source tree of each earlier release."""
    return release(request.param)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_each_measure_keeps_its_totals(keeper, configure, target, earlier, how):
    config = configure(EACH_MEASURE)
    old = keeper.start(config, tree=earlier)
    run(target, "count", 3, "narrow", -7, "narrow", 4)
    old.scrape()
    run(target, "count", 3)
    before = old.scrape()
    old.stop(how)
    # No daemon sees these calls, and some of them make new series.
    run(target, "count", 8, "narrow", 9)
    made = [*range(3), *range(3), *range(8)]

    for _ in ("upgraded", "restarted again"):
        with keeper.start(config) as new:
            assert falls(before, new.scrape()) == {}
            run(target, "count", 2)
            made += range(2)
            before = metrics = new.scrape()
        assert metrics.value("plain_total") == len(made)
        keyed = {str(n): made.count(n) for n in range(4)}
        assert metrics.by("keyed_total", "arg0") == {**keyed, "__overflow__": 2}
        assert metrics.books("keyed") == {"hits": len(made), "recorded": len(made) - 2, "filtered": 2}
        assert metrics.by("folded_total", "n", "s") == {("low", ""): len(made) - 5, ("high", ""): 5}
        assert metrics.by("added_bytes_total", "function") == {"call": sum(made)}
        assert (metrics.value("level"), metrics.by("levels", "odd")) == (9, {"0": 4, "1": 9})
        buckets = {le: sum(n <= float(le) for n in made) for le in ("1.0", "4.0", "+Inf")}
        assert (metrics.by("sizes_bucket", "le"), metrics.value("sizes_sum")) == (buckets, sum(made))
        assert metrics.by("timed_seconds_count", "sum") == {str(2 * n): made.count(n) for n in made if n != 3}
        assert metrics.books("timed") == {"hits": len(made), "recorded": len(made) - 1, "filtered": 1}
        events = {"events_delivered": len(made) - 8, "events_lost": 8}
        assert metrics.books("noted") == {"hits": len(made), "recorded": len(made), **events}


def test_under_load_no_hit_is_doubled_and_those_that_are_missed_are_a_gap(keeper, configure, target):
    config = configure(EACH_MEASURE)
    old = keeper.start(config, tree=release())
    with paused(target, "steady", 200) as load:
        before = old.wait(lambda metrics: metrics.value("plain_total") > 100)
        old.stop()
        new = keeper.start(config)
        assert falls(before, new.scrape()) == {}
    with new:
        metrics, made = new.scrape(), int(load.output)
    hits, detached = metrics.by("probe_hits_total", "probe"), metrics.by("probe_detached_seconds_total", "probe")
    assert metrics.by("probe_gaps_total", "probe", "reason") == {(probe, "restart"): 1 for probe in hits}
    for probe in hits.keys() - {"level", "levels"}:
        # The load pauses for 200 microseconds after each call.
        assert 0 <= made - hits[probe] <= 1 + detached[probe] / 200e-6, probe
    assert metrics.value("plain_total") == hits["plain"]
    assert metrics.books("noted")["events_delivered"] + metrics.books("noted")["events_lost"] == hits["noted"]


def test_from_0_1_0_no_hit_is_missed_under_load(keeper, new_engine, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(PROGRAM)
    (tmp_path / "own.yaml").write_text(EXPORTER_FILE)
    object_from(tmp_path, "own", OBJECT.replace("TARGET", str(target)))
    with paused(target, "wait", "steady", 200) as load:
        probes = (EACH_MEASURE + OWN + ADDED).replace("HERE", f"only: {{pid: {load.pid}}}")
        config = configure(probes.replace(" own.", f" {tmp_path}/own."))
        old = keeper.start(config, tree=release(LATEST))
        load.stdin.write("\n")
        load.stdin.flush()
        before = old.wait(lambda metrics: metrics.value("plain_total") > 100)
        old.stop()
        new = keeper.start(config)
        assert falls(before, new.scrape()) == {}
    with new:
        metrics, made = new.scrape(), [n % 7 for n in range(int(load.output.split()[-1]))]
        assert sum(folded(new, "stacks").values()) == len(made)
        assert (
            f' # {{pid="{load.pid}"}}'
            in get(new.port, headers={"Accept": "application/openmetrics-text"}).body.decode()
        )
    # As at any restart, the records that a user's program sends while no daemon runs are lost, and in no book.
    assert {probe: n for probe, n in metrics.by("probe_gaps_total", "probe").items() if n} == {"own": 1}
    assert metrics.value("probe_detached_seconds_total") == 0
    assert set(metrics.by("probe_hits_total", "probe").values()) == {0, len(made)}
    assert metrics.value("scoped_total") == metrics.value("stacks_total") == len(made)
    assert metrics.value("added_bytes_total") == metrics.value("several_sizes_bytes_sum") == sum(made)
    assert metrics.value("several_calls_total", odd=1) == sum(n % 2 for n in made)
    assert metrics.value("timed_seconds_count") == len(made) - made.count(3)
    assert metrics.books("noted")["events_delivered"] + metrics.books("noted")["events_lost"] == len(made)
    assert metrics.value("object_stepped_total") == 3 * len(made)
    each = Counter(map(str, made))
    assert metrics.by("own_calls_total", "key") == metrics.by("object_calls_total", "key") == each
    assert metrics.by("ebpf_exporter_calls_total", "n") == each

    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        [native] = [family.native for family in engine.snapshot().all_families() if family.native]
    assert [list(native.zeros), *map(list, native.columns.values())] == [[made.count(n)] for n in range(7)]


def test_string_labels_keep_their_series(keeper, configure, target, earlier):
    """Both releases kept 63 bytes. What they cut stays as it was, and from now on the whole text has a series."""
    config, long = configure('said: {uprobe: "TARGET:text", labels: {s: str(arg0)}}'), "x" * 100
    with keeper.start(config, tree=earlier) as old:
        run(target, "text", "short", "text", long)
        [cut] = old.scrape().by("said_total", "s").keys() - {"short"}
    run(target, "text", "short", "text", "unseen", "text", long)
    with keeper.start(config) as new:
        run(target, "text", "short", "text", long)
        assert new.scrape().by("said_total", "s") == {"short": 3, "unseen": 1, cut: 2, long: 1}


def test_the_cache_of_0_1_0_spares_the_compiler(keeper, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(PROGRAM)
    cache = ("--cache-dir", tmp_path / "cache")
    keeper.start(configure(OWN), *cache, tree=release(LATEST)).stop()
    keeper.empty()
    with keeper.start(configure(OWN), *cache, env={"PERFBPFD_BCC_PYTHON": "/nonexistent"}) as new:
        run(target, "count", 3)
        assert new.scrape().value("own_calls_total") == 3


def test_a_start_that_waits_through_the_upgrade_is_recorded_or_lost(keeper, configure, target, earlier):
    config = configure('t: {uprobe: "TARGET:begin", latency: {key: arg0, until: {uprobe: "TARGET:finish"}}}')
    with keeper.start(config, tree=earlier):
        run(target, "begin", 1, 0, "finish", 1, 0, "begin", 2, 0)
    with keeper.start(config) as new:
        run(target, "finish", 2, 0, "begin", 3, 0, "finish", 3, 0)
        assert new.scrape().books("t") in ({"hits": 3, "recorded": 3}, {"hits": 3, "recorded": 2, "expired": 1})


def test_a_users_program_keeps_its_tables_and_its_rings(keeper, configure, target, tmp_path, earlier):
    (tmp_path / "own.c").write_text(PROGRAM)
    config = configure(OWN)
    with keeper.start(config, tree=earlier) as old:
        run(target, "count", 3)
        assert old.scrape().value("own_calls_total") == 3
    rings = keeper.named("ring-")
    for round_ in (1, 2):
        run(target, "one", 7)
        with keeper.start(config) as new:
            assert new.scrape().value("own_last") == 7
            run(target, "count", 3)
            metrics = new.scrape()
            assert [event["n"] for event in new.events("own", 3)] == [0, 1, 2]
        assert metrics.by("own_calls_total", "key") == {**dict.fromkeys("012", 1 + round_), "7": round_}
        assert metrics.books("own") == {"events_delivered": 3 + 3 * round_}
        # Version 1's rings are replaced at the upgrade.
        if earlier == release() and round_ == 1:
            rings = keeper.named("ring-")
        assert rings and keeper.named("ring-") == rings


def test_a_probe_that_was_edited_with_the_upgrade_starts_afresh(keeper, configure, target, earlier):
    probes = 'same: {{uprobe: "TARGET:call", filter: arg0 < {}}}\nedited: {{uprobe: "TARGET:call", filter: arg0 {} 2}}'
    with keeper.start(configure(probes.format(2, "<")), tree=earlier):
        run(target, "count", 5)
    with keeper.start(configure(probes.format(4, ">"))) as new:
        run(target, "count", 5)
        assert new.scrape().by("probe_recorded_total", "probe") == {"same": 2 + 4, "edited": 2}
    assert sorted(name.split(".")[0] for name in keeper.named("event-")) == ["edited", "same"]


@pytest.fixture
def stored_program(keeper, configure, tmp_path):
    """The configuration of a user's program, which the first release has run and left in the store."""
    (tmp_path / "own.c").write_text(PROGRAM)
    config = configure(OWN.replace("own.c", str(tmp_path / "own.c"))).replace("stdout", str(tmp_path / "log"))
    keeper.start(config, tree=release()).stop()
    return config


def test_an_adopted_program_gets_new_rings_with_no_gap(new_engine, keeper, stored_program, target, tmp_path):
    config = stored_program
    put_event = bpf.Map.put_event
    made = []

    def call():
        run(target, "one", len(made))
        made.append(len(made))

    def call_before_and_after(output, *arguments):
        call()
        put_event(output, *arguments)
        call()

    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        call()
        with mock.patch.object(bpf.Map, "put_event", call_before_and_after):
            engine.apply(config.replace("    program:", "    ring_pages: 2\n    program:"))
        assert [engine.snapshot().value("perfbpfd_own_calls_total", key=n) for n in made] == [1] * len(made)
    assert len(made) > 1
    assert sorted(json.loads(line)["n"] for line in (tmp_path / "log").read_text().splitlines()) == made


def test_editing_an_adopted_program_does_not_repeat_its_events(new_engine, keeper, stored_program, target, tmp_path):
    config = stored_program
    dismantle = Deployment.dismantle

    def call_while_both_are_attached(deployment):
        run(target, "count", 3)
        dismantle(deployment)

    with new_engine(store=keeper.store()) as engine:
        engine.apply(config)
        (tmp_path / "own.c").write_text(PROGRAM + "// edited\n")
        with mock.patch.object(Deployment, "dismantle", call_while_both_are_attached):
            engine.apply(config)
    assert sorted(json.loads(line)["n"] for line in (tmp_path / "log").read_text().splitlines()) == [0, 1, 2]
