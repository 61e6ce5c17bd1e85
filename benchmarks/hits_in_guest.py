"""The guest's half of `hits`: python -m benchmarks.hits_in_guest WORKLOAD

Leaves in $OUT/hits.json the instructions of a call under each tool and case.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.hit_cases import CASES, THREE_MEASURES, Case
from benchmarks.results import expect
from perfbpfd.kernel import bpf, program_info
from perfbpfd.kprobe_pmu import open_kprobe

PASSES, CALLS_A_RUN = 20, 100
CALLS = PASSES * 1000

# A case's name, and the instructions of a call in the first pass and in later ones.
Costs = Iterator[tuple[str, dict[str, float]]]


def instructions(program: Path, case: Case) -> dict[str, float]:
    """Interrupts only ever add, so each run of calls counts with its best pass. The first has no second chance."""
    first, *later = workload.run(program, case.syscall, PASSES)
    settled = statistics.mean(map(min, zip(*later, strict=True)))
    return {"first": statistics.median(first) / CALLS_A_RUN, "settled": settled / CALLS_A_RUN}


def empty(program: Path) -> Costs:
    for name, case in CASES.items():
        with contextlib.ExitStack() as stack:
            openers = [functools.partial(open_kprobe, case.function, 0, end) for end in {False, case.timed}]
            loaded = [stack.enter_context(tools.empty_program(opener)) for opener in openers]
            cost = instructions(program, case)
            # Counting runs costs instructions, so it has a round of its own.
            with bpf.enable_run_time_statistics():
                instructions(program, case)
            for each in loaded:
                expect(f"runs of the empty program for {name}", program_info.statistics(each).runs, CALLS)
        yield name, cost


def perfbpfd(program: Path) -> Costs:
    probes = {name: {"kprobe": case.function, **case.perfbpfd} for name, case in CASES.items()}
    # Starting with them all compiles them in one run; each reload then takes one from the cache.
    with tempfile.TemporaryDirectory() as folder, tools.perfbpfd(Path(folder), probes) as daemon:
        for name, case in CASES.items():
            # A kprobe that has ever shared its address keeps a slower handler, so the address is cleared first.
            tools.reload(daemon, {})
            tools.reload(daemon, {name: probes[name]})
            cost = instructions(program, case)
            tools.expect_books(daemon, name, CALLS)
            expect(f"perfbpfd's series of {name}", daemon.scrape().value("probe_series", probe=name), case.series)
            yield name, cost


def three_measures(program: Path) -> Costs:
    case = CASES["by_comm"]
    hook = {"kprobe": case.function, **case.perfbpfd}
    forms = {
        "one_probe": {"shared": {**hook, "metrics": THREE_MEASURES}},
        "three_probes": {name: {**hook, **measure} for name, measure in THREE_MEASURES.items()},
    }
    with tempfile.TemporaryDirectory() as folder, tools.perfbpfd(Path(folder), {}) as daemon:
        for form, probes in forms.items():
            tools.reload(daemon, {})
            tools.reload(daemon, probes)
            cost = instructions(program, case)
            for name in probes:
                tools.expect_books(daemon, name, CALLS)
            yield form, cost


def bpftrace(program: Path) -> Costs:
    for name, case in CASES.items():
        with tools.bpftrace(case.bpftrace.replace(":F", f":{case.function}")) as peer:
            cost = instructions(program, case)
            counted = tools.bpftrace_maps(peer)["@"]
        if case.timed:
            counts = [sum(bucket["count"] for bucket in counted)]
        else:
            counts = list(counted.values()) if isinstance(counted, dict) else [counted]
        expect(f"bpftrace's hits and series of {name}", (sum(counts), len(counts)), (CALLS, case.series))
        yield name, cost


def bcc(program: Path) -> Costs:
    with tools.bcc("bcc_hits", *(f"{name}:{case.function}" for name, case in CASES.items())) as peer:
        for name, case in CASES.items():
            peer.read()
            cost = instructions(program, case)
            expect(f"bcc's hits and series of {name}", peer.advance(), [CALLS, case.series])
            yield name, cost


def main(program: Path) -> None:
    clock = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource").read_text().strip()
    print(f"guest: Linux {platform.release()}, clock {clock}", flush=True)
    costs: dict[str, dict[str, dict[str, float]]] = {}
    for tool in (empty, perfbpfd, three_measures, bpftrace, bcc):
        for name, cost in tool(program):
            print(f"guest: {tool.__name__}, {name}: {cost['settled']:.1f} instructions a call in all", flush=True)
            costs.setdefault(tool.__name__, {})[name] = cost
    Path(os.environ["OUT"], "hits.json").write_text(json.dumps(costs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
