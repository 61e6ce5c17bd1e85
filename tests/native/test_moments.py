"""When a value is read, which hit is an end, and several metrics on one hook."""

import os
import time

from tests.support.workloads import run


def test_a_return_source_sees_what_the_function_wrote(start, target):
    daemon = start("""
        returned: {uretprobe: "TARGET:receive", labels: {text: str(arg0)}, sum: "arg1.as(u64 *)[0]"}
        entered: {uprobe: "TARGET:receive", labels: {text: str(arg0), result: retval.as(int)}, sum: "arg1.as(u64 *)[0]"}
        chosen:
          uretprobe: TARGET:receive
          filter: arg1.as(u64 *)[0] > entry(arg1.as(u64 *)[0])
          labels: {before: entry(str(arg0)), name: comm, later: exit(comm)}
          sum: exit(arg1.as(u64 *)[0]) - entry(arg1.as(u64 *)[0])
        moved: {uprobe: "TARGET:receive", sum: "exit(arg1.as(u64 *)[0])"}
    """)
    run(target, "receive")
    metrics = daemon.scrape()
    assert metrics.by("returned_total", "text") == {"after": 100}
    assert metrics.by("entered_total", "text", "result") == {("before", "1"): 7}
    assert metrics.by("chosen_total", "before", "name", "later") == {("before", "target", "received"): 93}
    assert metrics.value("moved_total") == 100


def test_when_leaves_the_start_waiting_and_a_filter_discards_it(start, target):
    daemon = start("""
        life:
          uprobe: TARGET:call
          filter: arg1 == 1
          events: {key: arg0}
          latency: {key: arg0, until: {uprobe: "TARGET:call", when: arg1 == 3, filter: arg2 > 0, events: {last: arg2}}}
        discarded: {uprobe: "TARGET:call", filter: arg1 == 1, latency: {key: arg0, until: {uprobe: "TARGET:call", filter: arg1 == 3}}}
    """)  # noqa: E501
    changes = [(5, 1, 0), (6, 1, 0), (5, 2, 9), (6, 2, 9), (5, 3, 40), (6, 3, 0), (7, 3, 1)]
    run(target, *(word for change in changes for word in ("six", *change, 0, 0, 0)))
    metrics = daemon.scrape()
    assert [(event["key"], event["last"]) for event in daemon.events("life", 1)] == [(5, 40)]
    assert metrics.books("life") == {"hits": 7, "recorded": 1, "filtered": 6, "events_delivered": 1}
    assert metrics.value("probe_unmatched_ends_total", probe="life") == 1
    assert metrics.value("discarded_seconds_count") == 0
    assert [line for line in daemon.log.splitlines() if "write `when`" in line and "discarded" not in line] == []
    assert "write `when`" in daemon.log


def test_several_metrics_share_one_hook_and_one_set_of_books(start, configure, target):
    probes = """
        calls:
          uprobe: TARGET:call
          filter: retval != {}
          labels: [comm]
          metrics:
            all:
            size: {{histogram: {{value: retval, unit: bytes, buckets: [5]}}}}
            unfilled: {{sum: {{value: arg1 - retval, unit: bytes}}, help: What was left}}
            duration: {{latency: {{buckets: [1m]}}, labels: {{odd: arg0 & 1}}}}
    """
    daemon = start(probes.format(0))
    run(target, *(word for first in (0, 3, 8, 11) for word in ("six", first, 10, 0, 0, 0, 0)))
    assert daemon.reload(configure(probes.format(1))).returncode == 0
    metrics = daemon.scrape()
    assert metrics.books("calls") == {"hits": 4, "recorded": 2, "filtered": 1, "negative": 1}
    assert metrics.by("calls_all_total", "comm") == {"target": 2}
    assert metrics.by("calls_size_bytes_bucket", "le") == {"5.0": 1, "+Inf": 2}
    assert metrics.value("calls_unfilled_bytes_total", comm="target") == 9
    assert metrics.by("calls_duration_seconds_count", "comm", "odd") == {("target", "1"): 1, ("target", "0"): 1}
    assert "# HELP perfbpfd_calls_unfilled_bytes_total What was left" in metrics.text


def test_the_parent_the_time_of_day_later_arguments_and_a_programs_variable(start, target):
    daemon = start("""
        p:
          uretprobe: TARGET:eight
          events: {parent: ppid, at: wall_time, seventh: arg6, eighth: hex(arg7.as(int)), own: global(global).as(int)}
    """)
    before = time.time_ns()
    run(target, "eight")
    [event] = daemon.events("p", 1)
    assert [event[name] for name in ("parent", "seventh", "eighth", "own")] == [os.getpid(), 7, "0xfffffff8", -77]
    assert before <= event["at"] <= time.time_ns()
