"""Loads that fault pages in, and run short of memory."""

import time

from tests.matrix.load import counters
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import fio, own_calls, stress_ng
from tests.support.daemon import wait_for


@load("page_fault_profile")
def page_faults(rig):
    """Some pages are touched, and others are faulted in by the kernel, as for mlock and MAP_POPULATE."""
    unit = rig.unit("stress", profiled=True)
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


@load("reclaim_stall")
def reclaim(rig):
    """fio reads more through the page cache than its unit has room for."""
    unit, device = rig.unit("fio"), rig.disks.loop(256)
    unit.set("memory.max", "64M")
    unit.start("fio", "--name=reader", f"--filename=/dev/{device}", "--bs=1M", "--time_based", "--runtime=300")
    wait_for(lambda: unit.statistic("memory.events", "max"), "fio to run short of memory")
    time.sleep(3)
    unit.freeze()
    ours, (stalls, stalled) = rig.growth(), counters.reclaim_delay(unit)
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
