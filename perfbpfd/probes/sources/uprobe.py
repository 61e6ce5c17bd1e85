"""`uprobe` and `uretprobe`: a function of an executable or a library."""

from __future__ import annotations

import re
from functools import partial

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import Function, Needs
from perfbpfd.host.elf.client import Binary
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.registers import CONVENTIONS, Registers
from perfbpfd.probes.language.types import UINT64
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources import user_calls
from perfbpfd.probes.sources.base import MAX_SITES, Exit, Matches, Site, Wanted, fixed, is_wide, unreadable
from perfbpfd.probes.sources.calls import UNTYPED_TERMS, instruction_pointer
from perfbpfd.probes.sources.files import FILE, FileSource, distance_to_variable, file_point
from perfbpfd.probes.sources.user_calls import Moment

# A function's name has colons only in pairs, or in a tag such as [abi:cxx11].
_FUNCTION = r"[^:\s](?:[^:\x00-\x1f]|::|(?<=\[abi):){0,999}"
# The last colon that is of neither kind ends the file.
_TARGET = re.compile(rf"(.*[^:])(?<!\[abi):({_FUNCTION})", re.DOTALL)


def _site(
    function: Function, copy: Copy, binary: Binary, registers: Registers, is_optional: bool, is_linkable: bool
) -> Site:
    exits, call_ids = [], {moment: user_calls.call_id(function, registers, moment) for moment in Moment}
    for each in function.exits:
        moment = Moment.RETURNED if each.is_return_probe else Moment.INSIDE
        point = file_point(copy, each.offset, retprobe=each.is_return_probe, is_linkable=is_linkable)
        returns_to = fixed(Value(UINT64, user_calls.return_address(registers, moment)))
        exits.append(Exit(point, call_ids[moment], {"ip": returns_to, "caller": returns_to}, each.is_return_probe))
    caller = fixed(Value(UINT64, user_calls.return_address(registers, Moment.INSIDE)))
    if not function.is_entry:
        caller = unreadable(f"{function.name} is inside a function, so it has no caller")
    retval, *more_results = user_calls.results(function, registers)
    return Site(
        function.name,
        file_point(copy, function.offset, is_linkable=is_linkable),
        tuple(exits),
        positional=user_calls.arguments(function, registers),
        terms={"ip": instruction_pointer(registers), "caller": caller},
        retval=retval,
        more_results=tuple(more_results),
        call_id=call_ids[Moment.INSIDE],
        is_go=function.is_go,
        signature="user functions have no types",
        optional=is_optional,
        typed=False,
        distance_to=partial(distance_to_variable, binary, function.address),
        warnings=function.warnings,
    )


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
            is_linkable = is_optional and is_wide(pattern, len(functions.found), wanted) and facts.has_uprobe_multi
            sites = [_site(each, copy, binary, registers, is_optional, is_linkable) for each in functions.found]
            return Matches(sites, [f"a function ({why})" for why in functions.skipped])

        return self.in_copies(target, facts, find)


class Uretprobe(Uprobe):
    name = "uretprobe"
    help = "The return of a function in an executable or a library"
    returns = True


SOURCES = [Uprobe(), Uretprobe()]
