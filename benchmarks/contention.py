"""What a hit costs while two CPUs count into one series.

The kernel's own timing of programs is a switch for the whole host, so this takes the callers' CPU time
instead. Each probe has site1 to itself in turn, while an empty program on site0 shows the machine's drift.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from perfbpfd.kernel.elf import Binary
from perfbpfd.kprobe_pmu import open_uprobe

ROUNDS, CALLS, TRIES = 50, 1000, 3
ENOUGH_TURNS, MOST_RACES = 30, 100


def _race(program: Path) -> tuple[float, int]:
    """By how many nanoseconds site1 is slower than site0, and how often each was called."""
    turns: tuple[list[float], list[float]] = [], []
    for races in range(1, MOST_RACES + 1):
        for site, cost in workload.run(program, "race", 2, ROUNDS, CALLS):
            turns[int(site)].append(cost)
        if min(map(len, turns)) >= ENOUGH_TURNS:
            return statistics.median(turns[1]) - statistics.median(turns[0]), races * ROUNDS * CALLS * 2
    raise RuntimeError("two CPUs were too seldom free at once; try again on a quieter machine")


def _empty_on(program: Path, name: str) -> AbstractContextManager[object]:
    [function] = Binary(str(program)).functions(name)
    return tools.empty_program(functools.partial(open_uprobe, str(program), function.offset))


def _empty(program: Path) -> float:
    with _empty_on(program, "site1"):
        return _race(program)[0]


def _perfbpfd(program: Path, labelled: bool) -> float:
    probe = {"uprobe": f"{program}:site1", **({"labels": {"key": "arg0"}} if labelled else {})}
    with tools.perfbpfd(program.parent, {"calls": probe}) as daemon:
        cost, calls = _race(program)
        tools.expect_books(daemon, "calls", calls)
    return cost


def _bpftrace(program: Path, labelled: bool) -> float:
    with tools.bpftrace(f"uprobe:{program}:site1 {{ @{'[arg0]' * labelled} = count(); }}") as peer:
        cost, calls = _race(program)
        expect("bpftrace's count", tools.bpftrace_maps(peer)["@"], {"0": calls} if labelled else calls)
    return cost


def _bcc(program: Path, labelled: bool) -> float:
    with tools.bcc("bcc_contention", program, "labelled" if labelled else "plain") as peer:
        peer.read()
        cost, calls = _race(program)
        expect("bcc's count", peer.advance(), calls)
    return cost


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    with _empty_on(program, "site0"):
        floor = statistics.median(_empty(program) for _ in range(TRIES))
        for labelled in (False, True):
            figures = {
                name: round(statistics.median(tool(program, labelled) for _ in range(TRIES)) - floor)
                for name, tool in {"perfbpfd": _perfbpfd, "bpftrace": _bpftrace, "bcc": _bcc}.items()
            }
            yield Row(f"two CPUs on one series, {'labelled' if labelled else 'no labels'}", "ns a hit", {**figures})
