"""Reloading changes only what differs."""

import contextlib
import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.daemon import wait_for
from tests.support.metrics import falls
from tests.support.workloads import paused, run


def program_ids(daemon):
    infos = (path.read_text() for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir() if path.exists())
    return sorted({line for info in infos for line in info.splitlines() if line.startswith("prog_id")})


def test_only_what_differs_changes(start, configure, target):
    daemon = start("""
        same: {uprobe: "TARGET:call"}
        reshaped: {uprobe: "TARGET:call", filter: arg0 > 5}
        gone: {uprobe: "TARGET:call"}
    """)
    run(target, "count", 10)
    done = daemon.reload(
        configure("""
        same: {uprobe: "TARGET:call", help: Other words}
        reshaped: {uprobe: "TARGET:call", filter: arg0 < 5}
        new: {uprobe: "TARGET:call"}
        broken: {uprobe: "TARGET:nowhere"}
    """)
    )
    assert done.returncode == 0
    assert 'probe "broken" failed: no function nowhere' in done.stdout
    run(target, "count", 10)
    metrics = daemon.scrape()
    assert metrics.by("probe_recorded_total", "probe") == {"same": 20, "reshaped": 5, "new": 10, "broken": 0}
    assert "# HELP perfbpfd_same_total Other words" in metrics.text


def test_new_filter_values_need_no_attach_and_no_hit_sees_half_a_table(start, configure, target):
    # Any mixture of the two tables would let nothing through, or 0 to 6.
    tables = ("arg0 >= 0, arg0 <= 2, comm != a", "arg0 >= 4, arg0 <= 6, comm != longer-name")
    probe = 'pick: {{uprobe: "TARGET:call", labels: [arg0], filter: "{}"}}'.format
    daemon = start(probe(tables[0]))
    attached = program_ids(daemon)
    with paused(target, "steady", 0) as load:
        for n in range(1, 10):
            daemon.write(configure(probe(tables[n % 2])))
            daemon.process.send_signal(signal.SIGHUP)
            daemon.wait(lambda _, n=n: daemon.log.count("reloaded: ") == n)
    before = daemon.scrape()
    assert before.books("pick")["hits"] == int(load.output)
    assert before.value("pick_total", arg0=3) is None
    run(target, "count", 7)
    assert daemon.scrape().value("pick_total") - before.value("pick_total") == 3
    assert daemon.scrape().value("pick_total", arg0=0) == before.value("pick_total", arg0=0)
    assert program_ids(daemon) == attached


def test_a_much_longer_string_in_a_filter_keeps_the_totals(start, configure, target):
    probe = 'said: {{uprobe: "TARGET:text", filter: str(arg0) == {}}}'.format
    daemon = start(probe("short"))
    run(target, "text", "short")
    assert daemon.reload(configure(probe("x" * 900))).returncode == 0
    run(target, "text", "short", "text", "x" * 900)
    assert daemon.scrape().books("said") == {"hits": 3, "recorded": 2, "filtered": 1}


def wrongly_logged(daemon, probe, made):
    """Stop the daemon. Returns how often each of the numbered calls is in the log, unless that is once."""
    assert daemon.stop() == 0
    logged = Counter(event["n"] for event in daemon.events(probe))
    assert logged.keys() <= set(range(made))
    return {n: logged[n] for n in range(made) if logged[n] != 1}


def assert_only_hits_in_flight(wrong, switches):
    """If a probe moves to another place, a call that is between the two is seen at both or neither. The next is not."""
    assert len(wrong) <= switches, wrong
    assert not any(n + 1 in wrong or times > 2 for n, times in wrong.items()), wrong


@pytest.mark.parametrize("required", ["true", "false"])
def test_a_changed_probe_sends_no_event_twice(start, configure, target, required):
    probe = 'seen: {{uprobe: "TARGET:call", events: {{n: arg0}}, labels: [{}], required: {}}}\n'.format
    daemon = start(probe("arg1", required))
    with paused(target, "numbered", 200) as load:
        slow_to_attach = 'slow: {uretprobe: "TARGET:n[ae][ps]*"}\n'
        assert daemon.reload(configure(slow_to_attach + probe("comm", required))).returncode == 0
    assert wrongly_logged(daemon, "seen", int(load.output)) == {}


