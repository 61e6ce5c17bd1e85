"""Events through the rings, and outputs that misbehave."""

import json
import os
import signal
import subprocess
import time

import psutil

from tests.support.daemon import PATIENCE, PERFBPFD, wait_for
from tests.support.workloads import run


def test_records_survive_many_wraps_of_a_small_ring(start, target):
    daemon = start('odd: {uprobe: "TARGET:call", ring_pages: 1, events: {n: arg0, comm: comm, again: arg0 + 1}}')
    began = time.time()
    for round_ in range(1, 41):
        run(target, "cpu", 0, "count", 37)
        assert daemon.scrape().books("odd")["events_delivered"] == 37 * round_
    events = daemon.events("odd", 1480)
    assert [(event["n"], event["comm"], event["again"]) for event in events] == [
        (n, "target", n + 1) for n in range(37)
    ] * 40
    assert began <= events[0]["timestamp"] <= events[-1]["timestamp"] <= time.time()


def test_loss_is_exact_though_no_record_follows_it(start, target):
    daemon = start('burst: {uprobe: "TARGET:call", ring_pages: 1, events: [arg0]}')
    daemon.process.send_signal(signal.SIGSTOP)
    run(target, "count", 20000)
    daemon.process.send_signal(signal.SIGCONT)
    books = daemon.scrape().books("burst")
    assert books["recorded"] == 20000 == books["events_delivered"] + books["events_lost"]
    assert 0 < books["events_delivered"] < 1000


def test_a_blocked_output_stalls_nothing(start, target):
    reading, writing = os.pipe()
    daemon = start('wordy: {uprobe: "TARGET:text", ring_pages: 1024, events: {s: str(arg0)}}', stdout=writing)
    for _ in range(5):
        run(target, *("text", "x" * 250) * 5000)
        metrics = daemon.scrape()
    assert metrics.books("wordy") == {"hits": 25000, "recorded": 25000, "events_delivered": 25000}
    assert metrics.value("probe_events_unwritten_total") > 0
    assert daemon.stop() == 0
    os.close(reading), os.close(writing)


def test_the_log_is_a_private_file_and_reopens_at_reload(start, target, tmp_path):
    daemon = start('seen: {uprobe: "TARGET:call", events: [arg0]}')
    config = daemon.config.read_text().replace("stdout", "events.log")
    log = tmp_path / "events.log"
    for n in (1, 2):
        assert daemon.reload(config).returncode == 0
        run(target, "one", n)
        assert json.loads(wait_for(log.read_text))["arg0"] == n
        assert log.stat().st_mode & 0o777 == 0o600
        log.rename(tmp_path / f"rotated.{n}")


def test_sigusr1_reopens_the_log_and_reads_no_configuration(start, target, tmp_path):
    daemon, log = start('seen: {uprobe: "TARGET:call", events: [arg0]}'), tmp_path / "events.log"
    assert daemon.reload(daemon.config.read_text().replace("stdout", "events.log")).returncode == 0

    def written():
        return log.exists() and log.read_text()

    run(target, "one", 1)
    wait_for(written)
    log.rename(tmp_path / "rotated")
    open_files = psutil.Process(daemon.process.pid).open_files
    assert str(tmp_path / "rotated") in [file.path for file in open_files()]
    daemon.write("probes: [")
    daemon.process.send_signal(signal.SIGUSR1)
    wait_for(lambda: all(file.path != str(tmp_path / "rotated") for file in open_files()))
    run(target, "one", 2)
    assert json.loads(wait_for(written))["arg0"] == 2
    assert daemon.scrape().value("config_last_reload_successful") == 1


def test_the_last_events_are_written_at_stop(start, target):
    daemon = start('last: {uprobe: "TARGET:call", events: [arg0]}')
    run(target, "count", 50)
    assert daemon.stop(signal.SIGINT) == 0
    assert len(daemon.events("last")) == 50


def test_tail_goes_on_until_the_daemon_stops(start, target):
    daemon = start('calls: {uprobe: "TARGET:call", events: [arg0]}')
    command = [*PERFBPFD, "tail", "--json", "--control", daemon.control]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tail:
        assert tail.stderr.readline() == "waiting for events of calls\n"
        run(target, "count", 3)
        assert [json.loads(tail.stdout.readline())["arg0"] for _ in range(3)] == [0, 1, 2]
        daemon.stop()
        assert tail.stderr.read() == "the daemon has stopped\n"


def test_tail_exits_with_0_at_ctrl_c(start, target):
    daemon = start('calls: {uprobe: "TARGET:call", events: [arg0]}')
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", *PERFBPFD, "tail", "--json", "--control", daemon.control]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tail:
        assert tail.stderr.readline() == "waiting for events of calls\n"
        run(target, "one", 7)
        assert json.loads(tail.stdout.readline())["arg0"] == 7
        tail.send_signal(signal.SIGINT)
        assert (tail.wait(PATIENCE), tail.stderr.read()) == (0, "")


def test_tail(start, target):
    daemon = start("""
        calls: {uprobe: "TARGET:call", events: [comm, arg0]}
        other: {uprobe: "TARGET:call", events: [pid]}
    """)
    command = [*PERFBPFD, "tail", "calls", "-n", "2", "--control", daemon.control]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as aligned, subprocess.Popen([*command, "--json"], **pipes) as raw:
        assert aligned.stderr.readline() == raw.stderr.readline() == "waiting for events of calls\n"
        run(target, "name", "\x1b[2Jwipe", "one", 1, "name", "b", "one", 2)
        assert [line[14:] for line in aligned.stdout] == [
            "calls  comm=\\x1b[2Jwipe  arg0=1\n",
            "calls  comm=b            arg0=2\n",
        ]
        assert [json.loads(line)["arg0"] for line in raw.stdout] == [1, 2]
    wrong = daemon.cli("tail", "cals")
    assert (wrong.returncode, "did you mean calls" in wrong.stderr) == (1, True)
