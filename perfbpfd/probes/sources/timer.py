"""`timer`: a hit at a fixed interval, once for the whole host."""

from __future__ import annotations

from functools import partial

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Problem
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, perf
from perfbpfd.probes.sources.base import AttachPoint, Matches, Site, Source, Wanted

_SHORTEST, _LONGEST = "1ms", "24h"


def _nanoseconds(interval: str) -> int:
    return int((quantities.duration(interval) or 0) / quantities.NANOSECOND)


def _interval(text: str) -> str | None:
    if quantities.duration(text) is None:
        return None
    if not _nanoseconds(_SHORTEST) <= _nanoseconds(text) <= _nanoseconds(_LONGEST):
        raise Problem(f"{text} will not do as a timer's interval", f"choose one from {_SHORTEST} to {_LONGEST}")
    return text


class Timer(Source):
    name = "timer"
    help = "A fixed interval, at which one CPU runs the probe"
    follows_cpus = True

    def target(self) -> shapes.Shape:
        return shapes.scalar("an interval such as 10s", _interval)

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        cpu = facts.online_cpus[0]
        opener = partial(perf.open_event, perf.Attr(perf.TYPE_SOFTWARE, perf.SW_CPU_CLOCK, _nanoseconds(target)), cpu)
        point = AttachPoint(f"timer:{target}:{cpu}", bpf.PROG_PERF_EVENT, opener, sampled_cpu=cpu, exclusive=True)
        return Matches([Site(self.name, point, may_interrupt=True)])


SOURCES = [Timer()]
