"""The inventory of the host's BPF programs as a part of an Engine: turning it on and off, and storing its totals."""

from __future__ import annotations

import contextlib
import errno
import logging
import time
from collections.abc import Callable

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.frozen import frozen
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.outputs.export.family import Family
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.run_times import RunTimes
from perfbpfd.running.context import Context
from perfbpfd.running.engine.adoption import converted_inventory
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.program_watch import INVENTORY, ProgramWatch
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import VERSION, Contents, Damaged, Journal
from perfbpfd.running.state.names import JOURNAL_ROLE, PROBE_TABLE, StoredName
from perfbpfd.running.state.store import Holdings

_JOURNAL = StoredName(str(VERSION), JOURNAL_ROLE)

log = logging.getLogger(__name__)


@frozen
class _Running:
    """The parts of an inventory that is on."""

    journal: Journal
    watch: ProgramWatch
    run_times: RunTimes
    # The Unix time at which its counts began, or 0 if version 1 began them.
    began: float


def _warning_if_it_fails(step: Callable[[], None], consequence: str) -> str:
    """Run a step. Returns the warning for the log, or an empty text if it worked."""
    try:
        step()
    except ProbeError as error:
        return f"{consequence}: {error.message}"
    except OSError as error:
        is_refused = error.errno in (errno.EPERM, errno.EACCES, errno.EINVAL)
        remedy = "it needs CAP_SYS_ADMIN and Linux 5.8" if is_refused else "reload to try again"
        return f"{consequence}: {describe(error)}; {remedy}"
    return ""


class Inventory:
    """The worker owns it, except that `families` is for the loop."""

    def __init__(self, context: Context, board: Board) -> None:
        self._context = context
        self._board = board
        self._running: _Running | None = None
        # While this is open, the kernel times every BPF program of the host.
        self._timing: Handle | None = None
        self._last_failure = ""

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def configure(self, enabled: bool, run_time: bool) -> None:
        """If it cannot run it says so, once, and the probes go on. The next call tries again."""
        failure = ""
        if enabled and not self._running:
            failure = _warning_if_it_fails(self._start, "no inventory of BPF programs")
        elif not enabled:
            self.stop()
            self.close()
            self._context.store.discard(INVENTORY)
        if self._running:
            failure = _warning_if_it_fails(lambda: self._time_programs(run_time), "no run times of BPF programs")
            self.store()
        if failure and failure != self._last_failure:
            log.warning("%s", failure)
        self._last_failure = failure

    def _start(self) -> None:
        journal, tables = self._open_journal()
        with contextlib.ExitStack() as undo:
            undo.callback(journal.close)
            EventAccount(journal).settle_after_restart(INVENTORY, sent=None)
            run_times = RunTimes(journal, tables, self._context.now())
            watch = ProgramWatch(journal, self._context, self._board)
            undo.pop_all()
        self._context.loop.call(watch.start)
        self._running = _Running(journal, watch, run_times, tables.get(PROBE_TABLE, {}).get("began", 0.0))

    def _open_journal(self) -> tuple[Journal, Tables]:
        """The last daemon's journal, or else a new one."""
        store, contents = self._context.store, Contents(tables={PROBE_TABLE: {"began": time.time()}})
        try:
            with contextlib.ExitStack() as undo:
                if handle := store.borrow(INVENTORY, _JOURNAL):
                    opened = Journal.open(undo.enter_context(handle))
                    undo.pop_all()
                    return opened
            contents = converted_inventory(store) or contents
        except Damaged:
            log.warning("what was stored of the inventory is damaged, so it starts afresh")
            store.discard(INVENTORY)
        return Journal.create(contents, outlives_process=store.is_active), contents.tables

    def _time_programs(self, wanted: bool) -> None:
        if wanted and not self._timing:
            self._timing = bpf.enable_run_time_statistics()
        elif self._timing and not wanted:
            timing, self._timing = self._timing, None
            timing.close()

    def store(self) -> None:
        if self._running and self._running.journal.handle:
            self._context.store.keep(INVENTORY, Holdings({_JOURNAL: self._running.journal.handle}))

    def follow_cpus(self) -> None:
        """Open rings on the CPUs that have come online. Raises OSError."""
        if self._running and (rings := self._running.watch.reader.open_missing()):
            watch = self._running.watch
            self._context.loop.call(lambda: watch.reader.install(rings))
            self._context.loop.call(watch.survey_again)

    def compact_journal(self) -> None:
        if self._running:
            self._running.journal.compact()

    def families(self) -> list[Family]:
        running = self._running
        if running is None:
            return []
        try:
            families = running.watch.families(running.began)
            if self._timing:
                families += running.run_times.families(running.watch.tracker.programs.values(), self._context.now())
        except Exception:
            log.exception("the inventory of BPF programs cannot be read; please report it")
            return []
        return families

    def stop(self) -> None:
        """Stop watching, after which no event is published any more."""
        self._time_programs(False)
        if self._running:
            self._context.loop.call(self._running.watch.stop)

    def close(self) -> None:
        """Close this process's descriptors, after `stop`."""
        running, self._running = self._running, None
        if running:
            with contextlib.closing(running.journal), contextlib.closing(running.watch):
                EventAccount(running.journal).close(self._context.bus)
