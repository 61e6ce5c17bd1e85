"""What a user stack costs the daemon and its unwinder, beside perf on the same samples."""

from __future__ import annotations

import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from tests.support.daemon import fronts_of, wait_for
from tests.support.profiles import among, folded, held

# As on 64 CPUs at 19 samples per second.
RATE, SECONDS = 1200, 60
CALLS = RATE * SECONDS
EVENT = "perfbpfd_bench:leaf"


def with_unwinder(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children() if child not in fronts_of(pid))]


def _own_seconds(folder: Path, program: Path, command: tuple[object, ...]) -> float:
    """From before the first sample until the folded text has arrived."""
    with held(*command, RATE, CALLS) as process:
        probe = {"uprobe": f"{program}:leaf", "profile": "user", "only": {"pid": process.pid}}
        with tools.perfbpfd(folder, {"calls": probe}) as daemon:
            pids = with_unwinder(daemon.process.pid)
            before = sum(map(tools.cpu_seconds, pids))
            process.run()
            stacks = folded(daemon, "calls")
            seconds = sum(map(tools.cpu_seconds, pids)) - before
    expect("the whole stacks", among(stacks, "_start", "leaf", "[lost]"), {"_start;leaf": CALLS})
    return seconds


def seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _perfs_seconds(folder: Path, program: Path, command: tuple[object, ...]) -> list[float]:
    """Of `perf record` and `perf script`: as that comes, and at its cheapest. The program's own time is left out."""
    data = folder / f"{program.name}.data"
    subprocess.run(["perf", "probe", "-q", "-x", program, f"{EVENT}=leaf"], check=True)
    try:
        with held(*command, RATE, CALLS) as process:
            # With perf's default of 8 KiB, Python's stacks would end early.
            record = ["perf", "record", "-N", "-m", "8M", "--call-graph", "dwarf,16384", "-e", EVENT, "-o", str(data)]
            with subprocess.Popen([*record, "-p", str(process.pid)], stderr=subprocess.DEVNULL) as recorder:
                wait_for(lambda: data.exists() and data.stat().st_size, "perf to start")
                process.run()
                before = seconds_of_children()
                recorder.wait()
    finally:
        subprocess.run(["perf", "probe", "-q", "-d", EVENT], check=True)
    recording, seconds = seconds_of_children() - before, []
    for options in ((), ("--no-inline", "-F", "ip,sym")):
        before = seconds_of_children()
        text = subprocess.check_output(["perf", "script", *options, "-i", data], text=True, stderr=subprocess.DEVNULL)
        seconds.append(recording + seconds_of_children() - before)
        # It may miss the first few.
        expect("perf having 99% of the stacks", text.count(" _start") >= 0.99 * CALLS, True)
    return seconds


def _rows(what: str, folder: Path, program: Path, *command: object) -> Iterator[Row]:
    seconds = _own_seconds(folder, program, command), *_perfs_seconds(folder, program, command)
    own, usual, least = (1e6 * each / CALLS for each in seconds)
    yield Row(f"a user stack {what}", "CPU µs", {"perfbpfd": own, "perf": usual}, "a fifth of perf's", usual / 5)
    yield Row("the same, perf with names alone", "CPU µs", {"perfbpfd": own, "perf": least})


def measure(folder: Path) -> Iterator[Row]:
    program, library = workload.build("tangle", folder), folder / "libtangle.so"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-o", library, workload.SOURCES / "tangle.c"], check=True)
    yield from _rows(
        "in Debian's python3", folder, library, "/usr/bin/python3", workload.SOURCES / "tangle.py", library
    )
    yield from _rows("in a small C program", folder, program, program)
