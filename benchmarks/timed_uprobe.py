"""All that a timed uprobe adds to a call, the kernel's breakpoints included, for some shapes of function."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect

TURNS, CALLS, TRIES = 40, 1000, 3
# The function of shapes.c, and the compiler's option. The kernel emulates some instructions, and steps through others.
SHAPES = {
    "a function that begins with push": ("framed", "-fcf-protection=none"),
    "a function that begins with endbr64": ("framed", "-fcf-protection=full"),
    "a leaf function": ("leaf", "-fcf-protection=none"),
}


def _nanoseconds(program: Path, function: str) -> float:
    return workload.run(program, function, TURNS, CALLS)[0][0]


def _perfbpfd(program: Path, function: str) -> float:
    with tools.perfbpfd(program.parent, {"calls": {"uprobe": f"{program}:{function}", "latency": {}}}) as daemon:
        taken = _nanoseconds(program, function)
        tools.expect_books(daemon, "calls", TURNS * CALLS)
    return taken


def _bpftrace(program: Path, function: str) -> float:
    entry = f"uprobe:{program}:{function} {{ @since[tid] = nsecs; }}"
    record = "@took = hist(nsecs - @since[tid]); $_ = delete(@since, tid);"
    end = f"uretprobe:{program}:{function} /@since[tid]/ {{ {record} }}"
    with tools.bpftrace(f"{entry} {end}") as peer:
        taken = _nanoseconds(program, function)
        buckets = tools.bpftrace_maps(peer)["@took"]
    expect("bpftrace's calls", sum(bucket["count"] for bucket in buckets), TURNS * CALLS)
    return taken


def measure(folder: Path) -> Iterator[Row]:
    for shape, (function, option) in SHAPES.items():
        program = workload.build("shapes", folder, option)
        # In turns, so that a busy spell of the machine falls on both alike.
        tries = [[tool(program, function) for tool in (_nanoseconds, _perfbpfd, _bpftrace)] for _ in range(TRIES)]
        unprobed, ours, theirs = map(min, zip(*tries, strict=True))
        figures = {"perfbpfd": ours - unprobed, "bpftrace": theirs - unprobed}
        yield Row(f"timing {shape}", "ns per call", figures, "bpftrace's", figures["bpftrace"])
