"""The system calls of 32-bit programs. Tracepoints do not fire for them, so their entry points get hooks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.decoders.syscall_name import bit_of_32_bit_calls
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types
from perfbpfd.probes.language.types import SYSCALL_RESULT, VOID, Int, Pointer, Type
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import AttachPoint, Exit, Site, TaskBit, may_be_absent
from perfbpfd.probes.sources.forms_of_32_bits import Form, forms_of
from perfbpfd.probes.sources.function import cheapest_site
from perfbpfd.probes.sources.functions import Function, is_traceable

# For each machine, how the entry points begin that a 32-bit call may take. It takes the first kind if that exists.
_PREFIXES = {"x86_64": ("__ia32_compat_sys_", "__ia32_sys_"), "aarch64": ("__arm64_compat_sys_", "__arm64_sys_")}
NATIVE_PREFIXES = {"x86_64": "__x64_sys_", "aarch64": "__arm64_sys_"}
_REGISTERS = {"x86_64": ("bx", "cx", "dx", "si", "di", "bp"), "aarch64": ("x0", "x1", "x2", "x3", "x4", "x5")}
# The exceptions, in the kernel's tables of 32-bit calls.
_UNUSED_COMPAT_FORMS = {
    "x86_64": ("sendfile64", "epoll_pwait", "process_vm_readv", "process_vm_writev"),
    "aarch64": ("sendfile64", "process_vm_readv", "process_vm_writev"),
}
_WORD_OF_32_BITS = 4
_WIDE_TYPES = ("loff_t", "u64", "__u64", "s64")


class Twin(NamedTuple):
    """A site for 32-bit callers, and whether it is on the very function through which the others come."""

    site: Site
    shares_entry_point: bool


class EntryPoints:
    """The functions through which this kernel takes the system calls of 32-bit programs."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._prefixes = _PREFIXES[facts.machine]
        symbols = (each for prefix in self._prefixes for each in facts.symbols.functions(prefix + "*"))
        # A weak symbol is the stub for an entry point that this kernel lacks.
        self._symbols = {symbol.name: symbol for symbol in symbols if not symbol.is_weak}
        if not any(name.startswith(self._prefixes[0]) for name in self._symbols):
            self._symbols = {}

    def twins(self, native: Site, call: str, at_return: bool) -> list[Twin]:
        """The sites that offer for 32-bit callers what `native` does for the others. Raises ProbeError."""
        found = ((form, self._entry_point(form)) for form in forms_of(call))
        twins = []
        for form, function in found:
            if function:
                shared = self._shared_with_64_bits(function, native, call)
                twins.append(Twin(self._twin(native, form, shared or function, at_return), shared is not None))
        return twins

    def _entry_point(self, form: Form) -> Function | None:
        prefixes = self._prefixes[1:] if form.name in _UNUSED_COMPAT_FORMS[self._facts.machine] else self._prefixes
        symbol = next((self._symbols[each + form.name] for each in prefixes if each + form.name in self._symbols), None)
        return Function(symbol) if symbol and is_traceable(symbol, self._facts) else None

    def _twin(self, native: Site, form: Form, function: Function, at_return: bool) -> Site:
        facts, machine = self._facts, self._facts.machine
        site = cheapest_site(function, facts, at_return)
        may_serve_both = function.symbol.name.startswith(NATIVE_PREFIXES[machine])

        def point(of_function: AttachPoint) -> AttachPoint:
            return replace(
                of_function,
                identity=f"{of_function.identity}:{form.selector}",
                is_twin=True,
                task_bit=TaskBit(*bit_of_32_bit_calls(KernelTypes(facts)), is_set=True) if may_serve_both else None,
                selector=None if form.selector is None else (_offset(machine, 0), form.selector),
                counts_misses=native.entry.counts_misses,
            )

        arguments = {
            label: functools.partial(_argument, native.positional[: position + 1], form, machine)
            for position, label in enumerate(native.arguments)
        }
        assert site.retval
        return replace(
            native,
            entry=point(site.entry),
            exits=tuple(Exit(point(each.point), each.call_id) for each in site.exits),
            arguments=arguments,
            positional=tuple(arguments.values()),
            retval=functools.partial(_result, site.retval, form, machine),
            call_id=site.call_id,
            loses_returns=site.loses_returns,
            optional=True,
        )

    def _shared_with_64_bits(self, function: Function, native: Site, call: str) -> Function | None:
        """The entry point of 64-bit callers, if that is the same function. The kernel takes hooks under one name only.

        On x86-64, a call with no arguments has one function with two names. Its address may be hidden.
        """
        name = NATIVE_PREFIXES[self._facts.machine] + call
        is_alias = function.symbol.name == self._prefixes[1] + call and not native.arguments
        symbol = self._facts.symbols.first_named(name) if is_alias or function.symbol.name == name else None
        return Function(symbol) if symbol else None


def _offset(machine: str, position: int) -> int:
    return CONVENTIONS[machine].offsets[_REGISTERS[machine][position]]


def _register(machine: str, position: int) -> nodes.Word:
    """The caller's register for the argument at a position."""
    return nodes.Load(nodes.plus(nodes.Builtin(nodes.Fact.USER_REGISTERS), _offset(machine, position)), 4)


def _is_alike(type_: Type) -> bool:
    """Whether an argument means the same from a 32-bit caller: it fits a register, and so does what it points to."""
    if isinstance(type_, Pointer):
        target = type_.target
        is_address = target.spelling.endswith("struct sockaddr")
        return is_address or target == VOID or (isinstance(target, Int) and target.size <= _WORD_OF_32_BITS)
    return type_.spelling not in _WIDE_TYPES


def _argument(native: Sequence[Operand], form: Form, machine: str, types: Types) -> Value:
    """The last of these arguments of the 64-bit call, as the form has it. It fails if they differ."""
    *earlier, value = (operand(types) for operand in native)
    position = len(earlier)
    has_moved = position >= form.arguments_in_order or any(each.type.spelling in _WIDE_TYPES for each in earlier)
    if form.may_split_arguments:
        has_moved |= any(each.signed and each.type.size > _WORD_OF_32_BITS for each in (*earlier, value))
        has_moved |= not all(_is_alike(each.type) for each in earlier)
    if has_moved or not _is_alike(value.type):
        return may_be_absent(value, absent_as=position + 1)
    word = _register(machine, position)
    if form.has_array:
        word = nodes.Load(nodes.plus(_register(machine, 1), _WORD_OF_32_BITS * position), _WORD_OF_32_BITS)
    size = min(value.type.size, _WORD_OF_32_BITS // 2 if form.name.endswith("16") else _WORD_OF_32_BITS)
    return replace(value, node=nodes.Narrow(word, size, value.signed))


def _result(returned: Operand, form: Form, machine: str, types: Types) -> Value:
    """What the 64-bit call would have returned."""
    word = returned(types).word
    if form.result_at:
        position, size = form.result_at
        word = nodes.Choice(word, word, nodes.Load(_register(machine, position), size))
    return may_be_absent(Value(SYSCALL_RESULT, word))
