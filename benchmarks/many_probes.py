"""The most probes that a daemon may have: a reload that changes nothing, and a scrape."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, twenty, workload
from benchmarks.results import Row, expect
from perfbpfd.outputs.daemon.client import ask_once
from perfbpfd.probes.config.spec import MAX_PROBES
from tests.support.daemon import get

TRIES, KEYS = 7, 10


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    probes = {
        f"p{n}": {"uprobe": f"{program}:site{n % twenty.PROBES}", "labels": ["comm"], "filter": f"arg0 != {n + KEYS}"}
        for n in range(MAX_PROBES)
    }
    reloads, scrapes = [], []
    with tools.perfbpfd(folder, probes) as daemon:
        port = daemon.port
        for _ in range(TRIES):
            workload.run(program, "each", twenty.PROBES, KEYS)
            began = time.perf_counter()
            get(port)
            scraped = time.perf_counter()
            ask_once(str(daemon.control), "reload")
            scrapes.append(scraped - began)
            reloads.append(time.perf_counter() - scraped)
            # The daemon gives memory back after a reload.
            time.sleep(0.5)
        recorded = daemon.scrape().by("probe_recorded_total", "probe")
        expect("perfbpfd's counts", recorded, dict.fromkeys(probes, TRIES * KEYS))
    yield Row("512 probes: a reload that changes nothing", "s", {"perfbpfd": statistics.median(reloads)}, "0.3", 0.3)
    yield Row("512 probes: a scrape", "ms", {"perfbpfd": statistics.median(scrapes) * 1e3}, "50", 50)
