"""The inventory inside the daemon: its rings, metrics and events."""

from __future__ import annotations

import contextlib
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from perfbpfd.base.quantities import NANOSECOND
from perfbpfd.base.text import from_c
from perfbpfd.engine.host import Host
from perfbpfd.export.events import wall_clock_offset
from perfbpfd.export.snapshot import Family, single
from perfbpfd.inventory import records
from perfbpfd.inventory.programs import Program
from perfbpfd.inventory.tracker import Tracker
from perfbpfd.kernel import bpf
from perfbpfd.kernel.program_info import statistics
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.values import Topic
from perfbpfd.readers.ledger import Ledger
from perfbpfd.readers.rings import RingReader
from perfbpfd.ringbuf import Records
from perfbpfd.state.journal import VERSION, Journal

MAX_SERIES = 256
OWNER = "bpf_programs"
_PREFIX = f"{OWNER}.{VERSION}"
_PAGES = 32
_LABELS = ("name", "type")


class LiveInventory:
    """Made on the worker, where it raises OSError if it may not run. From `start` on it belongs to the loop."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._statistics: Handle | None = None
        self._run_times = Ledger(2, len(_LABELS), MAX_SERIES)
        self._seen: dict[str, list[int]] = {}
        self._lost = 0
        self.reader = RingReader(records.ATTR, _PAGES, self._consume)
        try:
            self.tracker = Tracker(self._report)
        except OSError:
            self.reader.close()
            raise
        inherited = host.handover.claim(_PREFIX).get("journal")
        adopted = Journal.adopt(inherited) if inherited else None
        if inherited and not adopted:
            host.handover.drop(_PREFIX, ["journal"])
            inherited.close()
        self._journal, saved = adopted or (Journal.create(), {})
        self._journal.is_kept = host.handover.keep(_PREFIX, {"journal": self._journal.handle})
        if saved:
            self._run_times.restore(saved["ledger"], time.monotonic())
            self._seen = saved["seen"]

    def start(self) -> None:
        self._host.names.bpf_symbol = lambda address: self.tracker.symbols.name(address)
        self.reader.start(self._host.loop, timed=False)

    def measure_run_time(self, wanted: bool) -> None:
        if wanted and not self._statistics:
            self._statistics = bpf.enable_run_time_statistics()
        elif self._statistics and not wanted:
            self._statistics.close()
            self._statistics = None

    def _consume(self, batches: list[Records]) -> None:
        """The rings are read once more: all that happened before now is then in hand, whatever its CPU."""
        if self._journal.handle.fd < 0:
            return
        until = time.monotonic_ns()
        batches = batches + self.reader.read()
        changes = [change for each in batches for change in records.changes(each)]
        # Samples not yet read may lie in code that comes in this batch, or in code that goes.
        for change in changes:
            if change.symbol and change.arrives and change.symbol.address not in self.tracker.symbols.by_address:
                self.tracker.symbols.add(change.symbol)
        with self._host.renaming(Topic.SYMBOLS):
            if self.tracker.apply(changes, until):
                self._host.loop.later(0.01, lambda: self._consume([]))
            lost = self.reader.rings.lost()
            if lost > self._lost or any(each.damaged for each in batches):
                self._journal.add("ring_lost", lost - self._lost)
                self._lost = lost
                self.tracker.walk()

    def follow_cpus(self) -> None:
        if self.reader.follow_cpus():
            with self._host.renaming(Topic.SYMBOLS):
                self.tracker.walk()

    def _report(self, loaded: bool, program: Program, change: records.Change | None) -> None:
        self._journal.add("loads" if loaded else "unloads", 1)
        if not self._host.bus.wanted:
            return
        when = change.time if change else time.monotonic_ns()
        event: dict[str, Any] = {"timestamp": round((when + wall_clock_offset()) / 1e9, 6), "probe": OWNER}
        event |= {"event": "load" if loaded else "unload", "id": program.id, "type": program.type}
        event |= {"name": program.name, "tag": program.tag}
        if loaded:  # an unload may run in a kernel thread, so its process means nothing
            event |= {"pid": change.pid if change else None, "comm": None}
            with contextlib.suppress(OSError):
                event["comm"] = from_c(Path(f"/proc/{event['pid']}/comm").read_bytes().removesuffix(b"\n"))
        self._host.bus.publish(OWNER, json.dumps(event, separators=(",", ":")).encode() + b"\n")

    def _run_time_families(self) -> list[Family]:
        ledger, now, seen, keyed = self._run_times, time.monotonic(), {}, set()
        for program in self.tracker.programs.values():
            with contextlib.suppress(OSError), bpf.by_id("program", program.id) as handle:
                counts = statistics(handle)
                seen[str(program.id)] = totals = [counts.run_time_ns, counts.runs]
                row = ledger.row((program.name, program.type), now)
                keyed.add(row)
                ledger.touched[row] = now
                for column, new, old in zip(
                    ledger.columns, totals, self._seen.get(str(program.id), (0, 0)), strict=True
                ):
                    column[row] += max(new - old, 0)
        self._seen = seen
        ledger.retire(now, None, keyed)
        self._journal.save({"ledger": ledger.dump(), "seen": seen})
        series, (times, runs) = ledger.snapshot()
        return [
            Family(
                "perfbpfd_bpf_program_run_seconds_total",
                "counter",
                "Time spent in BPF programs",
                _LABELS,
                series,
                [times],
                NANOSECOND,
            ),
            Family("perfbpfd_bpf_program_runs_total", "counter", "Runs of BPF programs", _LABELS, series, [runs]),
        ]

    def families(self) -> list[Family]:
        self.reader.drain()
        loaded, journal = Ledger(1, len(_LABELS), MAX_SERIES), self._journal
        for labels, count in Counter((each.name, each.type) for each in self.tracker.programs.values()).items():
            row = loaded.row(labels, 0)
            loaded.columns[0][row] += count
        return [
            Family("perfbpfd_bpf_programs", "gauge", "BPF programs that are loaded", _LABELS, *loaded.snapshot()),
            single(
                "perfbpfd_bpf_program_loads_total",
                "counter",
                "BPF programs that were loaded",
                journal["loads"],
            ),
            single(
                "perfbpfd_bpf_program_unloads_total",
                "counter",
                "BPF programs that were unloaded",
                journal["unloads"],
            ),
            single(
                "perfbpfd_bpf_records_lost_total",
                "counter",
                "Records that did not fit the inventory's rings",
                journal["ring_lost"],
            ),
            single(
                "perfbpfd_bpf_symbols",
                "gauge",
                "Known functions and trampolines in BPF code",
                len(self.tracker.symbols.by_address),
            ),
            *(self._run_time_families() if self._statistics else ()),
        ]

    def stop(self) -> None:
        """On the loop; then `forget` on the worker."""
        self._host.names.bpf_symbol = lambda address: None
        self.measure_run_time(False)
        self.reader.close()
        self._journal.close()

    def forget(self) -> None:
        self._host.handover.drop(_PREFIX, ["journal"])
