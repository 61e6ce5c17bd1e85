"""sum, gauge, histogram and latency."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from perfbpfd import Engine
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.spec import MetricSpec
from tests.support.workloads import paused, run


def ones(*values):
    return [step for value in values for step in ("one", value)]


def test_sum(start, target):
    daemon = start("""
        written: {uprobe: "TARGET:call", sum: {value: arg0.as(s64), unit: bytes}}
        sectors: {uprobe: "TARGET:call", sum: {value: arg0.as(s64), unit: bytes, scale: 512}, labels: [comm]}
        waited: {uprobe: "TARGET:call", sum: {value: arg0.as(s64), unit: ms}}
    """)
    run(target, *ones(1, 2, 2**40, -5))
    metrics = daemon.scrape()
    assert metrics.value("written_bytes_total") == 2**40 + 3
    assert metrics.value("sectors_bytes_total", comm="target") == 512 * (2**40 + 3)
    assert metrics.value("waited_seconds_total") == (2**40 + 3) / 1000
    assert metrics.books("written") == {"hits": 4, "recorded": 3, "negative": 1}


def test_gauge_is_absent_until_set_and_then_the_latest_of_any_cpu(start, target):
    daemon = start("""
        level: {uprobe: "TARGET:call", gauge: {value: arg0.as(s64)}}
        each: {uprobe: "TARGET:call", gauge: arg0.as(s64), labels: {odd: arg0 & 1}}
    """)
    assert daemon.scrape().value("level") is None
    run(target, "cpu", 1, *ones(9, 4), "cpu", 0, *ones(-3))
    metrics = daemon.scrape()
    assert (metrics.value("level"), metrics.by("each", "odd")) == (-3, {"0": 4, "1": -3})
    run(target, "cpu", 1, *ones(0))
    assert daemon.scrape().value("level") == 0


def test_histogram_bounds_are_inclusive_and_the_sum_exact(start, target):
    daemon = start('size: {uprobe: "TARGET:call", histogram: {value: arg0, unit: bytes, buckets: [1, 256, 1024]}}')
    run(target, *ones(0, 1, 255, 256, 257, 268, 5000))
    metrics = daemon.scrape()
    assert metrics.by("size_bytes_bucket", "le") == {"1.0": 2, "256.0": 4, "1024.0": 6, "+Inf": 7}
    assert (metrics.value("size_bytes_sum"), metrics.value("size_bytes_count")) == (6037, 7)


def test_count_equals_the_last_bucket_at_every_scrape(start, target):
    daemon = start('busy: {uprobe: "TARGET:call", histogram: arg0, labels: [comm]}')
    with paused(target, "steady", 0) as load:
        scrapes = [daemon.scrape() for _ in range(50)]
    assert all(each.value("busy_count") == each.value("busy_bucket", le="+Inf") for each in scrapes)
    assert daemon.scrape().value("busy_count") == int(load.output)


def test_latency_of_nested_and_concurrent_calls(start, target):
    daemon = start("""
        nested: {uprobe: "TARGET:nest", latency: , events: {depth: arg0, result: retval.as(int), took: latency}}
        crowd: {uprobe: "TARGET:gather", latency: }
        naps: {uprobe: "TARGET:nap", filter: "arg0 > 0, latency >= 20ms", latency: {buckets: [20ms, 1h]}}
    """)
    run(target, "nest", 5, "gather", 600, "nap", 0, "nap", 20000)
    metrics = daemon.scrape()
    events = daemon.events("nested", 5)
    assert [(event["depth"], event["result"]) for event in events] == [(n, n) for n in range(1, 6)]
    assert all(outer["took"] >= inner["took"] + 2_000_000 for inner, outer in itertools.pairwise(events))
    assert metrics.value("nested_seconds_sum") == sum(event["took"] for event in events) / 10**9
    assert metrics.books("crowd") == {"hits": 600, "recorded": 600}
    assert metrics.by("naps_seconds_bucket", "le") == {"0.02": 0, "3600.0": 1, "+Inf": 1}
    assert metrics.books("naps") == {"hits": 2, "recorded": 1, "filtered": 1}


def test_a_call_that_never_returns_is_booked(start, target):
    daemon = start('jumps: {uprobe: "TARGET:leave", latency: {timeout: 1h}, expire: 1s}')
    with paused(target, "jump", 1, "jump", 1, "jump", 0, "jump", 1, "wait"):
        assert daemon.scrape().books("jumps") == {"hits": 4, "recorded": 1, "missed_return": 2, "pending": 1}
    daemon.wait(lambda metrics: metrics.books("jumps") == {"hits": 4, "recorded": 1, "missed_return": 3})


def test_latency_between_two_hooks(start, target):
    ends = 'uprobe: "TARGET:begin", labels: {tag: arg1}, latency: {key: [arg0], until: {uprobe: "TARGET:finish"'
    daemon = start(f"""
        replaced: {{{ends}, labels: {{result: arg1}}}}}}}}
        kept: {{{ends}}}, restart: keep}}}}
        picky: {{{ends}, filter: arg1 == 8}}, timeout: 2s}}}}
        tight: {{{ends}}}, max_pending: 1}}}}
    """)
    run(target, "begin", 1, 10, "begin", 1, 11, "begin", 2, 20, "begin", 3, 30)
    run(target, "finish", 1, 7, "finish", 2, 8, "finish", 9, 9)
    metrics = daemon.scrape()
    assert metrics.by("replaced_seconds_count", "tag", "result") == {("11", "7"): 1, ("20", "8"): 1}
    assert metrics.books("replaced") == {"hits": 4, "recorded": 2, "restarted": 1, "pending": 1}
    assert metrics.value("probe_unmatched_ends_total", probe="replaced") == 1
    assert metrics.by("kept_seconds_count", "tag") == {"10": 1, "20": 1}
    assert metrics.books("kept") == {"hits": 4, "recorded": 2, "filtered": 1, "pending": 1}
    assert metrics.books("tight") == {"hits": 4, "recorded": 1, "restarted": 1, "pending_full": 2}
    swept = daemon.wait(lambda metrics: "pending" not in metrics.books("picky"))
    assert swept.books("picky") == {"hits": 4, "recorded": 1, "filtered": 1, "restarted": 1, "expired": 1}


def test_each_end_finds_its_own_start_when_many_more_wait_than_have_cells(start, target):
    ends = 'until: {uprobe: "TARGET:finish"}'
    daemon = start(f'p: {{uprobe: "TARGET:begin", labels: {{tag: arg1}}, latency: {{key: [arg0], {ends}}}}}')
    rng, steps, waiting, recorded, books = random.Random(3), [], {}, Counter(), Counter()
    keys = [0, 1, *(rng.getrandbits(63) for _ in range(4000))]
    for _ in range(20_000):
        step, key, tag = rng.choice(("begin", "finish")), rng.choice(keys), rng.randrange(50)
        steps += (step, key, tag)
        if step == "begin":
            books.update(hits=1, restarted=key in waiting)
            waiting[key] = tag
        elif key in waiting:
            recorded[str(waiting.pop(key))] += 1
    run(target, *steps)
    metrics = daemon.scrape()
    assert metrics.by("p_seconds_count", "tag") == recorded
    assert metrics.books("p") == {**books, "recorded": recorded.total(), "pending": len(waiting)}


def test_a_result_can_be_the_key_of_a_later_end(start, target):
    daemon = start("""
        held:
          uretprobe: TARGET:call
          latency: {key: retval, until: {uprobe: "TARGET:finish", key: arg0}}
    """)
    run(target, "one", 5, "one", 6, "finish", 6, 0)
    assert daemon.scrape().books("held") == {"hits": 2, "recorded": 1, "pending": 1}


def test_a_sum_may_grow_by_more_than_64_bits_between_two_scrapes(start, target):
    daemon = start("""
        plain: {uprobe: "TARGET:call", sum: arg0.as(u64)}
        spread: {uprobe: "TARGET:call", histogram: arg0.as(u64), labels: [comm]}
    """)
    values = [2**63] * 4 + [2**64 - 1, 2**32, 2**32 - 1, 7]
    run(target, *ones(*values))
    metrics = daemon.scrape()
    assert metrics.value("plain_total") == metrics.value("spread_sum") == sum(values)


def test_an_end_that_comes_after_the_timeout_is_expired(start, target):
    daemon = start("""
        hasty: {uprobe: "TARGET:nap", latency: {timeout: 10ms}}
        patient: {uprobe: "TARGET:nap", latency: {timeout: 1h}}
    """)
    run(target, "nap", 11000, "nap", 11000)
    metrics = daemon.scrape()
    assert metrics.books("hasty") == {"hits": 2, "expired": 2}
    assert metrics.books("patient") == {"hits": 2, "recorded": 2}


@pytest.mark.parametrize("shared", ["{}", "{odd: arg0 & 1, s: str(arg5)}"])
def test_a_hit_goes_to_all_of_a_probes_metrics_or_to_none(configure, target, shared):
    config = load_text(
        configure(f"""
            p: {{uprobe: "TARGET:call", labels: {shared}}}
            calls: {{uprobe: "TARGET:call"}}
            size: {{uprobe: "TARGET:call", sum: arg1.as(int), labels: {{tag: arg2, ttl: arg5.as(iphdr).ttl}}}}
            spread: {{uprobe: "TARGET:call", histogram: {{value: arg3.as(int), buckets: [5]}}}}
            took: {{uprobe: "TARGET:call", latency: , labels: {{result: retval.as(int)}}}}
        """)
    )
    probe, *others = config.probes
    metrics = tuple(MetricSpec(each.metrics[0].measure, each.name, each.labels) for each in others)
    with Engine() as engine:
        engine.apply(replace(config, probes=(replace(probe, metrics=metrics),), event_log=""))
        calls = [(1, 10, 7, 5), (2, 20, 7, 6), (3, 40, 8, 1), (4, -1, 8, 1), (5, 80, 9, -1)]
        run(target, *(step for call in calls for step in ("six", *call, 0, 0)))
        snapshot = engine.snapshot()
    [status] = snapshot.probes
    assert (status.books["hits"], status.books["recorded"], status.lost["negative"]) == (5, 3, 2)
    assert snapshot.value("perfbpfd_p_calls_total") == 3
    assert [snapshot.value("perfbpfd_p_size_total", tag=tag, ttl="") for tag in (7, 8, 9)] == [30, 40, 0]
    assert (snapshot.value("perfbpfd_p_spread_sum"), snapshot.value("perfbpfd_p_spread_count")) == (12, 3)
    assert [snapshot.value("perfbpfd_p_took_seconds_count", result=n) for n in range(1, 6)] == [1, 1, 1, 0, 0]
    if probe.labels:
        assert snapshot.value("perfbpfd_p_size_total", odd=1, s="") == 50
        assert snapshot.value("perfbpfd_p_spread_sum", odd=0, s="") == 6


def test_any_takes_the_source_filter_and_labels_of_the_first_alternative_that_works(start, target):
    daemon = start("""
        chosen:
          any:
            - {uprobe: "TARGET:renamed", labels: {size: arg1}}
            - {usdt: "TARGET:target:note", filter: arg5 == 0, labels: {size: arg0}}
            - {uprobe: "TARGET:call", filter: arg0 > 1, labels: {size: arg0}}
          filter: arg0 < 4
          labels: [comm]
    """)
    run(target, *ones(1, 2, 3, 3, 4), "note", 2)
    metrics = daemon.scrape()
    assert metrics.by("chosen_total", "comm", "size") == {("target", "2"): 1, ("target", "3"): 2}
    assert metrics.by("probe_target_info", "target") == {f"uprobe:{target}:call": 1}
