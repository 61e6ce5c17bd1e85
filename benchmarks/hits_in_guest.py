"""The guest's half of `hits`: python -m benchmarks.hits_in_guest FOLDER/TOOL[+TOOL] [JOB]...

FOLDER has the programs. $OUT/TOOL.json gets the instructions of each bare workload, and those that each job adds.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.jobs import JOBS, ROUND_TRIP, Job
from benchmarks.results import expect

PASSES, CALLS_A_PASS, CALLS_A_RUN = 20, 1000, 100
CALLS = PASSES * CALLS_A_PASS

Jobs = dict[str, Job]
# A job's name, and the instructions of one call under it.
Costs = Iterator[tuple[str, float]]


def instructions(folder: Path, kind: str) -> float:
    """Of one call of a workload. The first pass only warms up."""
    if kind == ROUND_TRIP:
        _, *passes = workload.run(folder / "round_trips", PASSES)
        return statistics.median(time for [time] in passes) / CALLS_A_PASS
    # Interrupts only ever add, so each run of calls counts with its best pass.
    _, *passes = workload.run(folder / "syscalls", kind, PASSES)
    return statistics.mean(map(min, zip(*passes, strict=True))) / CALLS_A_RUN


def _expect_count(who: str, job: Job, counted: int) -> None:
    if job.hits_per_call is not None:
        expect(f"{who}'s count for {job.what}", counted, CALLS * job.hits_per_call)
    elif "runqueue_wait" in job.include:
        # Each round trip has two switches of tasks, and each of those ends a wait.
        expect(f"{who} has seen two waits per round trip, in {counted}", counted >= 2 * CALLS, True)


def perfbpfd(folder: Path, jobs: Jobs) -> Costs:
    with tempfile.TemporaryDirectory() as scratch, tools.perfbpfd(Path(scratch), {}) as daemon:
        for name, job in jobs.items():
            tools.reload(daemon, job.probes, include=job.include)
            if job.include:
                workload.run(folder / "round_trips", PASSES)
                tools.wait_for_rest(daemon)
            cost = instructions(folder, job.workload)
            metrics = daemon.scrape()
            expect(f"perfbpfd's probes that are up for {name}", set(metrics.by("probe_up", "probe").values()), {1})
            expect(f"perfbpfd's lost hits for {name}", metrics.value("probe_lost_total"), 0)
            _expect_count("perfbpfd", job, metrics.value("probe_recorded_total") // (len(job.probes) or 1))
            # A kprobe that has ever shared its address keeps a slower handler, so the address is cleared.
            tools.reload(daemon, {})
            yield name, cost


def bpftrace(folder: Path, jobs: Jobs) -> Costs:
    for name, job in jobs.items():
        if job.bpftrace:
            with tools.bpftrace(job.bpftrace) as peer:
                cost = instructions(folder, job.workload)
                _expect_count("bpftrace", job, tools.total_of(tools.bpftrace_maps(peer).get("@", 0)))
            yield name, cost


def libbpf(folder: Path, jobs: Jobs) -> Costs:
    for name, job in jobs.items():
        if job.bpftrace:
            command = [str(folder / "libbpf_loader"), str(folder / "libbpf_jobs.o"), name]
            with contextlib.closing(tools.Peer(command, {})) as peer:
                peer.read()
                cost = instructions(folder, job.workload)
                _expect_count("libbpf", job, *peer.finish())
            yield name, cost


def main(folder: Path, names: list[str], jobs: Jobs) -> None:
    bare = {kind: instructions(folder, kind) for kind in dict.fromkeys(job.workload for job in jobs.values())}
    print(f"guest: bare, {bare}", flush=True)
    for tool in (each for each in (perfbpfd, libbpf, bpftrace) if each.__name__ in names):
        added = {}
        for name, cost in tool(folder, jobs):
            added[name] = cost - bare[jobs[name].workload]
            print(f"guest: {tool.__name__}, {name}: {added[name]:.1f} instructions more", flush=True)
        Path(os.environ["OUT"], f"{tool.__name__}.json").write_text(json.dumps({"bare": bare, "added": added}))


if __name__ == "__main__":
    place = Path(sys.argv[1])
    main(place.parent, place.name.split("+"), {name: JOBS[name] for name in sys.argv[2:] or JOBS})
