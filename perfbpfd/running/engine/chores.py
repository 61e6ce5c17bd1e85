"""What is done by the clock: sweeps, and the watch on `max_rate`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator

from perfbpfd.base.errors import ProbeState
from perfbpfd.base.worker import Worker
from perfbpfd.compiling.compiler.description import Book
from perfbpfd.kernel.syscalls import describe
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.context import Context
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.live_inventory import Inventory
from perfbpfd.running.engine.supervisor import Supervisor
from perfbpfd.running.engine.throttle import RateMeter
from perfbpfd.running.engine.view import ProbeView

_SHORTEST_PERIOD, _LONGEST_PERIOD = 1.0, 10.0

log = logging.getLogger(__name__)


def _sweep_period(spec: ProbeSpec) -> float:
    """A quarter of the probe's shortest time limit, within bounds."""
    wanted = min((limit / 4 for limit in (spec.expire, spec.timeout) if limit), default=_LONGEST_PERIOD)
    return min(max(wanted, _SHORTEST_PERIOD), _LONGEST_PERIOD)


class Chores:
    """Runs on the loop, and hands to the worker whatever takes system calls by the thousand.

    Each wake-up counts against an idle daemon, so rounds come only as often as some probe needs them.
    """

    def __init__(
        self, context: Context, board: Board, supervisor: Supervisor, inventory: Inventory, worker: Worker
    ) -> None:
        self._context = context
        self._board = board
        self._supervisor = supervisor
        self._inventory = inventory
        self._worker = worker
        self._schedule = 0
        self._swept_at: dict[str, float] = {}
        self._sweeping: set[ProbeTotals] = set()
        self._due_on_worker: set[str] = set()
        self._meters: dict[ProbeTotals, RateMeter] = {}

    def reschedule(self) -> None:
        """Call this whenever the configuration has changed."""
        self._schedule += 1
        self._round(self._schedule)

    def _round(self, schedule: int) -> None:
        if schedule != self._schedule or self._context.closing.is_set():
            return
        loop, now, views = self._context.loop, self._context.now(), self._board.views
        periods = (_SHORTEST_PERIOD if view.spec.max_rate else _sweep_period(view.spec) for view in views.values())
        loop.later(min(periods, default=_LONGEST_PERIOD), functools.partial(self._round, schedule))
        self._swept_at = {name: self._swept_at.get(name, now) for name in views}
        for name, view in views.items():
            if view.totals and now - self._swept_at[name] >= _sweep_period(view.spec):
                self._swept_at[name] = now
                self._due_on_worker.add(name)
                if view.totals not in self._sweeping:
                    self._sweeping.add(view.totals)
                    steps = view.totals.sweep(self._context.names.without_waiting, now, view.spec.expire)
                    loop.later(0, functools.partial(self._continue_sweep, name, view.totals, steps))
        if self._due_on_worker or self._inventory.is_running:
            self._worker.ensure("sweep", self._sweep_on_worker)
        self._watch_rates(list(views.values()), now)

    def _continue_sweep(self, name: str, totals: ProbeTotals, steps: Iterator[None]) -> None:
        """Take one step of a sweep, unless its probe has been replaced meanwhile."""
        self._sweeping.remove(totals)
        view = self._board.views.get(name)
        if view and view.totals is totals:
            for _ in steps:
                self._sweeping.add(totals)
                self._context.loop.later(0, functools.partial(self._continue_sweep, name, totals, steps))
                return

    def _sweep_on_worker(self) -> None:
        self._inventory.compact_journal()
        while self._due_on_worker and not self._context.closing.is_set():
            name = self._due_on_worker.pop()
            try:
                if supervised := self._supervisor.probes.get(name):
                    supervised.probe.sweep()
            except OSError as error:
                log.warning('probe "%s": cannot sweep its maps: %s; trying again', name, describe(error))

    def _watch_rates(self, views: list[ProbeView], now: float) -> None:
        if any(view.state is ProbeState.SUSPENDED and now >= view.resume_at for view in views):
            self._worker.ensure("resume", self._supervisor.resume)
        meters, self._meters = self._meters, {}
        for view in views:
            if view.spec.max_rate and view.totals and view.state is ProbeState.ATTACHED:
                meter = self._meters[view.totals] = meters.get(view.totals) or RateMeter()
                view.read(self._context.names.without_waiting, now)
                rate = meter.rate(now, view.totals.books()[Book.HITS])
                if rate > view.spec.max_rate:
                    name = view.spec.name
                    self._worker.ensure(f"suspend {name}", functools.partial(self._supervisor.suspend, name, rate))
