"""`tracepoint`: a static tracepoint, with the fields of its format file."""

from __future__ import annotations

import fnmatch
import re
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.host.tracefs import Format, FormatField
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.code import Code, Types
from perfbpfd.language.types import VOID, Array, Int, Opaque, Pointer, Type, pointer_to
from perfbpfd.language.values import Value
from perfbpfd.sources.base import NAME, AttachPoint, Found, Site, Source, absent, cap, in_module

_NOISE = re.compile(r"\b(const|volatile|__user|__rcu|__data_loc|__rel_loc)\b|__attribute__\(\(.*\)\)|\[\]")
# They fire in interrupts, or for somebody other than the task that happens to be running.
_BYSTANDERS = (
    "*irq*", "*timer_expire*", "tcp_retransmit*", "tcp_receive_reset", "tcp_probe", "kfree_skb", "netif_*",
    "napi_*", "udp_fail_*", "block_rq_complete", "block_rq_error", "sched_wak*", "inet_sock_set_state",
)  # fmt: skip


def runs_for_others(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name.rpartition(":")[2], pattern) for pattern in _BYSTANDERS)


def parse_type(declared: str, types: Types) -> Type | None:
    base = " ".join(_NOISE.sub(" ", declared).replace("*", " ").split())
    found = VOID if base == "void" else types.named(base)
    if "*" not in declared:
        return found
    found = found or Opaque(base)
    for _ in range(declared.count("*")):
        found = pointer_to(found)
    return found


def read_field(field: FormatField, code: Code) -> Value:
    type_ = parse_type(field.declared, code.types)
    if "_loc " in field.declared:
        # The field holds the length and the place of the data, which follows the fixed fields.
        place = code.context(field.offset, Int(2, False, "u16"), 4).code
        start = field.offset + field.size if "__rel_loc" in field.declared else 0
        element = type_ or Int(1, False, "u8")
        return code.load(f"{code.context_address()} + {start} + {place}", Array(element, 0, field.declared))
    if field.length is not None:
        count = int(field.length) if field.length.isdigit() and int(field.length) else field.size
        element = (
            type_ if type_ and type_.size else Int(field.size // count if count else 1, field.signed, field.declared)
        )
        type_ = Array(element, field.size // element.size, f"{field.declared}[{field.length}]")
    elif type_ is None or type_.size > field.size:
        type_ = Int(field.size, field.signed, field.declared)
    elif isinstance(type_, Int) and type_.enumerators and field.signed:
        type_ = Int(type_.size, True, type_.spelling, type_.enumerators)
    if isinstance(type_, Int | Pointer) and field.size in (1, 2, 4, 8) and field.offset % field.size == 0:
        return code.context(field.offset, type_, field.size)
    return code.load(f"{code.context_address()} + {field.offset}", type_)


def describe_fields(name: str, fields: tuple[FormatField, ...]) -> str:
    declarations = (
        f"{field.declared} {field.name}{'' if field.length is None else f'[{field.length}]'}" for field in fields
    )
    return f"{name}({', '.join(declarations).replace('* ', '*')})"


def _open(tracepoint_id: int) -> Handle:
    return perf.open_event(perf.Attr(perf.TYPE_TRACEPOINT, tracepoint_id), cpus.online()[0])


def tracepoint_point(name: str, format_: Format, facts: Facts) -> AttachPoint:
    return AttachPoint(
        f"tracepoint:{name}:{format_.id}",
        bpf.PROG_TRACEPOINT,
        partial(_open, format_.id),
        exclusive=True,
        counts_misses=facts.counts_skipped_hits,
        verdict=1,
    )


def need_tracefs(facts: Facts) -> None:
    if facts.tracefs is None:
        raise ProbeError(
            Reason.PERMISSION,
            "tracefs is not mounted, or may not be read",
            "as root: mount -t tracefs tracefs /sys/kernel/tracing",
        )


def module_of(name: str, facts: Facts) -> str:
    return next((symbol.module for symbol in facts.symbols.functions(f"__traceiter_{name}")), "")


class Tracepoint(Source):
    name = "tracepoint"
    help = "A tracepoint, with the fields of its format"
    form = "category:name, or a glob"
    pattern = rf"({NAME}:)?{NAME}"
    terms = frozenset({"args"})

    def find(self, target: str, facts: Facts, at_return: bool) -> Found:
        need_tracefs(facts)
        category, _, name = target.rpartition(":")
        exact = category and not is_glob(target)
        matches = [target] if exact else fnmatch.filter(facts.tracepoints, f"{category or '*'}:{name}")
        cap(target, len(matches))
        sites = []
        for match in matches:
            if format_ := facts.format(match):
                module = module_of(match.partition(":")[2], facts)
                sites.append(
                    Site(
                        match if is_glob(target) else target,
                        in_module(tracepoint_point(match, format_, facts), facts, module),
                        arguments={field.name: partial(read_field, field) for field in format_.fields},
                        signature=describe_fields(match, format_.fields),
                        module=module,
                        optional=is_glob(target),
                    )
                )
        if not sites:
            hint = suggest(target, facts.tracepoints)
            raise absent(facts, category or name, f"no tracepoint {target} in this kernel", hint)
        return Found(sites)


SOURCES = [Tracepoint()]
