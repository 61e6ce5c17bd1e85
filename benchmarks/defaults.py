"""What the default installation takes at rest, with all its processes and maps. It runs in a guest.

The guest's clock counts instructions, so its CPU time is that of a core which does 10**9 of them per second.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.results import Row, expect
from perfbpfd.probes.catalog import DEFAULT
from tests.support.daemon import Daemon, get, sh

INTERVAL, SCRAPES, SETTLING = 15, 4, 30
# So that the profile has stacks, and the unwinder has read some binaries.
_WORK = f"{sys.executable} -c 'sum(range(10**8))'; head -c 30M /dev/zero | gzip >/dev/null"


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("defaults", folder / "figures.json", *tools.COUNTING_GUEST, "--systemd")
    figures = json.loads((folder / "figures.json").read_text())
    yield Row("the defaults with their maps, in a guest", "MB", {"perfbpfd": figures["memory"]}, "130", 130)
    yield Row("the defaults' resident sets, in a guest", "MB", {"perfbpfd": figures["resident"]})
    yield Row("idle, the defaults, in a guest", "% of a core", {"perfbpfd": figures["idle"]}, "0.5", 0.5)


def _in_guest() -> None:
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), "include: [default]") as daemon:
        sh(_WORK)
        time.sleep(SETTLING)
        processes = [psutil.Process(daemon.process.pid), *psutil.Process(daemon.process.pid).children(recursive=True)]
        began, before = time.monotonic(), sum(tools.cpu_seconds(each.pid) for each in processes)
        for _ in range(SCRAPES):
            get(daemon.port, headers={"Accept-Encoding": "gzip"})
            time.sleep(INTERVAL)
        used = sum(tools.cpu_seconds(each.pid) for each in processes) - before
        idle = 100 * used / (time.monotonic() - began)
        metrics = daemon.scrape()
        expect("probes that are up", metrics.value("probe_up"), len(DEFAULT))
        expect("the profile has samples", metrics.value("cpu_profile_total") > 0, True)
        # Each page that several of them share counts once. Maps that are mapped count twice.
        memory = (sum(each.memory_full_info().pss for each in processes) + metrics.value("probe_map_bytes")) / 1e6
        resident = sum(tools.megabytes(each.pid) for each in processes)
        Path(os.environ["OUT"], "figures.json").write_text(
            json.dumps({"memory": memory, "resident": resident, "idle": idle})
        )


if __name__ == "__main__":
    _in_guest()
