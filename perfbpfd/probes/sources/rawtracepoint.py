"""`rawtracepoint`: a tracepoint's own arguments, typed from BTF."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.base.text import is_glob
from perfbpfd.host.btf import TYPEDEF
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.access import Operand, in_context
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import KnownAddress
from perfbpfd.probes.language.types import REGISTER, Pointer, Signature, Type, in_one_register
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import (
    NAME,
    AttachPoint,
    Matches,
    Site,
    Source,
    Wanted,
    check_site_count,
    fixed,
    handed_over,
    in_module,
    missing_target,
)
from perfbpfd.probes.sources.calls import by_value

_PREFIX = "__traceiter_"
# These fire all the time, and their only pointers are to tasks. So it pays to let the verifier know their types.
_OF_SCHEDULER = ("sched_switch", "sched_waking", "sched_wakeup", "sched_wakeup_new")
# These fire with interrupts off, on real-time kernels too, and never in an NMI.
_WITH_INTERRUPTS_OFF = (*_OF_SCHEDULER, "irq_handler_entry", "irq_handler_exit")
# Nothing that interrupts one of these passes it again. Another task can, if the program may be preempted.
_NEVER_NESTED = ("sys_enter", "sys_exit", "softirq_entry", "softirq_exit")


def raw_signature(name: str, module: str, facts: Facts) -> Signature | None:
    """A tracepoint's arguments. The functions that the kernel generates for it have them, after one of their own."""
    btf = facts.btf(module)
    if btf is None:
        return None
    for prefix in (_PREFIX, "__probestub_", "__bpf_trace_"):
        if found := btf.signature(prefix + name):
            break
    else:
        found = btf.callback(f"btf_trace_{name}")
    return Signature(name, found.result, found.parameters[1:]) if found else None


def with_typed_arguments(point: AttachPoint, facts: Facts) -> AttachPoint:
    """The same tracepoint for a program that the verifier checks against the types of its arguments."""
    btf = facts.btf(point.module)
    if not (btf and (btf_id := btf.find(f"btf_trace_{point.raw_tracepoint}", TYPEDEF))):
        message = f"tp_btf needs BTF for {point.raw_tracepoint}, and this kernel has none"
        raise ProbeError(Reason.UNSUPPORTED, message, "use raw_tp")
    return replace(
        point, program_type=bpf.PROG_TRACING, attach_type=bpf.TRACE_RAW_TP, btf_id=btf_id, raw_tracepoint=None
    )


def _modules_of(pattern: str, facts: Facts) -> dict[str, str]:
    """The tracepoints that a name or a glob matches, each with its module. Asking BTF spares reading kallsyms."""
    if (btf := facts.btf()) and btf.find(f"btf_trace_{pattern}", TYPEDEF):
        return {pattern: ""}
    iterators = (symbol for symbol in facts.symbols.functions(_PREFIX + pattern) if "." not in symbol.name)
    return {symbol.name.removeprefix(_PREFIX): symbol.module for symbol in iterators}


def _argument(label: str, type_: Type, position: int, knows_tasks: bool) -> Operand:
    in_register = in_one_register(type_)
    if in_register is None:
        return by_value(label, type_)
    if knows_tasks and isinstance(type_, Pointer):
        return fixed(Value(type_, KnownAddress(argument=WORD * position)))
    return handed_over(in_context(WORD * position, in_register))


def _is_never_skipped(name: str, facts: Facts) -> bool:
    """The kernel skips a raw tracepoint's program only while that same program is under way on the CPU."""
    return name in _WITH_INTERRUPTS_OFF or (name in _NEVER_NESTED and not facts.has_faultable_tracepoints)


class RawTracepoint(Source):
    name = "rawtracepoint"
    help = "A tracepoint, with the arguments that the kernel passes to it"
    form = "a tracepoint's name, or a glob"
    pattern = rf"({NAME}:)?{NAME}"
    terms = frozenset({"args", "argN"})

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        pattern = target.rpartition(":")[2]
        modules = _modules_of(pattern, facts)
        if not modules:
            names = (symbol.name.removeprefix(_PREFIX) for symbol in facts.symbols.functions(_PREFIX + "*"))
            raise missing_target(facts, pattern, f"no raw tracepoint {pattern} in this kernel", suggest(pattern, names))
        check_site_count(target, len(modules))
        return Matches([self._site(name, module, facts, wanted, is_glob(pattern)) for name, module in modules.items()])

    def _site(self, name: str, module: str, facts: Facts, wanted: Wanted, optional: bool) -> Site:
        point = AttachPoint(f"raw:{name}", bpf.PROG_RAW_TRACEPOINT, raw_tracepoint=name, counts_misses=True)
        point = replace(point, is_never_skipped=_is_never_skipped(name, facts))
        signature = raw_signature(name, module, facts)
        parameters = signature.parameters if signature else (("", REGISTER),) * self.most_arguments
        if knows_tasks := bool(signature and wanted.takes_any_hook and name in _OF_SCHEDULER):
            point = with_typed_arguments(point, facts)
        operands = [
            (label, _argument(label, type_, position, knows_tasks))
            for position, (label, type_) in enumerate(parameters)
        ]
        return Site(
            name,
            in_module(point, facts, module),
            arguments={label: operand for label, operand in operands if label},
            positional=tuple(operand for _, operand in operands),
            signature=str(signature or "this kernel has no BTF for it"),
            module=module,
            optional=optional,
            typed=signature is not None,
            may_interrupt=True,
        )


SOURCES = [RawTracepoint()]
