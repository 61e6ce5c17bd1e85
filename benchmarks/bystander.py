"""What a uprobe costs a process that it is not meant for: under `only`, and under a filter."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect
from tests.support.daemon import wait_for

UNIT = "ns per call"
TURNS, CALLS = 50, 20_000
# Above the unprobed time, for the noise between two runs.
MARGIN = 1.25


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)

    def nanoseconds() -> float:
        return min(workload.run(program, "timed", TURNS, CALLS)[0][0] for _ in range(3))

    with subprocess.Popen([program, "paced", "1000", "1000000"]) as chosen:
        try:
            # The other process runs for this figure too, since the two may share a core.
            unprobed = nanoseconds()
            hook = {"uprobe": f"{program}:site0"}
            with tools.perfbpfd(folder, {"calls": {**hook, "only": {"pid": chosen.pid}, "labels": ["pid"]}}) as daemon:
                outside = nanoseconds()
                counted = wait_for(lambda: daemon.scrape().by("calls_total", "pid"))
                expect("the processes that `only` counted", list(counted), [str(chosen.pid)])
            with tools.perfbpfd(folder, {"calls": {**hook, "filter": f"pid == {chosen.pid}"}}):
                filtered = nanoseconds()
        finally:
            chosen.kill()
    yield Row("a function with no probe", UNIT, {"perfbpfd": unprobed})
    yield Row("the same in a process outside `only`", UNIT, {"perfbpfd": outside}, "as with none", MARGIN * unprobed)
    yield Row("the same in one that a filter turns away", UNIT, {"perfbpfd": filtered})