def test_a_call_that_outlasts_a_change_of_meaning_is_a_gap_in_the_event_log(start, configure, target):
    probes = """
        logged: {{uretprobe: "TARGET:gather", labels: [{0}], events: [pid]}}
        unlogged: {{uretprobe: "TARGET:gather", labels: [{0}]}}
        idle: {{uretprobe: "TARGET:call", labels: [{0}], events: [pid]}}
    """.format
    daemon = start(probes("comm"))
    with paused(target, "count", 3, "linger", 2, "wait"):
        daemon.wait(lambda metrics: metrics.value("probe_pending_calls", probe="logged") == 2)
        assert daemon.reload(configure(probes("uid"))).returncode == 0
        gaps = daemon.scrape().by("probe_gaps_total", "probe", "reason")
    assert {gap: n for gap, n in gaps.items() if n} == {("logged", "reload"): 1}


def test_fifty_reloads_under_load_leave_no_gap_in_the_event_log(start, configure, target):
    hooks = ('uprobe: "TARGET:call"', 'uprobe: "TARGET:narrow"', 'uretprobe: "TARGET:call"')
    labels = ("[]", "[comm]")
    filters = ("comm != other{}", "gid != {}, uid == 0")

    def probe(n):
        # The filter's value changes each time; its shape, the labels and the hook at every 5th, 2nd and 3rd.
        filter_ = filters[n // 5 % 2].format(n + 1)
        options = f'labels: {labels[n // 2 % 2]}, filter: "{filter_}", events: {{n: arg0.as(int)}}'
        return f"seen: {{{hooks[n // 3 % 3]}, {options}}}"

    daemon = start(probe(0))
    with paused(target, "numbered", 500) as load:
        for n in range(1, 51):
            daemon.write(configure(probe(n)))
            daemon.process.send_signal(signal.SIGHUP)
            wait_for(lambda n=n: daemon.log.count("reloaded: 1 of 1") == n, lambda: daemon.log)
    assert_only_hits_in_flight(wrongly_logged(daemon, "seen", int(load.output)), switches=50)


# The third has enough sites for a link. The last reads from bad addresses, which is slow, and its old program runs
# between the new and the old ones of the others.
RESIZED = """
    counted: {{uprobe: "TARGET:call", labels: [arg1], max_series: {0}}}
    timed: {{uprobe: "TARGET:call", latency: {{max_pending: {0}}}}}
    linked:
      {{uprobe: ["TARGET:*a[lpt]*", "TARGET:[efntv]*"], filter: function == call, labels: [arg1], max_series: {0}}}
    slow: {{uprobe: "TARGET:call", labels: {{a: str(arg1 + 1), b: str(arg1 + 2), c: str(arg1 + 3)}}, max_series: {0}}}
""".format
SIZES = (100, 1000, 10)


def resize(daemon, configure):
    for size in SIZES:
        before = daemon.scrape()
        assert daemon.reload(configure(RESIZED(size))).returncode == 0
        assert falls(before, daemon.scrape()) == {}


def totals_of_resized(metrics):
    return [metrics.value(name) for name in ("counted_total", "timed_seconds_count", "linked_total")]


def test_totals_move_whole_to_maps_of_another_size_under_a_thread_that_never_pauses(start, configure, target):
    daemon = start(RESIZED(10))
    with paused(target, "spin") as load:
        resize(daemon, configure)
    metrics = daemon.scrape()
    assert totals_of_resized(metrics) == [int(load.output)] * 3
    assert {gap: n for gap, n in metrics.by("probe_gaps_total", "probe", "reason").items() if n} == {}, daemon.log
    assert "uprobe_multi" in daemon.cli("status").stdout


def test_new_hooks_that_find_no_safe_moment_among_several_threads_count_a_gap(start, configure, target):
    daemon = start(RESIZED(10))
    with contextlib.ExitStack() as stack:
        loads = [stack.enter_context(paused(target, "steady", 200)) for _ in range(3)]
        resize(daemon, configure)
    metrics, made = daemon.scrape(), sum(int(load.output) for load in loads)
    for probe, total in zip(("counted", "timed", "linked"), totals_of_resized(metrics), strict=True):
        assert metrics.value("probe_gaps_total", probe=probe, reason="reload") in range(1, len(SIZES) + 1)
        assert 0 <= made - total <= len(loads) * len(SIZES)


def test_reloads_leave_one_writer_on_a_blocked_log(start, configure, target):
    reading, writing = os.pipe()
    daemon = start('wordy: {uprobe: "TARGET:text", events: {s: str(arg0)}}', stdout=writing)
    os.close(writing)
    for _ in range(4):
        run(target, *("text", "x" * 250) * 500)
        assert daemon.cli("reload").returncode == 0
    with open(reading) as lines:
        assert {json.loads(lines.readline())["s"] for _ in range(2000)} == {"x" * 250}


def test_a_wrong_file_or_a_required_failure_changes_nothing(start, configure, target):
    good = 'calls: {uprobe: "TARGET:call"}'
    daemon = start(good)
    held = daemon.descriptors()
    wrong = daemon.reload(configure('calls: {uprobe: "TARGET:call", lables: [pid]}'))
    assert (wrong.returncode, "perfbpfd.yaml:5:" in wrong.stderr, "did you mean labels" in wrong.stderr) == (
        2,
        True,
        True,
    )
    needy = daemon.reload(configure('other: {uprobe: "TARGET:call"}\nmust: {uprobe: "TARGET:gone", required: true}'))
    assert (needy.returncode, "nothing has changed" in needy.stderr) == (1, True)
    slip = daemon.reload(configure('calls: {uprobe: "TARGET:call", labels: [task.tgdi]}'))
    assert (slip.returncode, "did you mean tgid" in slip.stderr) == (1, True)
    run(target, "count", 3)
    metrics = daemon.scrape()
    assert (metrics.by("probe_recorded_total", "probe"), metrics.value("config_last_reload_successful")) == (
        {"calls": 3},
        0,
    )
    assert daemon.descriptors() == held
    assert daemon.reload(configure(good)).returncode == 0
    assert daemon.scrape().value("config_last_reload_successful") == 1


def test_removed_probes_leave_no_descriptor(start, configure):
    daemon = start("{}")
    assert (
        daemon.reload(configure('all: {uprobe: "TARGET:call", latency: , labels: [unit], events: [pid]}')).returncode
        == 0
    )
    assert daemon.descriptors()
    assert daemon.reload(configure("{}")).returncode == 0
    assert daemon.descriptors() == []


def test_it_follows_a_config_map_by_itself(start, configure, target, tmp_path):
    def publish(version, probes):
        """As the kubelet does: each file is a link through ..data, which is replaced."""
        (folder / version).mkdir(parents=True)
        (folder / version / "perfbpfd.yaml").write_text(configure(probes))
        (folder / "..new").symlink_to(version)
        (folder / "..new").replace(folder / "..data")

    folder, calls = tmp_path / "config", 'calls: {uprobe: "TARGET:call"}'
    publish("..1", calls)
    (folder / "perfbpfd.yaml").symlink_to("..data/perfbpfd.yaml")
    daemon = start("{}", "--config", folder, "--watch-config")
    run(target, "count", 3)
    publish("..2", "calls: [")
    daemon.wait(lambda metrics: metrics.value("config_last_reload_successful") == 0)
    publish("..3", f'{calls}\nnaps: {{uprobe: "TARGET:nap"}}')
    daemon.wait_for_log("reloaded: 2 of 2")
    assert daemon.scrape().value("calls_total") == 3
    assert (daemon.log.count("reload refused"), daemon.log.count("reloaded: ")) == (1, 1)
