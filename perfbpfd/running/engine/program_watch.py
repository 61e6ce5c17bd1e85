"""Watching the host's BPF programs come and go: the inventory's rings, metrics and events."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.base.text import from_c
from perfbpfd.base.worker import Worker
from perfbpfd.outputs.export.event_bus import EventBatch
from perfbpfd.outputs.export.family import Family, single
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.inventory import records
from perfbpfd.reading.inventory.programs import Program
from perfbpfd.reading.inventory.tracker import Survey, Tracker, survey_host
from perfbpfd.reading.readers import run_times
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.ledger import Ledger
from perfbpfd.reading.readers.rings import RingReader
from perfbpfd.ringbuf import Records
from perfbpfd.running.context import Context
from perfbpfd.running.engine.board import Board
from perfbpfd.running.state.journal import Journal, Tally

# The name that the inventory goes by in the store and in events.
INVENTORY = "bpf_programs"
_PAGES = 32
# How soon to look again at records that were too recent to put in order, and to repeat a survey that failed.
_ORDERING_DELAY, _SURVEY_RETRY = 0.01, 10.0
_SURVEY_PATIENCE = 5.0
_TALLIES = (
    ("perfbpfd_bpf_program_loads_total", "BPF programs that were loaded", Tally.LOADS),
    ("perfbpfd_bpf_program_unloads_total", "BPF programs that were unloaded", Tally.UNLOADS),
    ("perfbpfd_bpf_records_lost_total", "Records that did not fit the inventory's rings", Tally.RING_LOST),
    ("perfbpfd_bpf_events_unwritten_total", "Loads and unloads that did not reach the event log", Tally.UNWRITTEN),
)

log = logging.getLogger(__name__)


def _comm(pid: int) -> str | None:
    try:
        return from_c(Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n"))
    except OSError:  # the process has gone
        return None


class ProgramWatch:
    """The worker makes it, which may raise OSError. From `start` to `stop` it belongs to the loop."""

    def __init__(self, journal: Journal, context: Context, board: Board) -> None:
        self._journal = journal
        self._context = context
        self._board = board
        self._surveyor = Worker("survey")
        # A survey is under way; another must follow it.
        self._is_surveying = self._needs_survey = False
        self._is_running = False
        self._lost = 0
        self.reader = RingReader(records.ATTR, _PAGES, self._consume)
        self.reader.install(self.reader.open_missing())
        try:
            self.tracker = Tracker(self._report, survey_host(context.names.read_kallsyms))
        except BaseException:
            self.reader.close()
            raise

    def start(self) -> None:
        self._is_running = True
        self._context.names.bpf_symbol = lambda address, when: self.tracker.symbols.name(address, when)
        self.reader.start(self._context.loop, polled=False)

    def _consume(self, batches: list[Records]) -> None:
        if not self._is_running:
            return
        # The rings are read once more: all that happened before now is then in hand, whatever its CPU.
        until = time.monotonic_ns()
        batches = batches + self.reader.read()
        changes = [change for each in batches for change in records.changes(each)]
        # Samples that have not been read yet may lie in code that comes in this batch, or in code that goes.
        for change in changes:
            if change.symbol and change.arrives and change.symbol.address not in self.tracker.symbols.by_address:
                self.tracker.symbols.add(change.symbol)
        if self._is_surveying:
            self.tracker.hold(changes)
        else:
            with self._board.renaming(Topic.SYMBOLS):
                if self.tracker.apply(changes, until):
                    self._context.loop.later(_ORDERING_DELAY, lambda: self._consume([]))
        lost_before, self._lost = self._lost, self.reader.rings.lost()
        if self._lost > lost_before or any(each.damaged for each in batches):
            self._journal.add({Tally.RING_LOST: self._lost - lost_before})
            self.survey_again()

    def survey_again(self) -> None:
        """Records have been missed, so ask the kernel about every program. That is done off the loop."""
        self._needs_survey = True
        if self._is_running and not self._is_surveying:
            self._is_surveying, self._needs_survey = True, False
            survey = self._surveyor.submit(lambda: survey_host(self._context.names.read_kallsyms))
            survey.add_done_callback(lambda _: self._context.loop.post(lambda: self._catch_up(survey)))

    def _catch_up(self, survey: Future[Survey]) -> None:
        self._is_surveying = False
        if not self._is_running:
            return
        if error := survey.exception():
            log.warning("cannot list the host's BPF programs: %s; trying again", error)
            self._context.loop.later(_SURVEY_RETRY, self.survey_again)
        else:
            with self._board.renaming(Topic.SYMBOLS):
                self.tracker.catch_up(survey.result())
        self._consume([])
        if self._needs_survey:
            self.survey_again()

    def _report(self, loaded: bool, program: Program, change: records.Change | None) -> None:
        self._journal.add({Tally.LOADS if loaded else Tally.UNLOADS: 1})
        when = change.time if change else time.monotonic_ns()

        def print_line() -> bytes:
            event: dict[str, Any] = {"timestamp": round((when + wall_clock_offset()) / 1e9, 6), "probe": INVENTORY}
            event |= {"event": "load" if loaded else "unload", "id": program.id, "type": program.type}
            event |= {"name": program.name, "tag": program.tag}
            if loaded:  # an unload may run in a kernel thread, so its process means nothing
                event |= {"pid": change.pid, "comm": _comm(change.pid)} if change else {"pid": None, "comm": None}
            return json.dumps(event, separators=(",", ":")).encode() + b"\n"

        bus, account = self._context.bus, EventAccount(self._journal)
        account.delivered(1, bus.has_log)
        bus.publish(EventBatch(INVENTORY, count=1, size=0, print_lines=print_line, account=account))

    def families(self, began: float) -> list[Family]:
        """`began` is when the journal's tallies did, in Unix time."""
        self.reader.drain()
        loaded = Ledger(1, len(run_times.LABELS), run_times.MAX_SERIES)
        for labels, count in Counter((each.name, each.type) for each in self.tracker.programs.values()).items():
            row = loaded.row(labels, 0)
            loaded.columns[0][row] += count
        symbols = len(self.tracker.symbols.by_address)
        return [
            Family(
                "perfbpfd_bpf_programs", "gauge", "BPF programs that are loaded", run_times.LABELS, *loaded.snapshot()
            ),
            *(single(name, "counter", help_, self._journal[tally], began) for name, help_, tally in _TALLIES),
            single("perfbpfd_bpf_symbols", "gauge", "Known functions and trampolines in BPF code", symbols),
        ]

    def stop(self) -> None:
        self.reader.stop()
        self._is_running = False
        self._context.names.bpf_symbol = lambda address, when: None

    def close(self) -> None:
        """On the worker, after `stop`."""
        self._surveyor.close(_SURVEY_PATIENCE)
        self.reader.close()
