"""`uprobe` and `uretprobe`: a function of an executable or a library."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import ExitKind, Function, Needs
from perfbpfd.host.elf.client import Binary
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS, Registers
from perfbpfd.probes.language.types import UINT64
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources import user_calls
from perfbpfd.probes.sources.base import (
    MAX_SITES,
    WIDE_GLOB,
    AttachPoint,
    Exit,
    Matches,
    Site,
    Wanted,
    fixed,
    unreadable,
)
from perfbpfd.probes.sources.calls import UNTYPED_TERMS, instruction_pointer
from perfbpfd.probes.sources.files import FILE, FileSource, distance_to_variable, file_point

# A function's name has colons only in pairs, or in a tag such as [abi:cxx11].
_FUNCTION = r"[^:\s](?:[^:\x00-\x1f]|::|(?<=\[abi):){0,999}"
# The last colon that is of neither kind ends the file.
_TARGET = re.compile(rf"(.*[^:])(?<!\[abi):({_FUNCTION})", re.DOTALL)
# The kernel takes a tenth of a second to close each perf event, or a whole link.
_MANY_EXITS = 16


def _exits(function: Function, copy: Copy, registers: Registers, is_linkable: bool) -> tuple[Exit, ...]:
    kind = function.exit_kind
    call_id = user_calls.call_id(function, registers, kind)
    returns_to = fixed(Value(UINT64, user_calls.return_address(registers, kind)))
    points = (_point(function, copy, at, is_linkable, kind is ExitKind.RETURN_PROBE) for at in function.exits)
    has_returned = kind is not ExitKind.RETURN_INSTRUCTION
    return tuple(Exit(point, call_id, {"ip": returns_to, "caller": returns_to}, has_returned) for point in points)


def _point(function: Function, copy: Copy, offset: int, is_linkable: bool, retprobe: bool = False) -> AttachPoint:
    point = file_point(copy, offset, retprobe, is_linkable=is_linkable and not function.waits_for_start)
    return replace(point, waits_for_start=function.waits_for_start)


def _site(
    function: Function, copy: Copy, binary: Binary, registers: Registers, is_optional: bool, is_linkable: bool
) -> Site:
    caller = fixed(Value(UINT64, user_calls.return_address(registers)))
    if not function.is_entry or not function.changed_registers.isdisjoint({"sp", "x30"}):
        caller = unreadable(f"{function.name} is probed inside a function, where its caller is not known")
    retval, *more_results = user_calls.results(function, registers)
    return Site(
        function.name,
        _point(function, copy, function.offset, is_linkable),
        _exits(function, copy, registers, is_linkable),
        positional=user_calls.arguments(function, registers),
        terms={"ip": instruction_pointer(registers, function.address - function.start), "caller": caller},
        retval=retval,
        more_results=tuple(more_results),
        call_id=user_calls.call_id(function, registers, user_calls.ENTRY),
        is_go=function.is_go,
        signature="user functions have no types",
        optional=is_optional,
        typed=False,
        distance_to=partial(distance_to_variable, binary, function.start),
        own_name=function.identity,
        shared_with=function.shared_with,
    )


def _is_worth_links(functions: Sequence[Function], wanted: Wanted) -> bool:
    has_many_sites = max(len(functions), wanted.targets) >= WIDE_GLOB
    return wanted.may_use_multi_links and (has_many_sites or sum(len(each.exits) for each in functions) >= _MANY_EXITS)


class Uprobe(FileSource):
    name = "uprobe"
    help = "The entry of a function in an executable or a library"
    form = "/absolute/path:function or library:function"
    pattern = rf"{FILE}(?<!:):{_FUNCTION}"
    terms = frozenset({"argN", "ip", "caller", "retval"})
    known_terms = UNTYPED_TERMS

    def split(self, target: str) -> tuple[str, str]:
        found = _TARGET.fullmatch(target)
        assert found
        return found[1], found[2]

    def listed(self, binary: Binary, pattern: str) -> dict[str, str]:
        return {name: name for name in binary.function_names(pattern)}

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        _, pattern = self.split(target)
        registers = CONVENTIONS[facts.machine]
        reads_arguments = any(re.fullmatch(r"arg\d+", term) for term in wanted.terms)
        needs = Needs(wanted.returns, reads_arguments, "retval" in wanted.terms, wanted.unsafe_returns)

        def find(copy: Copy, binary: Binary) -> Matches:
            functions = binary.functions(pattern, needs, MAX_SITES)
            is_optional = not functions.are_named
            is_linkable = _is_worth_links(functions.found, wanted) and facts.has_uprobe_multi
            sites = [_site(each, copy, binary, registers, is_optional, is_linkable) for each in functions.found]
            return Matches(sites, [f"a function ({why})" for why in functions.skipped])

        return self.in_copies(target, facts, find)


class Uretprobe(Uprobe):
    name = "uretprobe"
    help = "The return of a function in an executable or a library"
    returns = True


SOURCES = [Uprobe(), Uretprobe()]
