"""The bundled probe `heap`: its cost for each allocation beside its peers', and with a million blocks outstanding."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from perfbpfd.compiling.loaders import toolchain
from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import Daemon, get, sh, wait_for

PAIRS, TRIES, KEPT, FEW, MANY = 100_000, 3, 100, 1000, 1_000_000
LIBC = f"/usr/lib/{MACHINE}-linux-gnu/libc.so.6"
REDIS_KEYS, REDIS_VALUE_SIZES = 20_000, (100, 1000, 8100)
_BPFTRACE = f"""
uprobe:{LIBC}:malloc /pid == PID/ {{ @size[tid] = arg0; }}
uretprobe:{LIBC}:malloc /@size[tid]/ {{ @blocks[retval] = (@size[tid], ustack); $_ = delete(@size, tid); }}
uprobe:{LIBC}:free /pid == PID/ {{ $_ = delete(@blocks, arg0); }}
"""
# What memleak needs of the kernel's headers beyond our own stand-ins for them.
_MEMLEAK_HEADER = "#define roundup_pow_of_two(number) (1 << (32 - __builtin_clz((number) - 1)))\n"


class _Allocator:
    """A running workloads/allocations.c."""

    def __init__(self, program: Path) -> None:
        self._child = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self._child.pid
        self.do("pairs", 1)

    def do(self, command: str, count: int) -> float:
        """The seconds of CPU that it took."""
        assert self._child.stdout
        print(command, count, file=self._child.stdin, flush=True)
        return int(self._child.stdout.readline()) / 1e9

    def close(self) -> None:
        self._child.communicate()


def _heap(folder: Path, pid: int, **options: object) -> Daemon:
    return tools.perfbpfd(folder, {"heap": {"only": {"pid": pid}, **options}}, include=["heap"])


def _microseconds_per_pair(allocator: _Allocator, tool: int | None) -> float:
    """In the workload, and in the tool with its children. The first turn is left out, as it meets new stacks."""

    def of_tool() -> float:
        family = [psutil.Process(tool), *psutil.Process(tool).children(recursive=True)] if tool else []
        return sum(tools.cpu_seconds(each.pid) for each in family)

    def turn() -> float:
        before = of_tool()
        return allocator.do("pairs", PAIRS) + of_tool() - before

    turn()
    best = min(turn() for _ in range(TRIES))
    allocator.do("keep", KEPT)
    return 1e6 * best / PAIRS


def _with_perfbpfd(allocator: _Allocator, folder: Path) -> float:
    with _heap(folder, allocator.pid) as daemon:
        taken = _microseconds_per_pair(allocator, daemon.process.pid)
        expect("perfbpfd's blocks", daemon.scrape().value("heap_outstanding"), KEPT)
    return taken


def _with_bpftrace(allocator: _Allocator, _: Path) -> float:
    with tools.bpftrace(_BPFTRACE.replace("PID", str(allocator.pid)), "-p", str(allocator.pid)) as peer:
        taken = _microseconds_per_pair(allocator, peer.pid)
        expect("bpftrace's blocks", len(tools.bpftrace_maps(peer)["@blocks"]), KEPT)
    return taken


def _with_memleak(allocator: _Allocator, folder: Path) -> float:
    report = folder / "memleak.txt"
    command = [toolchain.interpreters()[0], "-u", "/usr/sbin/memleak-bpfcc", "-p", str(allocator.pid)]
    with tempfile.TemporaryDirectory() as stubs, report.open("w") as output:
        toolchain.write_stubs(Path(stubs))
        Path(stubs, "include/uapi/linux/ptrace.h").write_text(_MEMLEAK_HEADER)
        with contextlib.closing(tools.Peer(command, {"BCC_KERNEL_SOURCE": stubs}, output.fileno())) as peer:
            wait_for(lambda: "Top 10 stacks" in report.read_text(), "memleak's first report", 60)
            taken = _microseconds_per_pair(allocator, peer.pid)
            wait_for(lambda: f"{24 * KEPT} bytes in {KEPT} allocations" in report.read_text(), "memleak's blocks", 30)
    return taken


def _per_allocation(program: Path) -> Row:
    ways: dict[str, Callable[[_Allocator, Path], float]] = {
        "perfbpfd": _with_perfbpfd,
        "bpftrace": _with_bpftrace,
        "memleak": _with_memleak,
    }
    figures: dict[str, float] = {}
    # In turns, so that a busy spell of the machine falls on all alike.
    for tool, way in [*ways.items()] * 2:
        with contextlib.closing(_Allocator(program)) as allocator:
            taken = way(allocator, program.parent)
        figures[tool] = min(figures.get(tool, taken), taken)
    best_peer = min(figures["bpftrace"], figures["memleak"])
    return Row("a malloc and its free", "CPU µs", figures, "the better peer's", best_peer)


def _milliseconds(daemon: Daemon, path: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        expect(f"the status of {path}", get(daemon.port, path).status, 200)
        return 1000 * (time.perf_counter() - began)

    return min(once() for _ in range(5))


def _with_many_blocks(program: Path) -> Iterator[Row]:
    paths = {"a scrape": "/metrics", "a profile": "/profile/heap", "a profile with `older`": "/profile/heap?older=1ms"}
    with contextlib.closing(_Allocator(program)) as allocator, _heap(program.parent, allocator.pid) as daemon:
        for command in ("keep", "pairs"):
            allocator.do(command, FEW)
        tools.wait_for_rest(daemon)
        with_few = {what: _milliseconds(daemon, path) for what, path in paths.items()}
        before = daemon.scrape().value("probe_map_bytes")
        allocator.do("keep", MANY - FEW)
        expect("perfbpfd's blocks", daemon.scrape().value("heap_outstanding"), MANY)
        for what, path in paths.items():
            yield Row(f"{what}, {FEW:,} blocks", "ms", {"perfbpfd": with_few[what]})
            limit = None if "older" in path else 2 * with_few[what]
            yield Row(f"{what}, {MANY:,} blocks", "ms", {"perfbpfd": _milliseconds(daemon, path)}, "twice that", limit)
        tools.wait_for_rest(daemon)
        # The maps are measured at the sweep after the one that has seen them grow.
        after = daemon.wait(lambda metrics: metrics.value("probe_map_bytes") > before + 80 * MANY)
    yield Row(
        "kernel memory of a block", "bytes", {"perfbpfd": (after.value("probe_map_bytes") - before) / (MANY - FEW)}
    )
    yield Row("kernel memory of the probe with few blocks", "MB", {"perfbpfd": before / 1e6})


def _size_class(size: int) -> int:
    """The size to which jemalloc rounds a request. Above 64 bytes, each doubling has four."""
    step = 8 if size <= 8 else max(16, 2 ** (size - 1).bit_length() // 8)
    return math.ceil(max(size, 1) / step) * step


def _redis(folder: Path) -> Iterator[Row]:
    """Redis counts the sizes to which jemalloc rounds, and `heap` those that were asked for."""
    client = f"redis-cli -s {folder}/redis.sock"
    command = ["redis-server", "--port", "0", "--unixsocket", f"{folder}/redis.sock", "--save", ""]
    with contextlib.closing(tools.Peer(command, {}, subprocess.DEVNULL)) as server:
        wait_for(lambda: os.path.exists(f"{folder}/redis.sock"), "Redis to listen")
        # Redis calls malloc(size), calloc(1, size) and realloc(block, size).
        with _heap(folder, server.pid, labels={"size": "(arg0 if function == malloc else arg1).as(u64)"}) as daemon:

            def figures() -> list[float]:
                [own] = re.findall(r"^used_memory:(\d+)", sh(f"{client} info memory"), re.MULTILINE)
                metrics = daemon.scrape()
                blocks = metrics.by("heap_outstanding", "size")
                rounded = sum(count * _size_class(int(size)) for size, count in blocks.items())
                return [metrics.value("heap_outstanding_bytes") or 0, rounded, int(own)]

            figures()  # the first INFO allocates its own statistics, after it has answered
            for size in REDIS_VALUE_SIZES:
                before = figures()
                sh(f"redis-benchmark -s {folder}/redis.sock -q -c 1 -n {REDIS_KEYS} -r 100000000 -d {size} -t set")
                asked, rounded, own = ((now - earlier) / 1e3 for now, earlier in zip(figures(), before, strict=True))
                what = f"Redis grows by {REDIS_KEYS:,} values of {size:,} bytes"
                yield Row(
                    what, "kB", {"perfbpfd": asked, "its blocks, rounded": rounded, "Redis": own}, should_agree=True
                )


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("allocations", folder, "-fno-omit-frame-pointer")
    yield _per_allocation(program)
    yield from _with_many_blocks(program)
    yield from _redis(folder)
