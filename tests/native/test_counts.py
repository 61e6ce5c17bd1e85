"""Counts, labels, overflow and the books."""

import os
import random
import subprocess

from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_open_metrics
from prometheus_client.parser import text_string_to_metric_families as parse_text

from tests.support.daemon import get
from tests.support.workloads import run


def test_counts_from_zero_and_exactly_under_contention(start, target):
    daemon = start("""
        plain: {uprobe: "TARGET:call"}
        shared: {uprobe: "TARGET:call", labels: [comm]}
        racing: {uprobe: "TARGET:call", labels: {n: arg0 & 0x3ff}}
        returns: {uretprobe: "TARGET:call"}
    """)
    before = daemon.scrape()
    assert before.value("plain_total") == 0
    assert before.value("probe_hits_total") == before.value("probe_lost_total") == 0
    run(target, "threads", 8, 4096)
    metrics = daemon.scrape()
    assert metrics.by("shared_total", "comm") == {"target": 32768}
    assert metrics.by("racing_total", "n") == {str(n): 32 for n in range(1024)}
    for probe in ("plain", "shared", "racing", "returns"):
        assert metrics.value(f"{probe}_total") == 32768
        assert metrics.books(probe) == {"hits": 32768, "recorded": 32768}


def test_two_cpus_that_really_race_lose_no_hit(start, target):
    daemon = start("""
        one_series: {uprobe: "TARGET:call", labels: [comm]}
        new_keys: {uprobe: "TARGET:call", labels: [arg0], max_series: 32}
        timed: {uprobe: "TARGET:call", latency: , labels: [comm]}
    """)
    made = int(run(target, "race", 50_000))
    metrics = daemon.scrape()
    assert metrics.value("one_series_total") == metrics.value("new_keys_total") == made
    assert metrics.value("timed_seconds_count") == made


def test_the_terms_of_the_running_task(start, target):
    daemon = start("""
        who: {uprobe: ["TARGET:call", "TARGET:narrow"], labels: [pid, tid, uid, gid, cpu, comm, function]}
    """)
    cpu = str(max(os.sched_getaffinity(0)))
    pid = run(target, "pid", "cpu", cpu, "ids", 1234, 5678, "name", "other", "count", 2, "narrow", 0, "threads", 1, 5)
    seen = daemon.scrape().by("who_total", "pid", "tid", "uid", "gid", "cpu", "comm", "function")
    pid, rest = pid.strip(), ("1234", "5678", cpu, "other")
    assert seen.pop((pid, pid, *rest, "call")) == 2
    assert seen.pop((pid, pid, *rest, "narrow")) == 1
    [(labels, count)] = seen.items()
    assert (labels[0], labels[2:], count) == (pid, (*rest, "call"), 5)
    assert labels[1] != pid


def test_label_sets_past_the_limit_land_in_overflow(start, target):
    daemon = start('few: {uprobe: "TARGET:call", labels: {n: arg0, comm: comm}, max_series: 16}')
    run(target, "count", 1000, "count", 16)
    metrics = daemon.scrape()
    expected = {(str(n), "target"): 2 for n in range(16)}
    assert metrics.by("few_total", "n", "comm") == {**expected, ("__overflow__", "__overflow__"): 984}
    assert metrics.books("few") == {"hits": 1016, "recorded": 1016}
    assert (metrics.value("probe_series"), metrics.value("probe_overflow_total")) == (16, 984)


def test_any_bytes_in_comm_leave_the_scrape_valid(start, target):
    daemon = start('named: {uprobe: "TARGET:call", labels: [comm], events: [comm]}')
    rng = random.Random(7)
    names = [b'a"b\\c\n', b"\xff", b"\\xff", b"__overflow__", b"", b"%s %d", b"\r\x1b[2J", "é".encode() * 8, b"x} 1\n#"]
    names += [bytes(rng.randrange(1, 256) for _ in range(rng.randrange(1, 16))) for _ in range(200)]
    run(target, *(step for name in names for step in ("name", name, "one", 0)))
    seen = daemon.scrape().by("named_total", "comm")
    assert sum(seen.values()) == len(names)
    assert (seen['a"b\\c\n'], seen["\\xff"], seen["%s %d"], seen["ééééééé\\xc3"]) == (1, 2, 1, 1)
    assert {event["comm"] for event in daemon.events("named", len(names))} == set(seen)

    text = get(daemon.port).body
    open_metrics = get(daemon.port, headers={"Accept": "application/openmetrics-text; version=1.0.0"}).body
    for families in (parse_text(text.decode()), parse_open_metrics(open_metrics.decode())):
        [samples] = [family.samples for family in families if family.name == "perfbpfd_named"]
        assert sum(sample.value for sample in samples) == len(names)
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, b"")


def test_a_probe_fails_alone_and_says_why(start, target):
    daemon = start("""
        typo: {uprobe: "TARGET:narow"}
        later: {uprobe: "TARGET.not-yet:call"}
        script: {uprobe: "/etc/passwd:call"}
        chosen: {uprobe: {any: ["TARGET:gone", "TARGET:call"]}}
        globbed: {uprobe: "TARGET:[cn]a[lr]*", labels: [function]}
    """)
    run(target, "count", 3, "narrow", 1)
    metrics = daemon.scrape()
    assert metrics.state("typo") == ("failed", "absent")
    assert metrics.state("later") == ("waiting", "binary")
    assert metrics.state("script") == ("failed", "unreadable")
    assert "did you mean narrow" in daemon.log
    assert metrics.by("probe_up", "probe") == {"typo": 0, "later": 0, "script": 0, "chosen": 1, "globbed": 1}
    assert metrics.value("typo_total") is None
    assert metrics.value("chosen_total") == 3
    assert metrics.by("probe_target_info", "target") == {f"{target}:call": 1}
    assert metrics.by("globbed_total", "function") == {"calls": 1, "call": 3, "narrow": 1}
