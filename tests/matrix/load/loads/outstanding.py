"""Loads that keep blocks and descriptors, and one that hangs."""

import os
import subprocess
import time
from pathlib import Path

from tests.matrix.load.registry import load
from tests.matrix.load.rows import between
from tests.support.daemon import PATIENCE, wait_for
from tests.support.freezing import frozen
from tests.support.holder import KEPT_BY_HEAP, holding
from tests.support.workloads import build

OPENER = """
import os, select, socket, subprocess
print(os.getpid(), flush=True), input()
kept = [(open("/dev/null"), socket.socketpair(), select.epoll(), os.pipe(), os.eventfd(0)) for _ in range(20)]
del kept[::3]
subprocess.run("true", capture_output=True)
os.dup2(0, 500), os.dup2(1, 500), os.closerange(20, 40)
print(os.getpid(), flush=True), input()
"""


@load("open_descriptors")
def descriptors(rig):
    unit = rig.unit("python")
    child = unit.start("/usr/bin/python3", "-I", "-S", "-c", OPENER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def count_when_it_waits():
        return len(os.listdir(f"/proc/{int(child.stdout.readline())}/fd"))

    before = count_when_it_waits()
    rig.growth()
    print(file=child.stdin, flush=True)
    true, ours = count_when_it_waits() - before, rig.growth()
    shown = ours.value("open_descriptors_outstanding", unit=unit.name)
    yield ours.row("open_descriptors", "descriptors", shown, true, "/proc/PID/fd")


def _waits_for_thaw(thread):
    return "percpu_rwsem_wait" in Path(f"/proc/{thread}/stack").read_text()


@load("stuck_tasks")
def frozen_file_system(rig):
    unit, (_, point) = rig.unit("mkdir"), rig.disks.file_system("ext4")
    with frozen(point):
        started, child = time.monotonic(), unit.start("mkdir", point / "folder")
        wait_for(lambda: any(map(_waits_for_thaw, unit.threads())), "mkdir to block")
        blocked = time.monotonic()
        rig.daemon.wait(lambda metrics: metrics.value("probe_oldest_pending_seconds", probe="stuck_tasks") > 5)
        thawing = time.monotonic()
    child.wait(PATIENCE)
    true, ours = between(thawing - blocked, time.monotonic() - started), rig.growth()
    count, total = (ours.value(f"stuck_tasks_seconds_{part}", unit=unit.name) for part in ("count", "sum"))
    yield ours.row("stuck_tasks", "waits", count, 1, "mkdir")
    yield ours.row("stuck_tasks", "time", total, true, "the time for which it was frozen")


@load("heap")
def heap(rig):
    """A process that joins the scope is hooked late, and that gap is counted once it has its hooks."""
    unit = rig.unit("holder", profiled=True)
    with holding(build("holder")) as process:
        gaps = rig.read().metrics.value("probe_gaps_total", probe="heap", reason="late") or 0
        unit.set("cgroup.procs", process.pid)
        rig.daemon.wait(lambda metrics: (metrics.value("probe_gaps_total", probe="heap", reason="late") or 0) > gaps)
        process.do("heap", 10)
        ours = rig.growth()
    blocks, size = (10 * sum(column) for column in zip(*KEPT_BY_HEAP.values(), strict=True))
    yield ours.row("heap", "blocks", ours.value("heap_outstanding", unit=unit.name), blocks, "the program")
    yield ours.row("heap", "bytes", ours.value("heap_outstanding_bytes", unit=unit.name), size, "the program")
