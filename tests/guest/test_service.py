"""The shipped unit under systemd: restarts, reloads, modules and CPUs that come and go."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from tests.support.daemon import sh, wait_for
from tests.support.kernel import GETPPID, kprobes, tracing_programs
from tests.support.metrics import falls
from tests.support.service import NAME, Service
from tests.support.workloads import paused, run

CONFIG = f"""
probes:
  calls: {{kprobe: {GETPPID}, filter: "comm == steady, uid < LIMIT", labels: [comm, unit]}}
  timed: {{syscall: getppid, filter: comm == steady, latency: }}
  noted: {{fentry: {GETPPID}, filter: comm == steady || comm == returned, events: [cpu]}}
  skipped: {{kprobe: bpf_fd_array_map_update_elem}}
  faults: {{perf_event: page-faults, filter: "comm == returned, addr == 0x10000000", labels: [cpu]}}
  frames:
    kprobe: dummy_xmit
    filter: ntohs(args.skb.protocol) == 0x88b5
    labels: {{interface: ifname(args.dev.ifindex)}}
"""


@pytest.fixture(scope="module")
def baseline():
    return kprobes(), tracing_programs()


@pytest.fixture(scope="module")
def service(baseline):
    with Service(CONFIG.replace("LIMIT", "1")) as running:
        yield running


@contextlib.contextmanager
def scraping(service):
    scrapes, done = [], threading.Event()

    def scrape():
        while not done.wait(1):
            scrapes.extend(filter(None, [service.try_scrape()]))

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield scrapes
    finally:
        done.set()
        thread.join()


def test_a_probe_waits_for_its_module_and_attaches_at_each_load(service, work):
    assert service.wait().state("frames") == ("waiting", "module")
    for second_name in ("first0", "second0"):
        sh("modprobe dummy numdummies=0 && ip link add quiet0 type dummy && ip link set quiet0 up")
        service.wait(lambda metrics: metrics.value("probe_up", probe="frames"))
        run(work, "frames", "quiet0", 60)
        service.wait()
        sh(f"ip link set quiet0 down && ip link set quiet0 name {second_name} up")
        # The rename reaches the daemon a moment later, so frames go singly until one has the new name.
        sent = 0
        while sent < 40 and not service.wait().value("frames_total", interface=second_name):
            run(work, "frames", second_name, 1)
            sent += 1
        run(work, "frames", second_name, 40 - sent)
        service.wait()
        sh("rmmod dummy")
        metrics = service.wait(lambda metrics: metrics.state("frames") == ("waiting", "module"))
    assert metrics.value("frames_total") == 200
    assert set(metrics.by("frames_total", "interface")) == {"quiet0", "first0", "second0"}


def test_rings_and_samples_follow_a_cpu_off_and_on(service, work):
    for state in "01":
        Path("/sys/devices/system/cpu/cpu1/online").write_text(state)

    def both_arrive(metrics):
        run(work, "cpu", 1, "name", "returned", "getppid", 1, "faults", 1)
        return metrics.value("probe_events_delivered_total", probe="noted") and metrics.value("faults_total", cpu=1)

    service.wait(both_arrive)
    before = service.wait()
    run(work, "cpu", 1, "name", "returned", "getppid", 100, "faults", 100)
    after = service.wait()
    books = after.books("noted")
    assert books["events_delivered"] - before.books("noted")["events_delivered"] == 100
    assert books["recorded"] == books["events_delivered"] + books.get("events_lost", 0)
    assert after.value("faults_total", cpu=1) - before.value("faults_total", cpu=1) == 100


def be_skipped():
    """One hit of the probe `skipped`, whose function runs while the kernel holds probes off."""
    array = bpf.Map.create(bpf.MapSpec("test", bpf.MAP_PERF_EVENT_ARRAY, 4, 4, 1), 1)
    with array.handle, pytest.raises(OSError, match="Bad file descriptor"):
        array.update(bytes(4), b"\xff" * 4)


def test_no_count_is_lost_over_restarts_crashes_and_reloads(service, work):
    attached, first = tracing_programs(), service.wait()
    with paused(work, "cpu", 0, "name", "steady", "steady", 5000) as load, scraping(service) as scrapes:
        for limit, how in enumerate(("restart", "kill", "restart", "kill", "restart"), 2):
            pid = service.show("MainPID")
            if how == "kill":
                os.kill(int(pid), signal.SIGSTOP)
                be_skipped()
            service.systemctl("restart" if how == "restart" else "kill --kill-who=main -s KILL")
            wait_for(
                lambda old=pid: service.show("MainPID") not in (old, "0") and service.show("SubState") == "running"
            )
            service.write(CONFIG.replace("LIMIT", str(limit)))
            service.systemctl("reload")
    metrics, made = service.wait(), int(load.output)
    assert metrics.value("calls_total") == metrics.value("timed_seconds_count") == made, metrics.text
    books = metrics.books("noted")
    assert books["recorded"] == made + first.value("noted_total") == books["events_delivered"] + books["events_lost"]
    # No daemon put a ring into its map, and the two hits that none saw being skipped are on the books.
    missed = [each.value("probe_missed_total", probe="skipped") for each in (first, metrics)]
    assert missed == ([missed[0], missed[0] + 2] if Facts().counts_skipped_hits else [None, None])
    run(work, "name", "returned", "cpu", 0, "getppid", 10, "cpu", 1, "getppid", 10)
    assert service.wait().books("noted")["events_delivered"] == books["events_delivered"] + 20
    # Only the sweeper is loaded anew; every attached program is still the first daemon's.
    assert len(set(attached) - set(tracing_programs())) == 1
    for name in ("calls_total", "timed_seconds_count", "bpf_program_loads_total"):
        seen = [each for each in (*scrapes, metrics) if each.value(name) is not None]
        assert len(seen) > 5
        assert not any(falls(before, after) for before, after in itertools.pairwise(seen))


def test_totals_of_a_waiting_probe_outlast_restarts(service):
    sh("modprobe dummy numdummies=0")
    try:
        assert service.wait(lambda metrics: metrics.value("probe_up", probe="frames")).value("frames_total") == 200
    finally:
        sh("rmmod dummy")


def test_a_wrong_file_fails_the_reload_and_changes_nothing(service):
    service.write("probes: {calls: {kprob: x}}")
    assert subprocess.run(["systemctl", "reload", NAME], capture_output=True).returncode != 0
    metrics = service.wait()
    assert metrics.value("config_last_reload_successful") == 0
    assert metrics.state("calls") == ("attached", "")


def test_stopping_leaves_nothing(service, baseline):
    service.systemctl("stop")
    wait_for(lambda: (kprobes(), tracing_programs()) == baseline, "the kernel to be as it was")
