"""Loads that fault pages in, make garbage, and run short of memory."""

import json

from tests.matrix.load import counters
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import fio, own_calls, stress_ng
from tests.matrix.load.units import FIRST_CPU, LAST_CPU
from tests.support.daemon import sh, wait_for
from tests.support.workloads import SOURCES, paused


@load("page_fault_profile")
def page_faults(rig):
    """Some pages are touched, and others are faulted in by the kernel, as for mlock and MAP_POPULATE."""
    unit = rig.unit("stress", profiled=True, cpus=LAST_CPU)
    touching = "--fault 1 --fault-ops 50 --mmap 1 --mmap-ops 2 --mmap-bytes 1M"
    unit.run(*stress_ng(f"{touching} --vm 1 --vm-ops 8 --vm-bytes 4M --vm-method write64 --vm-populate"))
    ours, true = rig.growth(), unit.faults("min_flt") + unit.faults("maj_flt")
    faults = ours.value("page_fault_profile_total", unit=unit.name)
    yield ours.row("page_fault_profile", "faults", faults, true, "getrusage: min_flt + maj_flt")


@load("major_faults")
def major_faults(rig):
    touched, locked, writer = rig.unit("touched"), rig.unit("locked"), rig.unit("writer")
    _, point = rig.disks.file_system("ext4")
    file = f"filename={point}/file size=8M"
    fio(
        rig.folder,
        (writer, f"{file} rw=write bs=1M end_fsync=1"),
        (touched, f"{file} rw=randread ioengine=mmap io_size=1M"),
    )
    own_calls(locked, "64-bit", "locked_pages", 3, point / "file")
    counters.wait_for_memory_stat()
    ours = rig.growth()
    for figure, unit in (("faults, mmap", touched), ("faults, mlock", locked)):
        faults, true = ours.value("major_faults_total", unit=unit.name), unit.statistic("memory.stat", "pgmajfault")
        yield ours.row("major_faults", figure, faults, true, "memory.stat pgmajfault")


@load("gc_pauses")
def garbage(rig):
    """Python joins its unit once it has started, which collects too."""
    unit = rig.unit("garbage")
    with paused("/usr/bin/python3", "-I", "-S", SOURCES / "garbage.py", 200_000) as child:
        unit.set("cgroup.procs", child.pid)
    ours, true = rig.growth(), sum(json.loads(child.output)["counts"])
    collections = ours.value("gc_pauses_seconds_count", unit=unit.name)
    yield ours.row("gc_pauses", "collections", collections, true, "gc.callbacks")


def _swap_in_and_freeze(unit, faults):
    wait_for(lambda: unit.statistic("memory.stat", "pgmajfault") >= faults, "stress-ng to swap")
    unit.freeze()
    counters.wait_for_memory_stat()


@load("reclaim_stall", "major_faults")
def swapping(rig):
    """stress-ng uses more memory than its unit has, and the rest is swapped to zram."""
    device = rig.disks.zram()
    sh(f"mkswap /dev/{device} && swapon /dev/{device}")
    rig.callback(sh, f"swapoff /dev/{device}")
    unit = rig.unit("stress", cpus=FIRST_CPU)
    unit.set("memory.max", "24M")
    unit.start(*stress_ng("--vm 1 --vm-bytes 32M --vm-keep --vm-method rand-set --vm-madvise nohugepage"))
    _swap_in_and_freeze(unit, 1)
    rig.growth()
    before = counters.reclaim_delay(unit)
    faults_before = unit.statistic("memory.stat", "pgmajfault")
    unit.thaw()
    _swap_in_and_freeze(unit, faults_before + 3000)
    assert not unit.statistic("memory.events", "oom_kill"), "a thread has taken its figures with it"
    ours = rig.growth()
    stalls, stalled = (now - then for now, then in zip(counters.reclaim_delay(unit), before, strict=True))
    count, total = (
        ours.value(f"reclaim_stall_seconds_{part}", unit=unit.name, shortage="cgroup") for part in ("count", "sum")
    )
    yield ours.row("reclaim_stall", "stalls", count, stalls, "taskstats freepages_count")
    yield ours.row(
        "reclaim_stall",
        "time",
        total,
        seconds(stalled),
        "taskstats freepages_delay_total",
        most_per_hit=stalled / stalls,
    )
    faults = ours.value("major_faults_total", unit=unit.name)
    true = unit.statistic("memory.stat", "pgmajfault") - faults_before
    yield ours.row("major_faults", "faults, swap", faults, true, "memory.stat pgmajfault")
