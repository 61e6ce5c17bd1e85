"""Events to JSON lines in a file: the reader's CPU, and the highest rate at which none is lost."""

from __future__ import annotations

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from benchmarks import tools, workload
from benchmarks.results import NoFigure, Row, expect

RATE, SECONDS, TRIES = 20_000, 2, 3
LADDER = (25_000, 35_000, 50_000, 70_000, 100_000, 140_000, 200_000, 280_000, 400_000, 560_000, 800_000, 1_100_000)
# About a quarter of a ring, as for perfbpfd.
BCC_BATCH = 1000


@dataclass
class Reader:
    """A tool at work. `log` is open at the end of what it has written."""

    name: str
    pid: int
    program: Path
    log: BinaryIO

    def _new_lines(self) -> bytes:
        parts = []
        while True:
            time.sleep(0.3)
            parts.append(self.log.read())
            if not parts[-1]:
                return b"".join(parts)

    def microseconds_an_event(self) -> float:
        """The median of the first tries that lose nothing."""
        count, costs = RATE * SECONDS, []
        for _ in range(3 * TRIES):
            before = tools.cpu_seconds(self.pid)
            workload.run(self.program, "paced", RATE, count)
            lines = self._new_lines().splitlines()
            cost = (tools.cpu_seconds(self.pid) - before) / count * 1e6
            if len(lines) >= count:
                expect(f"the keys of {self.name}", sorted(json.loads(line)["key"] for line in lines), [*range(count)])
                costs.append(cost)
            if len(costs) == TRIES:
                return statistics.median(costs)
        raise NoFigure(f"{self.name} keeps losing events at {RATE} per second")

    def _sustained(self, rate: int) -> float | None:
        for _ in range(TRIES):
            [[seconds]] = workload.run(self.program, "paced", rate, rate)
            if self._new_lines().count(b"\n") == rate:
                return rate / seconds
        return None

    def highest_rate(self) -> float:
        """As reached, which on a busy machine is less than was asked for."""
        best = float(RATE)
        for rate in LADDER:
            reached = self._sustained(rate)
            if reached is None:
                break
            best = max(best, reached)
        return round(best, -3)


@contextlib.contextmanager
def _perfbpfd(program: Path, log: Path) -> Iterator[int]:
    probe = {"uprobe": f"{program}:site0", "events": {"pid": "pid", "comm": "comm", "key": "arg0"}}
    with tools.perfbpfd(log.parent, {"calls": probe}, event_log=str(log)) as daemon:
        # Its last imports come after it is ready.
        time.sleep(2)
        yield daemon.process.pid
        books = daemon.scrape().books("calls")
        expect("perfbpfd's events", books["events_delivered"] + books.get("events_lost", 0), books["hits"])


@contextlib.contextmanager
def _bpftrace(program: Path, log: Path) -> Iterator[int]:
    """It neither escapes the string nor turns the time into a date, so it does a little less than the others."""
    line = json.dumps('{"timestamp":%llu,"probe":"calls","pid":%d,"comm":"%s","key":%llu}\n')
    script = f"uprobe:{program}:site0 {{ printf({line}, nsecs, pid, comm, arg0); }}"
    with tools.bpftrace_to_file(script, log) as peer:
        yield peer.pid


@contextlib.contextmanager
def _bcc(program: Path, log: Path, wakeup: int) -> Iterator[int]:
    with tools.bcc("bcc_events", program, log, wakeup) as peer:
        peer.read()
        yield peer.pid


def measure(folder: Path) -> Iterator[Row]:
    program, log = workload.build("calls", folder), folder / "events.jsonl"
    starters = {
        "perfbpfd": _perfbpfd(program, log),
        "bpftrace": _bpftrace(program, log),
        "bcc": _bcc(program, log, 1),
        "batched": _bcc(program, log, BCC_BATCH),
    }
    cpu, rates = {}, {}
    for name, starter in starters.items():
        log.write_bytes(b"")
        with starter as pid, log.open("rb") as lines:
            lines.read()
            reader = Reader(name, pid, program, lines)
            cpu[name], rates[name] = reader.microseconds_an_event(), reader.highest_rate()
    batched = {"perfbpfd": cpu["perfbpfd"], "bcc": cpu.pop("batched")}
    rates["bcc"] = max(rates["bcc"], rates.pop("batched"))
    yield Row("an event to JSON, at 20,000 per second", "CPU µs", cpu, "a third of bcc's", cpu["bcc"] / 3)
    yield Row("an event to JSON, bcc's wake-ups batched", "CPU µs", batched)
    yield Row("highest rate with no loss", "events per second", rates, more_is_better=True)
