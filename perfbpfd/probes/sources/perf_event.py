"""`perf_event`: samples of a software, hardware or raw event, on every CPU."""

from __future__ import annotations

import errno
import functools
import operator
import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, ProbeError, Problem, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language.access import Operand
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Literal
from perfbpfd.probes.language.types import UINT64
from perfbpfd.probes.sources.base import AttachPoint, Matches, Site, Source, Wanted, word_at
from perfbpfd.probes.sources.calls import instruction_pointer
from perfbpfd.probes.sources.sample_terms import ADDRESS, SAMPLE_TERMS, SampleTerm

_SOFTWARE = (
    "cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations", "minor-faults", "major-faults",
    "alignment-faults", "emulation-faults",
)  # fmt: skip
_HARDWARE = (
    "cycles", "instructions", "cache-references", "cache-misses", "branch-instructions", "branch-misses",
    "bus-cycles", "stalled-cycles-frontend", "stalled-cycles-backend", "ref-cycles",
)  # fmt: skip
_RAW = "r[0-9a-fA-F]{1,16}"
_DEFAULT_FREQUENCY = 99
# The terms that need the address of the data which the event is about.
_OF_AN_ADDRESS = ("addr", "phys_addr", "data_pgsz")
_FIELDS_OF_HARDWARE = ("txn", "weight", "data_src")
_NAMED_EVENT = shapes.choice(*_SOFTWARE, *_HARDWARE)


def _read_event(node: shapes.Node, problems: list[Problem]) -> str:
    return str(node.value) if re.fullmatch(_RAW, str(node.value)) else str(_NAMED_EVENT.convert(node, problems))


_EVENT = shapes.Shape(
    "an event such as cpu-clock or r01cd",
    (str,),
    _read_event,
    {"anyOf": [_NAMED_EVENT.schema, shapes.pattern("", _RAW).schema]},
)
_OPTIONS = {
    "event": shapes.Option(_EVENT, "The event to sample: one of perf's names, or r and a raw code", required=True),
    "frequency": shapes.Option(shapes.whole(1, 100_000), "Samples per second on each CPU"),
    "period": shapes.Option(shapes.whole(1, (1 << 63) - 1), "One sample every so many events"),
    "precise": shapes.Option(shapes.whole(0, 3), "How many p's perf would put after the event"),
    "config1": shapes.Option(shapes.whole(0, U64), "The second word of a raw event, such as a load's least latency"),
}


@frozen
class _Event:
    """An event and how to sample it. As a target, it is written much as perf does: `cycles/freq=99,precise=2/`."""

    name: str
    freq: int = 0
    period: int = 0
    precise: int = 0
    config1: int = 0

    @classmethod
    def parse(cls, target: str) -> _Event:
        name, settings, _ = target.split("/")
        return cls(name, **{key: int(number) for key, number in re.findall(r"(\w+)=(\d+)", settings)})

    def __str__(self) -> str:
        settings = (f"{key}={number}" for key, number in vars(self).items() if key != "name" and number)
        return f"{self.name}/{','.join(settings)}/"

    @property
    def is_fault(self) -> bool:
        return self.name.endswith("-faults")

    @property
    def is_sampled_by_interrupt(self) -> bool:
        """Whether it is a clock or the processor's. The kernel counts the other events where they happen."""
        return self.name not in _SOFTWARE or self.name.endswith("-clock")

    def attr(self, sample_type: int) -> perf.Attr:
        if self.name in _SOFTWARE:
            type_, config = perf.TYPE_SOFTWARE, _SOFTWARE.index(self.name)
        elif self.name in _HARDWARE:
            type_, config = perf.TYPE_HARDWARE, _HARDWARE.index(self.name)
        elif ":" in self.name:
            type_, config = map(int, self.name.split(":"))
        else:
            type_, config = perf.TYPE_RAW, int(self.name[1:], 16)
        flags = perf.DISABLED | (perf.FREQ if self.freq else 0) | self.precise * perf.PRECISE_IP
        return perf.Attr(type_, config, self.freq or self.period, sample_type, flags=flags, config1=self.config1)

    def asked_for(self, terms: Collection[str]) -> dict[str, SampleTerm]:
        """Those of these terms that are read from the sample itself."""
        known = SAMPLE_TERMS if self.is_fault else {**SAMPLE_TERMS, "addr": ADDRESS}
        return {name: term for name, term in known.items() if name in terms}


