"""The CPU and the memory of a daemon whose 100,000 series have all been hit and scraped, and now rest."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, workload
from benchmarks.results import Row, expect

SERIES = 100_000
# New keys are looked at in the next sweeps, and then ever more rarely. The span has one of those looks.
SETTLING, SPAN = 55, 80


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    probe = {"uprobe": f"{program}:site0", "labels": {"key": "arg0"}, "max_series": SERIES}
    with tools.perfbpfd(folder, {"calls": probe}) as daemon:
        pid = daemon.process.pid
        workload.run(program, "each", 1, SERIES)
        expect("perfbpfd's series", daemon.scrape().value("probe_series"), SERIES)
        time.sleep(SETTLING)
        before = tools.with_front(tools.cpu_seconds, pid)
        time.sleep(SPAN)
        share = 100 * (tools.with_front(tools.cpu_seconds, pid) - before) / SPAN
        size = tools.with_front(tools.megabytes, pid)
        tools.expect_books(daemon, "calls", SERIES)
    yield Row("idle, 100,000 series", "% of a core", {"perfbpfd": share}, "0.25", 0.25)
    yield Row("memory, 100,000 series", "MB", {"perfbpfd": size}, "80", 80)
