"""`tracepoint`: a static tracepoint, with the fields of its format file."""

from __future__ import annotations

import fnmatch
import re
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.base.text import is_glob
from perfbpfd.host.facts import Facts
from perfbpfd.host.tracefs import Format, FormatField
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.decoders.ksym import stack_in_system_call
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, in_context, load
from perfbpfd.probes.language.types import BUILTIN_INTS, VOID, Array, Int, Opaque, Pointer, Type, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import (
    NAME,
    AttachPoint,
    Matches,
    Site,
    Source,
    Wanted,
    check_site_count,
    in_module,
    missing_target,
)

# The words of a declaration that do not change how it is read.
_NOISE = re.compile(r"\b(const|volatile|__user|__rcu|__data_loc|__rel_loc)\b|__attribute__\(\(.*\)\)|\[\]")
SYSCALLS = "syscalls:"
# The terms that the tracepoint of a system call reads in a way of its own.
SYSCALL_TERMS = {"stack": stack_in_system_call}
_CONTEXT = nodes.Builtin(nodes.Fact.CONTEXT_ADDRESS)


def _parse_type(declared: str, types: Types) -> Type | None:
    """The type that a format file declares. A pointer to an unknown type is still a pointer."""
    base = " ".join(_NOISE.sub(" ", declared).replace("*", " ").split())
    found = VOID if base == "void" else types.named(base)
    if "*" not in declared:
        return found
    found = found or Opaque(base)
    for _ in range(declared.count("*")):
        found = pointer_to(found)
    return found


def _dynamic_array(field: FormatField, element: Type | None) -> Value:
    """A `__data_loc` or `__rel_loc` field. Its lower half says where the data is, after the fixed fields."""
    place = in_context(field.offset, BUILTIN_INTS["u16"], size=4).word
    counted_from = field.offset + field.size if "__rel_loc" in field.declared else 0
    address = nodes.Operation(nodes.Operator.ADD, nodes.plus(_CONTEXT, counted_from), place)
    return load(address, Array(element or BUILTIN_INTS["u8"], 0, field.declared))


def _array_type(field: FormatField, length: str, element: Type | None) -> Array:
    """The type of an array of fixed size. Its length may be written as a name, which says nothing here."""
    if element is None or element.size == 0:
        count = int(length) if length.isdigit() else 0
        element = Int(field.size // count if count else 1, field.signed, field.declared)
    return Array(element, field.size // element.size, f"{field.declared}[{length}]")


def _plain_type(field: FormatField, declared: Type | None) -> Type:
    """The type of a field that is no array. Where the declaration does not fit the field, the field is right."""
    if declared is None or declared.size > field.size:
        return Int(field.size, field.signed, field.declared)
    if isinstance(declared, Int) and declared.enumerators and field.signed:
        return Int(declared.size, True, declared.spelling, declared.enumerators)
    return declared


def read_field(field: FormatField, types: Types) -> Value:
    """The value of a field of a tracepoint's record."""
    declared = _parse_type(field.declared, types)
    if "_loc " in field.declared:
        return _dynamic_array(field, declared)
    type_ = _plain_type(field, declared) if field.length is None else _array_type(field, field.length, declared)
    is_aligned_word = field.size in (1, 2, 4, 8) and field.offset % field.size == 0
    if isinstance(type_, Int | Pointer) and is_aligned_word:
        return in_context(field.offset, type_, field.size)
    return load(nodes.plus(_CONTEXT, field.offset), type_)


def describe_fields(name: str, fields: tuple[FormatField, ...]) -> str:
    """A tracepoint's fields, written like a function's parameters."""
    declarations = []
    for field in fields:
        length = "" if field.length is None else f"[{field.length}]"
        declarations.append(f"{field.declared} {field.name}{length}".replace("* ", "*"))
    return f"{name}({', '.join(declarations)})"


def _open(tracepoint_id: int) -> Handle:
    return perf.open_event(perf.Attr(perf.TYPE_TRACEPOINT, tracepoint_id), cpus.online()[0])


def tracepoint_point(name: str, format_: Format, facts: Facts) -> AttachPoint:
    """The point of the tracepoint `category:name`."""
    return AttachPoint(
        f"tracepoint:{name}:{format_.id}",
        bpf.PROG_TRACEPOINT,
        partial(_open, format_.id),
        # Linux 7 runs the programs of system calls with no guard against each other, and may preempt them.
        exclusive=not name.startswith(SYSCALLS),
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
    """The module that defines a tracepoint. It is empty for the kernel proper."""
    return next((symbol.module for symbol in facts.symbols.functions(f"__traceiter_{name}")), "")


class Tracepoint(Source):
    name = "tracepoint"
    help = "A tracepoint, with the fields of its format"
    form = "category:name, or a glob"
    pattern = rf"({NAME}:)?{NAME}"
    terms = frozenset({"args"})

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        need_tracefs(facts)
        category, _, name = target.rpartition(":")
        exact = category and not is_glob(target)
        matches = [target] if exact else fnmatch.filter(facts.tracepoints, f"{category or '*'}:{name}")
        check_site_count(target, len(matches))
        sites = []
        for match in matches:
            if format_ := facts.format(match):
                module = module_of(match.partition(":")[2], facts)
                sites.append(
                    Site(
                        match if is_glob(target) else target,
                        in_module(tracepoint_point(match, format_, facts), facts, module),
                        arguments={field.name: partial(read_field, field) for field in format_.fields},
                        terms=SYSCALL_TERMS if match.startswith(SYSCALLS) else {},
                        signature=describe_fields(match, format_.fields),
                        module=module,
                        optional=is_glob(target),
                        may_interrupt=True,
                    )
                )
        if not sites:
            hint = suggest(target, facts.tracepoints)
            raise missing_target(facts, category or name, f"no tracepoint {target} in this kernel", hint)
        return Matches(sites)


SOURCES = [Tracepoint()]
