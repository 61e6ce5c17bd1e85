"""What hangs now, and where a call's time went: the oldest pending call, `perfbpfd pending`, and `split`."""

import json
import os
import shutil
import time

import psutil
import pytest

from tests.support.daemon import wait_for
from tests.support.holder import holding
from tests.support.profiles import among, folded
from tests.support.workloads import build

UPDATES = """
updates:
  uprobe: TARGET:update
  labels:
    kind: {value: arg0, map: {7: seventh}}
    comm: comm
    result: retval.as(int)
  latency:
others: {uprobe: "TARGET:spins", latency: {}}
counted: {uprobe: "TARGET:take"}
"""


@pytest.fixture
def target(tmp_path):
    return shutil.copy(build("holder"), tmp_path / "holder")


@pytest.fixture
def process(target):
    with holding(target) as running:
        yield running


def listed(daemon, *arguments):
    done = daemon.cli("pending", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["calls"]


def test_a_thread_that_waits_for_a_lock_shows_with_its_stacks(start, process):
    daemon = start(UPDATES)
    assert daemon.scrape().by("probe_oldest_pending_seconds", "probe") == {"updates": 0, "others": 0}
    assert daemon.cli("pending").stdout == "No timed call is under way.\n"

    before = time.monotonic()
    process.do("lock", 7)
    [call] = wait_for(lambda: [it for it in listed(daemon) if it["thread"]["state"] == "sleeping"])
    after_start = time.monotonic()
    [tid] = {thread.id for thread in psutil.Process(process.pid).threads()} - {process.pid}
    switches = psutil.Process(tid).num_ctx_switches()
    assert (call["probe"], call["labels"], call["tid"]) == ("updates", {"kind": "seventh", "comm": "holder"}, tid)
    assert (call["thread"]["pid"], call["thread"]["comm"]) == (process.pid, "holder")
    assert "futex_wait" in call["thread"]["kernel_stack"]
    own = [frame for frame in call["thread"]["user_stack"] if frame in ("wait_for_lock", "update", "updater")]
    assert own == ["wait_for_lock", "update", "updater"] and "[truncated]" not in call["thread"]["user_stack"]

    least = time.monotonic() - after_start + call["age_seconds"] - 1
    assert least <= daemon.scrape().value("probe_oldest_pending_seconds", probe="updates") <= time.monotonic() - before
    text = daemon.cli("pending", "updates").stdout
    assert f'kind="seventh" comm="holder"  thread {tid} (holder) of process {process.pid}, sleeping\n  kernel  ' in text
    assert psutil.Process(tid).num_ctx_switches() == switches
    assert listed(daemon, "others") == []
    assert "is timing no calls" in daemon.cli("pending", "counted").stderr
    assert "updates" in daemon.cli("pending", "updatse").stderr

    process.do("unlock")
    daemon.wait(lambda metrics: metrics.value("probe_oldest_pending_seconds") == 0)


def test_a_call_whose_process_has_died_does_not_hang(engine, configure, scrape, process):
    engine.apply(configure(UPDATES))
    process.do("lock", 1)
    wait_for(lambda: scrape().value("probe_oldest_pending_seconds") > 0)
    os.kill(process.pid, 9)
    process.end()
    assert scrape().value("probe_oldest_pending_seconds") == 0
    assert engine.pending() == []


def test_a_keyed_pair_has_the_stack_and_the_thread_of_its_start(start, process):
    daemon = start("""
    held:
      uprobe: TARGET:take
      labels: {size: arg1}
      latency: {from: entry, key: [pid, arg0], value: "latency * 0 + arg1", until: {uprobe: "TARGET:give"}}
      profile: [user]
      events: {stack: ustack}
    returned:
      uprobe: TARGET:take
      filter: retval > 1
      latency: {from: return, key: [pid, retval], until: {uprobe: "TARGET:give", key: [pid, arg0]}}
    """)
    process.do("first", 1, 10), process.do("second", 2, 200), process.do("first", 3, 3000)
    calls = listed(daemon, "held", "--limit", 2)
    assert [(it["labels"]["size"], it["tid"], it["is_in_thread"]) for it in calls] == [
        ("10", process.pid, False),
        ("200", process.pid, False),
    ]
    process.do("give_elsewhere", 2), process.do("give_elsewhere", 1)
    assert among(folded(daemon, "held"), "first", "second", "giver", "[lost]") == {"first": 10, "second": 200}
    assert [event["stack"][:2] for event in daemon.events("held", 2)] == [["take", "second"], ["take", "first"]]
    assert daemon.scrape().books("returned") == {"hits": 3, "filtered": 1, "recorded": 1, "pending": 1}


@pytest.mark.parametrize("call", ["spins", "sleeps", "shares", "mixes"])
def test_split_agrees_with_the_threads_own_clocks(engine, configure, scrape, process, call):
    engine.apply(configure(f'calls: {{uprobe: "TARGET:{call}", labels: [comm], latency: {{split: true}}}}'))
    spent = dict.fromkeys(("running", "runnable", "blocked"), 0)

    def agrees():
        """The program's own look at its clocks is outside the call, so a preemption there spoils one try."""
        total, ran, waited = (nanoseconds / 1e9 for nanoseconds in process.do(call))
        metrics, before = scrape(), dict(spent)
        spent.update(metrics.by("calls_spent_seconds_total", "state", comm="holder"))
        assert sum(spent.values()) == pytest.approx(metrics.value("calls_seconds_sum"))
        truth = {"running": ran, "runnable": waited, "blocked": total - ran - waited}
        return {state: spent[state] - before[state] for state in spent} == pytest.approx(truth, abs=0.05 * total)

    assert sum(agrees() for _ in range(5)) >= 3
