"""Reloading changes only what differs."""

import json
import os
import signal
from pathlib import Path

from tests.support.workloads import paused, run


def program_ids(daemon):
    infos = (path.read_text() for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir() if path.exists())
    return sorted(line for info in infos for line in info.splitlines() if line.startswith("prog_id"))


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


def test_a_changed_probe_sends_no_event_twice(start, configure, target):
    daemon = start('timed: {uprobe: "TARGET:call", events: [arg1]}')
    with paused(target, "steady", 200) as load:
        daemon.reload(configure('timed: {uprobe: "TARGET:call", events: [arg2]}\nslow: {uretprobe: "TARGET:n*"}'))
    assert daemon.stop() == 0
    assert 0 < len(daemon.events("timed")) <= int(load.output)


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
