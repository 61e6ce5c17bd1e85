"""Which kind of hook a system call gets.

A hook on the call's entry point costs other calls nothing. Its tracepoints send every system call of the host down a
slower path, so they are kept only where they are the more exact, or where there is no choice.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types, offset_of, typed
from perfbpfd.probes.language.types import SYSCALL_RESULT
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import Exit, Route, Site, Wanted
from perfbpfd.probes.sources.calls_of_32_bits import NATIVE_PREFIXES, Twin
from perfbpfd.probes.sources.fentry import site_if_allowed
from perfbpfd.probes.sources.functions import find_functions
from perfbpfd.probes.sources.kprobe import typed_site

# A glob with more calls keeps the tracepoints.
MOST_ENTRY_POINTS = 64
_NEVER_RETURN = ("exit", "exit_group")


class _KeepsTracepoints(Exception):
    """Says why a call's entry point gets no hook, in words that follow "since"."""


def _check_entry_point(call: str, calls_in_target: int, facts: Facts, wanted: Wanted) -> None:
    """Raise _KeepsTracepoints for what can be told without looking at the function."""
    if wanted.needs_tracepoints:
        raise _KeepsTracepoints("the kernel has refused a hook on an entry point")
    if calls_in_target > MOST_ENTRY_POINTS:
        raise _KeepsTracepoints(f"its glob matches more than {MOST_ENTRY_POINTS} calls")
    if facts.btf() is None:
        raise _KeepsTracepoints("this kernel has no BTF")
    if facts.may_inline_entry_points:
        raise _KeepsTracepoints("this kernel's linker may have inlined the entry points")
    if call in _NEVER_RETURN and wanted.returns is Returns.ALONE:
        raise _KeepsTracepoints(f"{call} never returns")


def _site_of_entry_point(call: str, facts: Facts, at_return: bool) -> Site:
    """The site of the function through which 64-bit programs make a call. Raises _KeepsTracepoints.

    Where a task can lose its CPU inside an fentry or fexit program, the other tasks' hits there are skipped meanwhile.
    On most kernels a tracepoint's program cannot be preempted, and is skipped exactly when a kprobe's would be.
    """
    try:
        [function], _ = find_functions(NATIVE_PREFIXES[facts.machine] + call, "", facts)
    except (ProbeError, ValueError):
        raise _KeepsTracepoints(f"{call} has no entry point that can be hooked") from None
    has_kprobes = facts.has_pmu("kprobe")
    is_fentry_less_exact = facts.preempts_kernel_code and not facts.has_preemptible_syscall_tracepoints
    if is_fentry_less_exact and at_return:
        raise _KeepsTracepoints("this kernel would skip an fexit whenever it preempts one")
    if not (is_fentry_less_exact and has_kprobes) and (site := site_if_allowed(function, facts)):
        return replace(site, entry=replace(site.entry, route=Route("fentry", "fentry")))
    if at_return or not has_kprobes:
        # A kretprobe would lose the returns of all but a few calls that are under way at once.
        raise _KeepsTracepoints("this kernel has no fentry for it")
    site = typed_site(function, facts, at_return=False)
    # The hooks for 32-bit callers may be in trampolines, whose programs can be interrupted.
    return replace(site, entry=replace(site.entry, exclusive=False, route=Route("kprobe", "the perf_kprobe PMU")))


def _argument(of_tracepoint: Operand, register: int, types: Types) -> Value:
    """An argument from the caller's register at an offset, with the type that the tracepoint declares."""
    return typed(nodes.UserRegister(register), of_tracepoint(types).type)


def _result(returned: Operand, types: Types) -> Value:
    return Value(SYSCALL_RESULT, returned(types).word)


def _moved_to(function: Site, traced: Site, machine: str) -> Site:
    """The site `traced`, with the hooks of a function in the place of its tracepoints."""
    registers = CONVENTIONS[machine]
    arguments = {
        name: functools.partial(_argument, operand, registers.offsets[register])
        for (name, operand), register in zip(traced.arguments.items(), registers.syscall_arguments, strict=False)
    }
    assert function.retval
    return replace(
        traced,
        entry=function.entry,
        exits=tuple(Exit(each.point, each.call_id) for each in function.exits),
        arguments=arguments,
        positional=tuple(arguments.values()),
        retval=functools.partial(_result, function.retval),
        call_id=function.call_id,
    )


def _argument_after_call(of_tracepoint: Operand, position: int, machine: str, types: Types) -> Value:
    """On arm64 the result has replaced the first argument by then, but the kernel has a copy of that."""
    registers = CONVENTIONS[machine]
    name = registers.syscall_arguments[position]
    offset = offset_of(types, "pt_regs", f"orig_{name}") if name == registers.result else registers.offsets[name]
    return _argument(of_tracepoint, offset, types)


def with_arguments_at_return(traced: Site, native: Site, twins: Sequence[Site], machine: str) -> list[Site]:
    """The sites of one call, for a hook on its return alone. The arguments are still in the caller's registers."""
    arguments = {
        name: functools.partial(_argument_after_call, operand, position, machine)
        for position, (name, operand) in enumerate(traced.arguments.items())
    }
    native = replace(native, arguments=arguments, positional=tuple(arguments.values()))
    return [replace(site, keeps_arguments=True) for site in (native, *twins)]


def routed(
    traced: Site, twins: Sequence[Twin], call: str, calls_in_target: int, facts: Facts, wanted: Wanted
) -> list[Site]:
    """The site of a call for 64-bit programs by the best route, followed by those twins that are needed beside it.

    `traced` is the site of the call's tracepoints, and `call` their name.
    """
    has_return = wanted.at_return and call not in _NEVER_RETURN
    try:
        _check_entry_point(call, calls_in_target, facts, wanted)
        site = _moved_to(_site_of_entry_point(call, facts, has_return), traced, facts.machine)
    except _KeepsTracepoints as why:
        route = Route("tracepoint", f"tracepoints, which slow all system calls, since {why}")
        return [replace(traced, entry=replace(traced.entry, route=route)), *(twin.site for twin in twins)]
    # Where 32-bit programs come through the very same function, only their arguments need a program of their own.
    needed = [twin for twin in twins if site.arguments or not twin.shares_entry_point]
    if task_bit := next((twin.site.entry.task_bit for twin in needed if twin.shares_entry_point), None):
        only_64_bits = functools.partial(replace, task_bit=task_bit._replace(is_set=False))
        exits = tuple(replace(each, point=only_64_bits(each.point)) for each in site.exits)
        site = replace(site, entry=only_64_bits(site.entry), exits=exits)
    sites = [site, *(twin.site for twin in needed)]
    # A call that never comes back would keep the trampoline of an fexit alive for ever.
    return [replace(each, exits=()) for each in sites] if call in _NEVER_RETURN else sites
