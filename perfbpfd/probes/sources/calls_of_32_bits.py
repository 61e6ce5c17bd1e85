"""The system calls of 32-bit programs. Tracepoints do not fire for them, so their entry points get hooks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.host.kallsyms import KernelSymbol
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.decoders.syscall_name import bit_of_32_bit_calls
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types
from perfbpfd.probes.language.types import SYSCALL_RESULT, VOID, Int, Pointer, Type
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import AttachPoint, Site, may_be_absent
from perfbpfd.probes.sources.function import cheapest_site
from perfbpfd.probes.sources.functions import Function, is_traceable

# For each machine: how its entry points begin, with the one that a 32-bit call prefers first; and the registers.
_PREFIXES = {"x86_64": ("__ia32_compat_sys_", "__ia32_sys_"), "aarch64": ("__arm64_compat_sys_", "__arm64_sys_")}
_NATIVE_PREFIXES = {"x86_64": "__x64_sys_", "aarch64": "__arm64_sys_"}
_REGISTERS = {"x86_64": ("bx", "cx", "dx", "si", "di", "bp"), "aarch64": ("x0", "x1", "x2", "x3", "x4", "x5")}
# The names that one call has among them. The last three are forms that split or reorder their arguments.
_SPELLINGS = ("{}", "{}_time32", "{}_time64", "{}16", "{}64", "ia32_{}", "ia32_{}64", "aarch32_{}")
# Where a name is not that of the 64-bit call, or its arguments mean something else from a position on.
_OTHER_NAMES = {"mmap": ("mmap_pgoff", "aarch32_mmap2"), "getrlimit": ("old_getrlimit",)}
_ALIKE_UP_TO = {"mmap_pgoff": 5, "aarch32_mmap2": 5, "ia32_mmap": 0}
_WORD_OF_32_BITS = 4
_WIDE_TYPES = ("loff_t", "u64", "__u64", "s64")


class EntryPoints:
    """The functions through which this kernel takes the system calls of 32-bit programs."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._symbols: dict[str, list[KernelSymbol]] = defaultdict(list)
        for prefix in _PREFIXES[facts.machine]:
            for symbol in facts.symbols.functions(prefix + "*"):
                self._symbols[symbol.name].append(symbol)
        if not any(name.startswith(_PREFIXES[facts.machine][0]) for name in self._symbols):
            self._symbols.clear()

    def _functions(self, call: str) -> dict[str, Function]:
        """The entry points of a call, by their names without the prefix."""
        names = [spelling.format(stem) for stem in {call, call.removeprefix("new")} for spelling in _SPELLINGS]
        found = {}
        for name in sorted({*names, *_OTHER_NAMES.get(call, ())}):
            symbols = (symbol for prefix in _PREFIXES[self._facts.machine] for symbol in self._symbols[prefix + name])
            # A call that the kernel was built without has a weak stand-in, which several names may share.
            if symbol := next((each for each in symbols if is_traceable(each, self._facts)), None):
                found[name] = Function(symbol)
        return found

    def twins(self, native: Site, call: str, at_return: bool) -> list[Site]:
        """The sites that offer for 32-bit callers what `native` does for the others. Raises ProbeError."""
        return [self._twin(native, name, each, at_return) for name, each in self._functions(call).items()]

    def _twin(self, native: Site, name: str, function: Function, at_return: bool) -> Site:
        facts = self._facts
        site, is_shared = cheapest_site(function, facts, at_return), self._serves_both(function)

        def point(of_function: AttachPoint) -> AttachPoint:
            return replace(
                of_function,
                is_twin=True,
                task_bit=bit_of_32_bit_calls(KernelTypes(facts)) if is_shared else None,
                counts_misses=native.entry.counts_misses,
            )

        arguments = {
            label: functools.partial(_argument, native.positional[: position + 1], site, name, facts.machine)
            for position, label in enumerate(native.arguments)
        }
        result = site.retval
        assert result
        return replace(
            native,
            entry=point(site.entry),
            exits=tuple(replace(each, point=point(each.point), has_returned=False) for each in site.exits),
            arguments=arguments,
            positional=tuple(arguments.values()),
            terms={},
            retval=lambda types: Value(SYSCALL_RESULT, result(types).word),
            call_id=site.call_id,
            loses_returns=site.loses_returns,
            optional=True,
        )

    def _serves_both(self, function: Function) -> bool:
        """Whether 64-bit callers come through it too."""
        native = _NATIVE_PREFIXES[self._facts.machine]
        return any(name.startswith(native) for name in self._facts.symbols.aliases(function.symbol))


def _is_alike(type_: Type) -> bool:
    """Whether an argument means the same from a 32-bit caller: it fits a register, and so does what it points to."""
    if isinstance(type_, Pointer):
        return type_.target == VOID or (isinstance(type_.target, Int) and type_.target.size <= _WORD_OF_32_BITS)
    return type_.spelling not in _WIDE_TYPES


def _argument(native: Sequence[Operand], site: Site, name: str, machine: str, types: Types) -> Value:
    """The last of these arguments of the 64-bit call, as the entry point `name` has it. It fails if they differ."""
    *earlier, value = (operand(types) for operand in native)
    position = len(earlier)
    has_moved = any(each.type.spelling in _WIDE_TYPES for each in earlier) or position >= _ALIKE_UP_TO.get(name, 6)
    if name.startswith(("ia32_", "aarch32_")) or name.endswith("statfs64"):
        has_moved |= any(each.signed and each.type.size > _WORD_OF_32_BITS for each in (*earlier, value))
        has_moved |= not all(_is_alike(each.type) for each in earlier)
    if has_moved or not _is_alike(value.type):
        return may_be_absent(value, absent_as=position + 1)
    registers = site.positional[0](types).word
    word = nodes.Load(nodes.plus(registers, CONVENTIONS[machine].offsets[_REGISTERS[machine][position]]), 4)
    size = min(value.type.size, _WORD_OF_32_BITS // 2 if name.endswith("16") else _WORD_OF_32_BITS)
    return replace(value, node=nodes.Narrow(word, size, value.signed))
