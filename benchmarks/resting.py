"""Resident memory and CPU of twenty probes that have fired and now rest.

The inventory watches the whole host, so it is off here. A second daemon has events on one probe,
which opens rings and follows uevents. A third has the largest kind of probe, timed and by unit, twenty times.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools, twenty, workload
from benchmarks.results import Row
from tests.support.daemon import get

INTERVAL, SCRAPES, SETTLING = 15, 4, 5


def measure(folder: Path) -> Iterator[Row]:
    program = workload.build("calls", folder)
    # bcc 0.26 gives the kernel a stray semaphore offset, and so cannot share a function with another uprobe.
    (folder / "bcc").mkdir()
    program_of_bcc = workload.build("calls", folder / "bcc")
    plain = twenty.for_perfbpfd(program)
    with_events = plain | {"site0": {**plain["site0"], "events": ["pid"]}}
    timed = {name: {"uprobe": probe["uprobe"], "labels": ["unit"], "latency": {}} for name, probe in plain.items()}
    with contextlib.ExitStack() as stack:
        daemons = []
        for name, probes in (("plain", plain), ("events", with_events), ("timed", timed)):
            (folder / name).mkdir()
            daemons.append(stack.enter_context(tools.perfbpfd(folder / name, probes)))
        bpftrace = stack.enter_context(tools.bpftrace(twenty.for_bpftrace(program)))
        bcc = stack.enter_context(tools.bcc("bcc_twenty", program_of_bcc))
        bcc.read()
        twenty.call_each(program)
        twenty.call_each(program_of_bcc)
        for daemon in daemons:
            twenty.check_perfbpfd(daemon)
        time.sleep(SETTLING)

        pids = [daemon.process.pid for daemon in daemons]
        began, before = time.monotonic(), [tools.with_front(tools.cpu_seconds, pid) for pid in pids]
        for _ in range(SCRAPES):
            for daemon in daemons:
                get(daemon.port, headers={"Accept-Encoding": "gzip"})
            time.sleep(INTERVAL)
        elapsed = time.monotonic() - began
        after = [tools.with_front(tools.cpu_seconds, pid) for pid in pids]
        idle = [100 * (end - start) / elapsed for start, end in zip(before, after, strict=True)]
        resident = [tools.with_front(tools.megabytes, pid) for pid in pids]
        of_maps = daemons[0].scrape().value("probe_map_bytes") / 1e6
        peers = {"bpftrace": tools.megabytes(bpftrace.pid), "bcc": tools.megabytes(bcc.pid)}
        twenty.check_bpftrace(bpftrace)
        twenty.check_bcc(bcc)

    kinds = ("20 probes", "20 probes, one with events", "20 probes, timed by unit")
    for kind, size in zip(kinds, resident, strict=True):
        yield Row(f"memory, {kind}", "MB", {"perfbpfd": size, **(peers if kind == kinds[0] else {})}, "65", 65)
    yield Row("memory, 20 probes, with their kernel maps", "MB", {"perfbpfd": resident[0] + of_maps})
    for kind, share in zip(kinds, idle, strict=True):
        yield Row(f"idle, {kind}", "% of a core", {"perfbpfd": share}, "0.1", 0.1)