def _target(event: str, frequency: int = 0, period: int = 0, precise: int = 0, config1: int = 0) -> str:
    """Clocks and hardware default to 99 samples per second, and other events to a sample each."""
    if frequency and period:
        raise Problem("give frequency or period, not both")
    if event in _SOFTWARE and (precise or config1):
        raise Problem(f"{event} is a software event, so precise and config1 do not apply", "leave them out")
    if not (frequency or period):
        is_frequent = event not in _SOFTWARE or event.endswith("-clock")
        frequency, period = (_DEFAULT_FREQUENCY, 0) if is_frequent else (0, 1)
    return str(_Event(event, frequency, period, precise, config1))


def numbered_event(type_: int, config: int, frequency: int) -> str:
    """The target for an event that is given by the numbers of perf_event_open. Its name is `TYPE:CONFIG` if need be."""
    names = {perf.TYPE_SOFTWARE: _SOFTWARE, perf.TYPE_HARDWARE: _HARDWARE}.get(type_, ())
    return _target(names[config] if config < len(names) else f"{type_}:{config}", frequency)


class PerfEvent(Source):
    name = "perf_event"
    help = "Samples of a software or hardware event"
    terms = frozenset({"ip", "period", "addr", *SAMPLE_TERMS})
    known_terms = MappingProxyType({name: term.from_field(Literal(0)) for name, term in SAMPLE_TERMS.items()})
    follows_cpus = True

    def target(self) -> shapes.Shape:
        def from_record(record: shapes.Settings, _: Place) -> str:
            return _target(**record.values)

        return shapes.either(
            shapes.then(_EVENT, lambda event, _: _target(event)),
            shapes.then(shapes.record(_OPTIONS), from_record),
        )

    def check_terms(self, target: str, terms: Collection[str]) -> None:
        event = _Event.parse(target)
        # Other events leave a stale address in the sample, or none.
        if not (event.is_fault or event.precise) and (needy := [name for name in _OF_AN_ADDRESS if name in terms]):
            raise Problem(f"{event.name} has no {needy[0]}; only faults and precise events do", "sample minor-faults")
        for name, term in event.asked_for(terms).items():
            if event.name in _SOFTWARE and term.field in _FIELDS_OF_HARDWARE:
                hint = "sample a precise event of the processor"
                raise Problem(f"{event.name} has no {name}, which comes from hardware", hint)
        sample_types = {term.sample_type for term in event.asked_for(terms).values()}
        if {perf.SAMPLE_WEIGHT, perf.SAMPLE_WEIGHT_STRUCT} <= sample_types:
            raise Problem("a sample has either a weight or its three parts", "write weight1 in place of weight")

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        event = _Event.parse(target)
        most = int(facts.read("proc/sys/kernel/perf_event_max_sample_rate") or 100_000)
        if event.freq > most:
            raise ProbeError(Reason.LIMIT, f"this kernel allows {most} samples per second", "lower the frequency")
        asked = event.asked_for(wanted.terms)
        if asked and not facts.prepares_samples:
            raise ProbeError(
                Reason.UNSUPPORTED,
                f"this kernel runs a program before it has put {next(iter(asked))} into the sample",
                "use Linux 6.3 or later, with BTF",
            )
        sample_type = functools.reduce(operator.or_, (term.sample_type for term in asked.values()), 0)
        if not asked.keys().isdisjoint(_OF_AN_ADDRESS):
            sample_type |= perf.SAMPLE_ADDR
        registers = CONVENTIONS[facts.machine]
        # The context is the registers, then the period, then the address.
        operands: dict[str, Operand] = {
            "ip": instruction_pointer(registers),
            "period": word_at(registers.size, UINT64),
            "addr": word_at(registers.size + WORD, UINT64),
            **{name: term.read for name, term in asked.items()},
        }

        def site(cpu: int) -> Site:
            identity = f"{target}{cpu}" + (f" with {sample_type:#x}" if sample_type else "")
            opener = partial(perf.open_event, event.attr(sample_type), cpu)
            point = AttachPoint(identity, bpf.PROG_PERF_EVENT, opener, sampled_cpu=cpu, exclusive=True)
            point = replace(point, samples_per_second=event.freq if event.name.endswith("-clock") else 0)
            return Site(event.name, point, terms=operands, is_sampled_by_interrupt=event.is_sampled_by_interrupt)

        return Matches([site(cpu) for cpu in facts.online_cpus])

    def explain(self, function: str, error: OSError) -> ProbeError:
        if function not in _SOFTWARE and error.errno in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV):
            return ProbeError(
                Reason.UNSUPPORTED,
                f"this machine has no PMU that samples {function} in this way",
                "use cpu-clock instead, or a lower `precise`",
            )
        return super().explain(function, error)


SOURCES = [PerfEvent()]
