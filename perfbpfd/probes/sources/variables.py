"""global(): the variables of a probed binary and of the kernel."""

from __future__ import annotations

from collections.abc import Callable

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.facts import Facts
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import load
from perfbpfd.probes.language.types import BUILTIN_INTS, Variable
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import Site

# The letters by which kallsyms marks initialised, zeroed and read-only data.
_DATA_KINDS = "dDbBrR"


def _is_per_cpu(address: int, facts: Facts) -> bool:
    first, last = (facts.symbols.first_named(name) for name in ("__per_cpu_start", "__per_cpu_end"))
    return first is not None and last is not None and first.address <= address < last.address


def _kernel_address(name: str, facts: Facts, is_in_binary: bool) -> int:
    symbols = [symbol for symbol in facts.symbols.containing(" " + name) if symbol.name == name]
    if not symbols:
        lacking = "a stripped file" if is_in_binary else "a kernel without CONFIG_KALLSYMS_ALL"
        hint = f"the compiler may have removed it; {lacking} lists no variables at all"
        raise ProbeError(Reason.ABSENT, f"no variable named {name} here", hint)
    if len(symbols) > 1:
        raise ProbeError(Reason.AMBIGUOUS, f"{name} is ambiguous: {len(symbols)} symbols have that name")
    [symbol] = symbols
    if symbol.is_function:
        raise ProbeError(Reason.MISMATCH, f"{name} is a function, not a variable")
    if not any(each.address for each in facts.symbols.containing(" _stext")):
        remedy = "give CAP_SYSLOG, with kernel.kptr_restrict at 1 or 0"
        raise ProbeError(Reason.PERMISSION, f"the address of {name} is hidden", remedy)
    module_btf = facts.btf(symbol.module) if symbol.module else None
    is_per_cpu = _is_per_cpu(symbol.address, facts) or (module_btf is not None and module_btf.is_per_cpu(name))
    if is_per_cpu or symbol.kind not in _DATA_KINDS:
        raise ProbeError(Reason.UNSUPPORTED, f"{name} has a value for each CPU, and global() reads only one for all")
    return symbol.address


def untyped_variable(name: str) -> Variable:
    return Variable(BUILTIN_INTS["u8"], 0, f"global({name})")


def variable(name: str, site: Site, facts: Facts, instruction_pointer: Callable[[], Value], is_cast: bool) -> Value:
    """The variable of this name in the site's binary, or else in the kernel. Raises ProbeError.

    One that `is_cast` has the type of that cast, whatever the debug information says.
    """
    type_ = untyped_variable(name)
    distance = site.distance_to(name) if site.distance_to else None
    if distance is not None:
        address = nodes.plus(instruction_pointer().word, distance)
        own_type = site.program_types.of_variable(name) if site.program_types and not is_cast else None
        return load(address, own_type) if own_type else Value(type_, address)
    return Value(type_, nodes.Datum(_kernel_address(name, facts, site.distance_to is not None)))
