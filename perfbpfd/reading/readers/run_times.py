"""How long the host's BPF programs have run, and how often, by name and type."""

from __future__ import annotations

import time
from collections.abc import Iterable

from perfbpfd.base.quantities import NANOSECOND
from perfbpfd.kernel import bpf
from perfbpfd.kernel.program_info import statistics
from perfbpfd.outputs.export.family import Family
from perfbpfd.reading.inventory.programs import Program
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import Journal
from perfbpfd.running.state.names import RUN_TIMES_TABLE

LABELS = ("name", "type")
MAX_SERIES = 256
_SECONDS = ("perfbpfd_bpf_program_run_seconds_total", "counter", "Time spent in BPF programs", LABELS)
_RUNS = ("perfbpfd_bpf_program_runs_total", "counter", "Runs of BPF programs", LABELS)


class RunTimes:
    """Adds each program's growth to one ledger, whose columns are nanoseconds and runs."""

    def __init__(self, journal: Journal, tables: Tables, now: float) -> None:
        self._journal = journal
        self._totals = MetricTotals(MetricShape(*_RUNS, width=2), 0, MAX_SERIES, journal.new_changes())
        self._totals.restore(tables, now)
        # By a program's id, as text, what it showed last.
        self._seen: dict[str, list[int]] = dict(tables.get(RUN_TIMES_TABLE, {}))

    def _read(self, program: Program, now: float) -> int | None:
        """Add one program's growth. Returns its row, or None if it has gone."""
        try:
            with bpf.by_id("program", program.id) as handle:
                counts = statistics(handle)
        except FileNotFoundError:
            return None
        ledger, key, reading = self._totals.ledger, str(program.id), [counts.run_time_ns, counts.runs]
        row = self._totals.row((program.name, program.type), now)
        ledger.last_grown[row] = now
        if reading != self._seen.get(key):
            growth = [max(new - old, 0) for new, old in zip(reading, self._seen.get(key, (0, 0)), strict=True)]
            for column, amount in zip(ledger.columns, growth, strict=True):
                column[row] += amount
            self._seen[key] = reading
            self._totals.note_added(row, growth)
            self._totals.changes.set(RUN_TIMES_TABLE, key, reading)
        return row

    def families(self, programs: Iterable[Program], now: float) -> list[Family]:
        """Read these programs afresh."""
        totals, read_at = self._totals, time.time()
        rows = {str(program.id): self._read(program, now) for program in programs}
        totals.note_read(read_at)
        for key in self._seen.keys() - rows.keys():
            del self._seen[key]
            totals.changes.set(RUN_TIMES_TABLE, key, None)
        if idle := totals.ledger.idle_rows(now, None, {row for row in rows.values() if row is not None}):
            totals.remove(idle)
        self._journal.write(totals.changes)
        series, (nanoseconds, runs) = totals.ledger.snapshot()
        began = tuple(totals.ledger.began)
        return [
            Family(*_SECONDS, series, [nanoseconds], NANOSECOND, began=began),
            Family(*_RUNS, series, [runs], began=began),
        ]
