"""`perf_event`: samples of a software or hardware event, on every CPU."""

from __future__ import annotations

import errno
from functools import partial

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, ProbeError, Problem, Reason
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.language.layout import WORD
from perfbpfd.language.types import UINT64
from perfbpfd.sources.base import AttachPoint, Matches, Site, Source, unreadable, word_at
from perfbpfd.sources.calls import instruction_pointer

_SOFTWARE = (
    "cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations", "minor-faults", "major-faults",
    "alignment-faults", "emulation-faults",
)  # fmt: skip
_HARDWARE = (
    "cycles", "instructions", "cache-references", "cache-misses", "branch-instructions", "branch-misses",
    "bus-cycles", "stalled-cycles-frontend", "stalled-cycles-backend", "ref-cycles",
)  # fmt: skip
_DEFAULT_FREQUENCY = 99
_EVENT = shapes.choice(*_SOFTWARE, *_HARDWARE)
_OPTIONS = {
    "event": shapes.Option(_EVENT, "The event to sample", required=True),
    "frequency": shapes.Option(shapes.whole(1, 100_000), "Samples per second on each CPU"),
    "period": shapes.Option(shapes.whole(1, (1 << 63) - 1), "One sample every so many events"),
}


def _target(event: str, frequency: int | None = None, period: int | None = None) -> str:
    """The target in perf's own notation. Clocks and hardware default to 99 samples per second, others to each event."""
    if frequency and period:
        raise Problem("give frequency or period, not both")
    if period:
        return f"{event}/period={period}/"
    if frequency or event in _HARDWARE or event.endswith("-clock"):
        return f"{event}/freq={frequency or _DEFAULT_FREQUENCY}/"
    return f"{event}/period=1/"


class PerfEvent(Source):
    name = "perf_event"
    help = "Samples of a software or hardware event"
    terms = frozenset({"ip", "period", "addr"})
    follows_cpus = True

    def target(self) -> shapes.Shape:
        def from_record(record: shapes.Settings, _: Place) -> str:
            return _target(**record.values)

        return shapes.either(
            shapes.then(_EVENT, lambda event, _: _target(event)),
            shapes.then(shapes.record(_OPTIONS), from_record),
        )

    def find(self, target: str, facts: Facts, at_return: bool) -> Matches:
        event, setting, _ = target.split("/")
        mode, _, number = setting.partition("=")
        most = int(facts.read("proc/sys/kernel/perf_event_max_sample_rate") or 100_000)
        if mode == "freq" and int(number) > most:
            raise ProbeError(Reason.LIMIT, f"this kernel allows {most} samples per second", "lower the frequency")
        kind, names = (perf.TYPE_HARDWARE, _HARDWARE) if event in _HARDWARE else (perf.TYPE_SOFTWARE, _SOFTWARE)
        flags = perf.DISABLED | (perf.FREQ if mode == "freq" else 0)
        attr = perf.Attr(kind, names.index(event), int(number), flags=flags)
        registers = CONVENTIONS[facts.machine]
        # The context is the registers, then the period, then the address.
        terms = {"ip": instruction_pointer(registers), "period": word_at(registers.size, UINT64)}
        if event.endswith("-faults"):
            terms["addr"] = word_at(registers.size + WORD, UINT64)
        else:
            # Other events leave a stale address in the sample.
            terms["addr"] = unreadable(f"{event} has no addr; only faults do")

        def site(cpu: int) -> Site:
            opener = partial(perf.open_event, attr, cpu)
            point = AttachPoint(f"{target}{cpu}", bpf.PROG_PERF_EVENT, opener, sampled_cpu=cpu, exclusive=True)
            return Site(event, point, terms=terms)

        return Matches([site(cpu) for cpu in facts.online_cpus])

    def explain(self, function: str, error: OSError) -> ProbeError:
        if function in _HARDWARE and error.errno in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV):
            return ProbeError(
                Reason.UNSUPPORTED,
                f"this machine has no PMU that samples {function}",
                "use cpu-clock instead",
            )
        return super().explain(function, error)


SOURCES = [PerfEvent()]
