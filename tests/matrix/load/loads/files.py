"""Loads on files: the page cache, ext4 and xfs."""

import mmap
import os
from collections import Counter

from tests.matrix.load import counters, programs
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import fio, fio_seconds, own_calls
from tests.matrix.load.units import FIRST_CPU
from tests.support.daemon import sh

# fio's options for each way to a file.
WAITING = {
    "buffered": "fsync=16",
    "direct": "direct=1 fdatasync=16",
    "splice": "ioengine=splice",
    "io_uring, buffered": "ioengine=io_uring rw=randwrite",
}
# Without force_async, Linux 7.3 submits io_uring's I/O twice here: the slow device refuses what must not wait.
SUBMITTING = {
    "libaio": "ioengine=libaio direct=1 iodepth=32",
    "io_uring": "ioengine=io_uring direct=1 iodepth=4 force_async=1",
}


def _written_file(folder):
    """fio's options for a file that has been written whole."""
    path = folder / "file"
    with path.open("wb", buffering=0) as file:
        file.write(bytes(4 << 20))
        os.fsync(file.fileno())
    return f"filename={path} size=4M"


def _operations(report, only_submits):
    """A job's calls, by the names that the probes give them. It opens its file once."""
    calls = Counter(open=1, sync=report["sync"]["lat_ns"]["N"])
    for operation in ("read", "write"):
        calls["submit" if only_submits else operation] += report[operation]["total_ios"]
    return calls


def _file_system_rows(rig, kind):
    """The device is slow for the job that is timed, and for asynchronous I/O, which else may end within its call."""
    probe = f"{kind}_duration"
    device, point = rig.disks.file_system(kind)
    file = f"{_written_file(point)} rw=randrw"
    units, slow = {way: rig.unit(way) for way in WAITING}, rig.unit("slow", cpus=FIRST_CPU)
    units |= {way: rig.unit(way, cpus=FIRST_CPU) for way in SUBMITTING}
    reports = fio(rig.folder, *((units[way], f"{file} io_size=800k {options}") for way, options in WAITING.items()))
    rig.disks.slow_down(device, 150)
    jobs = [(units[way], f"{file} io_size=400k {options}") for way, options in SUBMITTING.items()]
    *more_reports, timed = fio(rig.folder, *jobs, (slow, f"{file} io_size=64k direct=1 fsync=2"))
    rig.disks.slow_down(device, 0)
    ours = rig.growth()
    for (way, unit), report in zip(units.items(), reports + more_reports, strict=True):
        calls = ours.by(f"{probe}_seconds_count", "operation", unit=unit.name)
        yield ours.row(probe, f"calls by operation, {way}", calls, _operations(report, way in SUBMITTING), "fio")
    true = {operation: fio_seconds(timed, operation) for operation in ("read", "write", "sync")}
    times = {operation: ours.value(f"{probe}_seconds_sum", operation=operation, unit=slow.name) for operation in true}
    yield ours.row(probe, "time by operation", times, seconds(true), "fio", most_per_hit=0.2)


@load("ext4_duration")
def ext4(rig):
    yield from _file_system_rows(rig, "ext4")


@load("xfs_duration")
def xfs(rig):
    yield from _file_system_rows(rig, "xfs")


@load("fsync_duration")
def syncs(rig):
    device, point = rig.disks.file_system("ext4")
    file, units = _written_file(point), {kind: rig.unit(kind, cpus=FIRST_CPU) for kind in (*programs.KINDS, "io_uring")}
    [report] = fio(rig.folder, (units["io_uring"], f"{file} rw=randwrite io_size=400k ioengine=io_uring fsync=2"))
    rig.disks.slow_down(device, 30)
    made = {kind: own_calls(units[kind], kind, "syncs", 2, point / kind) for kind in programs.KINDS}
    rig.disks.slow_down(device, 0)
    ours = rig.growth()
    calls = ours.value("fsync_duration_seconds_count", unit=units["io_uring"].name)
    yield ours.row("fsync_duration", "calls, io_uring", calls, report["sync"]["total_ios"], "fio")
    for kind, (true, took) in made.items():
        calls = ours.by("fsync_duration_seconds_count", "syscall", unit=units[kind].name)
        yield ours.row("fsync_duration", f"calls by name, {kind}", calls, true, "the program")
        total = ours.value("fsync_duration_seconds_sum", unit=units[kind].name)
        yield ours.row("fsync_duration", f"time, {kind}", total, seconds(took), "the program", most_per_hit=took / 4)


@load("page_cache_reads", "page_cache_adds")
def page_cache(rig):
    """fio drops a file from the page cache before each job. Random reads add single pages, so folios can be counted."""
    device, point = rig.disks.file_system("ext4")
    in_memory = rig.folder / "tmpfs"
    sh(f"mkdir {in_memory} && mount -t tmpfs tmpfs {in_memory}")
    rig.callback(sh, f"umount {in_memory}")
    on_disk, on_tmpfs = _written_file(point), _written_file(in_memory)
    ways = {
        "read-ahead": f"{on_disk} rw=read",
        "splice": f"{on_disk} rw=randread io_size=1M ioengine=splice",
        "io_uring": f"{on_disk} rw=randread io_size=1M ioengine=io_uring",
        "tmpfs": f"{on_tmpfs} rw=randread io_size=1M",
        "tmpfs splice": f"{on_tmpfs} rw=randread io_size=1M ioengine=splice",
        "random": f"{on_disk} rw=randread io_size=2M norandommap",
    }
    units = {way: rig.unit(way) for way in ways}
    reports = dict(zip(ways, fio(rig.folder, *((units[way], ways[way]) for way in ways)), strict=True))
    counters.wait_for_memory_stat()
    ours = rig.growth()

    def of(way, metric, **labels):
        return ours.value(f"page_cache_reads_{metric}_total", unit=units[way].name, **labels)

    # io_uring calls twice for a read that misses, unless the data comes at once, so fio cannot count its calls.
    true = {way: report["read"]["total_ios"] for way, report in reports.items() if way != "io_uring"}
    yield ours.row("page_cache_reads", "calls by way", {way: of(way, "calls") for way in true}, true, "fio")
    shown = {way: of(way, "returned_bytes") for way in ways}
    true = {way: report["read"]["io_bytes"] for way, report in reports.items()}
    yield ours.row("page_cache_reads", "returned bytes by way", shown, true, "fio", most_per_hit=4096)
    shown = {way: of(way, "fetched_bytes") for way in ways}
    true = {way: counters.io_stat(units[way], device).get("read", 0) for way in ways}
    yield ours.row("page_cache_reads", "fetched bytes by way", shown, true, "io.stat", most_per_hit=4096)
    misses = {way: true[way] // mmap.PAGESIZE for way in ("random", "splice", "io_uring")}
    shown = {way: of(way, "calls", result="miss") for way in misses}
    yield ours.row("page_cache_reads", "misses by way", shown, misses, "io.stat")
    pages = units["random"].statistic("memory.stat", "file") // mmap.PAGESIZE
    adds = ours.value("page_cache_adds_total", unit=units["random"].name)
    yield ours.row("page_cache_adds", "folios", adds, pages, "memory.stat file")
