"""What the loop does by the clock: sweeps, and the watch on `max_rate`."""

from __future__ import annotations

import functools
import time

from perfbpfd.base.loop import Worker
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.engine.host import Host
from perfbpfd.engine.probe import Probe
from perfbpfd.engine.recorder import Recorder
from perfbpfd.engine.supervisor import Supervisor

_SHORTEST, _LONGEST = 1.0, 10.0


def _sweep_period(spec: ProbeSpec) -> float:
    return max(min([_LONGEST, *(limit / 4 for limit in (spec.expire, spec.timeout) if limit)]), _SHORTEST)


class Chores:
    """Each wake-up counts against an idle daemon, so rounds come only as often as some probe needs them."""

    def __init__(self, host: Host, supervisor: Supervisor, worker: Worker) -> None:
        self._host, self._supervisor, self._worker = host, supervisor, worker
        self._schedule = 0

    def reschedule(self) -> None:
        """On the loop: at the start, and when the configuration has changed."""
        self._schedule += 1
        self._round(self._schedule)

    def _round(self, schedule: int) -> None:
        if schedule != self._schedule:
            return
        loop, now, probes = self._host.loop, time.monotonic(), self._supervisor.probes.values()
        periods = (_SHORTEST if probe.spec.max_rate else _sweep_period(probe.spec) for probe in probes)
        loop.later(min(periods, default=_LONGEST), functools.partial(self._round, schedule))
        for probe in probes:
            self._watch_rate(probe, now)
            if probe.recorder and now - probe.swept_at >= _sweep_period(probe.spec):
                probe.swept_at = now
                loop.later(0, functools.partial(self._sweep, probe.recorder))

    def _watch_rate(self, probe: Probe, now: float) -> None:
        spec, supervisor = probe.spec, self._supervisor
        if probe.state == "suspended" and now >= probe.throttle.resume_at:
            self._worker.ensure("resume", supervisor.resume)
        if spec.max_rate and probe.recorder and probe.state == "attached":
            rate = probe.throttle.rate(now, probe.recorder.reading().books["hits"])
            if rate > spec.max_rate:
                self._worker.ensure(f"suspend {spec.name}", functools.partial(supervisor.suspend, probe, rate))

    def _sweep(self, recorder: Recorder) -> None:
        if recorder in self._host.recorders:
            recorder.sweep()
