"""Loads on block devices, and the waits for them."""

import time

from tests.matrix.load import counters
from tests.matrix.load.growth import difference
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import fio, fio_seconds
from tests.matrix.load.units import LAST_CPU
from tests.support.daemon import sh, wait_for

DISKSTATS = "/proc/diskstats"


def _device_rows(ours, kind, device, before, unit):
    after = counters.diskstats(device)
    true = {name: difference(before[name], after[name]) for name in after}
    requests = ours.by("block_io_duration_seconds_count", "operation", device=device)
    yield ours.row("block_io_duration", f"requests by operation, {kind}", requests, true["requests"], DISKSTATS)
    # The kernel times a device without requests in ticks of 4 ms, and zram is much quicker than that.
    if kind != "zram":
        times = ours.by("block_io_duration_seconds_sum", "operation", device=device)
        longest = max(true["seconds"][operation] / true["requests"][operation] for operation in true["seconds"])
        figure = f"time by operation, {kind}"
        yield ours.row("block_io_duration", figure, times, seconds(true["seconds"]), DISKSTATS, most_per_hit=longest)
    traffic = ours.by("disk_traffic_bytes_total", "operation", device=device)
    yield ours.row("disk_traffic", f"bytes by operation, {kind}", traffic, true["bytes"], DISKSTATS, most_per_hit=4096)
    traffic = ours.by("disk_traffic_bytes_total", "operation", device=device, unit=unit.name)
    true = counters.io_stat(unit, device)
    yield ours.row("disk_traffic", f"a unit's bytes by operation, {kind}", traffic, true, "io.stat", most_per_hit=4096)


@load("block_io_duration", "disk_traffic", "softirq_duration", "hardirq_duration")
def devices(rig):
    """Direct I/O on each kind of device, through libaio and io_uring. On the loop device, requests are merged too."""
    slow, member = rig.disks.mapped(), rig.disks.mapped()
    kinds = {"loop": rig.disks.loop(), "dm": slow, "md": rig.disks.raid(member), "zram": rig.disks.zram()}
    for device in (slow, member):
        rig.disks.slow_down(device, 100)
    units = {kind: rig.unit(kind) for kind in kinds}
    rig.growth()
    before = {kind: counters.diskstats(device) for kind, device in kinds.items()}
    mixed = "direct=1 rw=randrw iodepth=32 size=16M io_size=1M"
    jobs = [(units[kind], f"filename=/dev/{device} {mixed} ioengine=io_uring") for kind, device in kinds.items()]
    merging = "direct=1 rw=rw iodepth=32 iodepth_batch=16 size=8M ioengine=libaio"
    jobs.append((units["loop"], f"filename=/dev/{kinds['loop']} {merging}"))
    fio(rig.folder, *jobs)
    ours = rig.growth()
    for kind, device in kinds.items():
        yield from _device_rows(ours, kind, device, before[kind], units[kind])


@load("block_io_duration")
def flushes(rig):
    """For each sync, diskstats counts a write with no data as well as the flush. No driver sees that write."""
    slow = rig.disks.mapped()
    device, unit = rig.disks.loop_on(f"/dev/{slow}"), rig.unit("fio")
    rig.disks.slow_down(slow, 5)
    rig.growth()
    before = counters.diskstats(device)
    [report] = fio(rig.folder, (unit, f"filename=/dev/{device} direct=1 rw=randwrite size=800k fsync=2"))
    ours, after = rig.growth(), counters.diskstats(device)
    requests, times = (difference(before[name], after[name]) for name in ("requests", "seconds"))
    shown = ours.by("block_io_duration_seconds_count", "operation", device=device)
    yield ours.row("block_io_duration", "flushes", shown.get("flush", 0), requests["flush"], DISKSTATS)
    writes = requests["write"] - report["sync"]["lat_ns"]["N"]
    yield ours.row("block_io_duration", "writes", shown.get("write", 0), writes, f"{DISKSTATS}, less fio's syncs")
    total = ours.value("block_io_duration_seconds_sum", device=device, operation="flush")
    mean = times["flush"] / requests["flush"]
    yield ours.row("block_io_duration", "time of flushes", total, seconds(times["flush"]), DISKSTATS, most_per_hit=mean)


@load("disk_traffic")
def writeback(rig):
    """fio only dirties pages. The kernel's own threads write them, after fio has gone."""
    mounted = {kind: rig.disks.file_system(kind) for kind in ("ext4", "xfs")}
    units = {kind: rig.unit(kind) for kind in mounted}
    fio(
        rig.folder,
        *(
            (units[kind], f"filename={point}/file create_on_open=1 rw=write bs=64k size=8M")
            for kind, (_, point) in mounted.items()
        ),
    )
    sh("sync --file-system " + " ".join(str(point) for _, point in mounted.values()))
    ours = rig.growth()
    for kind, (device, _) in mounted.items():
        traffic = ours.by("disk_traffic_bytes_total", "operation", device=device, unit=units[kind].name)
        true = counters.io_stat(units[kind], device)
        assert true["write"] >= 8 << 20, "the kernel has charged the writeback to another cgroup"
        yield ours.row("disk_traffic", f"a unit's writeback, {kind}", traffic, true, "io.stat", most_per_hit=1 << 20)


@load("slow_syscalls", "off_cpu")
def slow_disk(rig):
    """Each of fio's reads waits for a slow device. It keeps off the daemon's CPU, where it would cause skips."""
    device = rig.disks.mapped()
    rig.disks.slow_down(device, 100)
    reader, sleeper = (rig.unit(name, profiled=True, cpus=LAST_CPU) for name in ("reader", "sleeper"))
    [report] = fio(rig.folder, (reader, f"filename=/dev/{device} direct=1 rw=randread number_ios=40"))
    sleeper.start("dd", f"if=/dev/{device}", "of=/dev/null", "iflag=direct", "bs=4k")
    wait_for(sleeper.threads, "dd to start")
    time.sleep(3)
    sleeper.freeze()
    ours = rig.growth()
    count, total = (
        ours.value(f"slow_syscalls_seconds_{part}", unit=reader.name, syscall="pread64") for part in ("count", "sum")
    )
    yield ours.row("slow_syscalls", "calls", count, report["read"]["total_ios"], "fio")
    yield ours.row("slow_syscalls", "time", total, seconds(fio_seconds(report, "read")), "fio", most_per_hit=0.11)
    true = seconds(counters.sleep_time(sleeper) + counters.run_delay(sleeper))
    total = ours.value("off_cpu_seconds_sum", unit=sleeper.name)
    yield ours.row("off_cpu", "time", total, true, "/proc/PID/sched: sleep + run delay", most_per_hit=0.11)
