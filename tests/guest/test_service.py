"""The shipped unit under systemd: restarts, reloads, modules and CPUs that come and go."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from tests.support.daemon import fronts_of, sh, wait_for
from tests.support.kernel import GETPPID, leaving_nothing, programs, tracing_programs
from tests.support.service import NAME, Service, assert_none_falls, scraping
from tests.support.workloads import build, paused, run

pytestmark = pytest.mark.one_kernel(2)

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
def service():
    """At the end, stopping the unit must take all that it attached out of the kernel."""
    with leaving_nothing() as added, Service(CONFIG.replace("LIMIT", "1")) as running:
        yield running
        assert added()


@contextlib.contextmanager
def dummy_interface(service):
    """The module dummy is loaded, with its interface quiet0, and the probe `frames` is attached."""
    sh("modprobe dummy numdummies=0 && ip link add quiet0 type dummy && ip link set quiet0 up")
    try:
        service.wait(lambda metrics: metrics.value("probe_up", probe="frames"))
        yield
        service.wait()
    finally:
        sh("rmmod dummy")
    service.wait(lambda metrics: metrics.state("frames") == ("waiting", "module"))


def growth(before, after, name, **labels):
    return (after.value(name, **labels) or 0) - (before.value(name, **labels) or 0)


def test_a_probe_waits_for_its_module_and_attaches_at_each_load(service, work):
    before = service.wait()
    assert before.state("frames") == ("waiting", "module")
    for second_name in ("first0", "second0"):
        with dummy_interface(service):
            run(work, "frames", "quiet0", 60)
            service.wait()
            sh(f"ip link set quiet0 down && ip link set quiet0 name {second_name} up")
            # The rename reaches the daemon a moment later, so frames go singly until one has the new name.
            sent = 0
            while sent < 40 and not service.wait().value("frames_total", interface=second_name):
                run(work, "frames", second_name, 1)
                sent += 1
            run(work, "frames", second_name, 40 - sent)
    after = service.wait()
    assert growth(before, after, "frames_total") == 200
    assert set(after.by("frames_total", "interface")) == {"quiet0", "first0", "second0"}


def test_rings_and_samples_follow_a_cpu_off_and_on(service, work):
    first = service.wait()
    for state in "01":
        Path("/sys/devices/system/cpu/cpu1/online").write_text(state)

    def both_arrive(metrics):
        run(work, "cpu", 1, "name", "returned", "getppid", 1, "faults", 1)
        delivered = growth(first, metrics, "probe_events_delivered_total", probe="noted")
        return delivered and growth(first, metrics, "faults_total", cpu=1)

    service.wait(both_arrive)
    before = service.wait()
    run(work, "cpu", 1, "name", "returned", "getppid", 100, "faults", 100)
    after = service.wait()
    books = after.books("noted")
    assert growth(before, after, "probe_events_delivered_total", probe="noted") == 100
    assert books["recorded"] == books["events_delivered"] + books.get("events_lost", 0)
    assert growth(before, after, "faults_total", cpu=1) == 100


def be_skipped():
    """One hit of the probe `skipped`, whose function runs while the kernel holds probes off."""
    array = bpf.Map.create(bpf.MapSpec("test", bpf.MAP_PERF_EVENT_ARRAY, 4, 4, 1), 1)
    with array.handle, pytest.raises(OSError, match="Bad file descriptor"):
        array.update(bytes(4), b"\xff" * 4)


def test_no_count_is_lost_over_restarts_crashes_and_reloads(service, work):
    with dummy_interface(service):
        run(work, "frames", "quiet0", 10)
    # A probe reads as waiting a moment before its program is closed.
    wait_for(lambda: "frames" not in {program.get("name") for program in programs().values()})
    attached, first = tracing_programs(), service.wait()
    with paused(work, "cpu", 0, "name", "steady", "steady", 20_000) as load, scraping(service.try_scrape, 2) as scrapes:
        for limit, how in enumerate(("kill", "restart", "kill"), 2):
            pid = service.show("MainPID")
            if how == "kill":
                os.kill(int(pid), signal.SIGSTOP)
                be_skipped()
            service.systemctl("restart" if how == "restart" else "kill --kill-who=main -s KILL")
            wait_for(lambda old=pid: service.show("MainPID") not in (old, "0"), "systemd to start the next daemon")
            # This joins the start that is under way, and returns when the daemon is ready.
            service.systemctl("start")
            seen = len(scrapes)
            service.write(CONFIG.replace("LIMIT", str(limit)))
            service.systemctl("reload")
            wait_for(lambda seen=seen: len(scrapes) > seen, "a scrape of this daemon")
    metrics, made = service.wait(), int(load.output)
    assert metrics.value("calls_total") == metrics.value("timed_seconds_count") == made, metrics.text
    books = metrics.books("noted")
    assert books["recorded"] == made + first.value("noted_total") == books["events_delivered"] + books["events_lost"]
    # No daemon put a ring into its map, and the two hits that none saw being skipped are on the books.
    missed = [each.value("probe_missed_total", probe="skipped") for each in (first, metrics)]
    assert missed == ([missed[0], missed[0] + 2] if Facts().counts_skipped_hits else [None, None])
    run(work, "name", "returned", "cpu", 0, "getppid", 10, "cpu", 1, "getppid", 10)
    assert service.wait().books("noted")["events_delivered"] == books["events_delivered"] + 20
    # Only the daemon's own helpers are loaded anew; every attached program is the first daemon's.
    # Which maps have a program to walk or to edit them depends on what the daemon has had to do so far.
    gone = sorted(attached[number] for number in attached.keys() - tracing_programs())
    helpers = [name for name in gone if name not in ("pb_walker", "pb_editor")]
    assert helpers == ["pb_reader"] * Facts().counts_skipped_hits + ["pb_sweeper"]
    # The probe that waited for its module all the while has kept its totals too.
    with dummy_interface(service):
        assert service.wait().value("frames_total") == first.value("frames_total") >= 10
    assert_none_falls([first, *scrapes, metrics])


def test_a_wrong_file_fails_the_reload_and_changes_nothing(service):
    service.write("probes: {calls: {kprob: x}}")
    reload = subprocess.run(["systemctl", "reload", NAME], capture_output=True)
    # Another test may restart the daemon.
    service.write(CONFIG.replace("LIMIT", "1"))
    assert reload.returncode != 0
    metrics = service.wait()
    assert metrics.value("config_last_reload_successful") == 0
    assert metrics.state("calls") == ("attached", "")


def test_the_front_has_none_of_the_units_capabilities(service):
    service.wait()
    [front] = fronts_of(int(service.show("MainPID")))
    status = Path(f"/proc/{front.pid}/status").read_text()
    assert set(re.findall(r"^Cap(?:Inh|Prm|Eff|Amb):\s*(\w+)", status, re.MULTILINE)) == {"0" * 16}
    daemons_filters = Path(f"/proc/{service.show('MainPID')}/status").read_text().partition("Seccomp_filters:")[2]
    assert f"Seccomp_filters:\t{int(daemons_filters.split()[0]) + 1}\n" in status


def test_a_uprobe_reaches_the_hosts_tmp_a_container_and_a_replaced_program(service, tmp_path):
    program, other = (shutil.copy(build("target"), tmp_path / name) for name in ("program", "other"))
    own_copy = f"mount --bind {other} {program} && exec {program} wait count 20"
    with contextlib.ExitStack() as running:
        running.enter_context(paused(program, "wait", "count", 100))
        os.replace(shutil.copy(other, f"{program}.new"), program)
        running.enter_context(paused("unshare", "-m", "sh", "-c", own_copy))
        service.write(CONFIG.replace("LIMIT", "1") + f"  mapped: {{uprobe: '{program}:call'}}")
        service.systemctl("reload")
        run(program, "count", 3)
    metrics = service.wait()
    assert (metrics.value("mapped_total"), metrics.value("probe_gaps_total", probe="mapped")) == (123, 0)
