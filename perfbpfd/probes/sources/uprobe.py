"""`uprobe` and `uretprobe`: a function of an executable or a library."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import mismatch
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import ExitKind, Function, Functions, Needs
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
from perfbpfd.probes.sources.program_types import signature
from perfbpfd.probes.sources.user_arguments import UserCall

# A function's name has colons only in pairs, or in a tag such as [abi:cxx11].
_FUNCTION = r"[^:\s](?:[^:\x00-\x1f]|::|(?<=\[abi):){0,999}"
# The last colon that is of neither kind ends the file.
_TARGET = re.compile(rf"(.*[^:])(?<!\[abi):({_FUNCTION})", re.DOTALL)
# A function that only some files need to have. The second group is another, whose presence decides in its place.
_IF_PRESENT = re.compile(r"(.+) if (?:(\S+) is )?present")
# The kernel takes a tenth of a second to close each perf event, or a whole link.
_MANY_EXITS = 16
_MOST_SIGNATURES = 1000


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


def _site(function: Function, call: UserCall, copy: Copy, registers: Registers, is_linkable: bool) -> Site:
    caller = fixed(Value(UINT64, user_calls.return_address(registers)))
    if not function.is_entry or not function.changed_registers.isdisjoint({"sp", "x30"}):
        hint = f"; {function.name}+0 is only the calls that are not inlined" if function.inlined_copy else ""
        caller = unreadable(f"{function.name} is probed inside a function, where its caller is not known{hint}")
    entry = _point(function, copy, function.offset, is_linkable)
    if function.inlined_copy:
        # Several copies may begin at one instruction, and each is a call.
        entry = replace(entry, identity=f"{entry.identity}:{function.inlined_copy}")
    return Site(
        function.name,
        entry,
        _exits(function, copy, registers, is_linkable),
        positional=call.positional(),
        terms={"ip": instruction_pointer(registers, function.address - function.start), "caller": caller},
        retval=call.result,
        result_words=call.result_words(),
        call_id=user_calls.call_id(function, registers, user_calls.ENTRY),
        stack_place=partial(user_calls.stack_place, function, registers),
        is_go=function.is_go,
        program_types=call.types,
        own_name=function.identity,
        shared_with=function.shared_with,
    )


def _with_own_registers(functions: Functions) -> Functions:
    """Without the places at which the registers are not those of a call. Raises ProbeError if none is left."""
    unfit = [each for each in functions.found if each.has_moved_arguments or each.changed_registers]
    problems = [f"{each.name} has a clone, a copy or a loop in which its arguments may have moved" for each in unfit]
    if len(unfit) == len(functions.found) or (functions.are_named and not all(each.inlined_copy for each in unfit)):
        raise mismatch(problems[0], f"{unfit[0].name}+0 is the original alone, if there is one")
    found = tuple(each for each in functions.found if each not in unfit)
    return replace(functions, found=found, skipped=(*functions.skipped, *(f"some calls ({why})" for why in problems)))


def _is_worth_links(functions: Sequence[Function], wanted: Wanted) -> bool:
    has_many_sites = max(len(functions), wanted.targets) >= WIDE_GLOB
    return wanted.may_use_multi_links and (has_many_sites or sum(len(each.exits) for each in functions) >= _MANY_EXITS)


class Uprobe(FileSource):
    name = "uprobe"
    help = "The entry of a function in an executable or a library"
    form = "/absolute/path:function or library:function"
    pattern = rf"{FILE}(?<!:):{_FUNCTION}"
    terms = frozenset({"args", "argN", "ip", "caller", "retval"})
    known_terms = UNTYPED_TERMS

    def split(self, target: str) -> tuple[str, str]:
        found = _TARGET.fullmatch(target)
        assert found
        return found[1], found[2]

    def listed(self, binary: Binary, pattern: str, most: int | None) -> dict[str, str]:
        names = binary.function_names(pattern)
        prototypes = binary.prototypes(pattern, min(most or _MOST_SIGNATURES, _MOST_SIGNATURES))
        return {name: signature(name, prototypes[name]) if name in prototypes else name for name in names}

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        location, written = self.split(target)
        condition = _IF_PRESENT.fullmatch(written)
        pattern = condition[1] if condition else written
        if condition and not facts.copies(location):
            return Matches(absent=[pattern], may_come=True)
        registers = CONVENTIONS[facts.machine]
        reads_arguments = wanted.reads_registers or any(term.startswith("arg") for term in wanted.terms)

        def is_among(functions: tuple[str, ...]) -> bool:
            return pattern in functions and not facts.return_probes_trip_seccomp

        unsafe = wanted.unsafe_returns if isinstance(wanted.unsafe_returns, bool) else is_among(wanted.unsafe_returns)
        needs = Needs(wanted.returns, reads_arguments, "retval" in wanted.terms, unsafe, is_among(wanted.never_unwind))

        def find(copy: Copy, binary: Binary) -> Matches:
            if condition and not binary.has_function(condition[2] or pattern):
                return Matches(absent=[pattern])
            functions = binary.functions(pattern, needs, MAX_SITES)
            functions = _with_own_registers(functions) if wanted.reads_registers else functions
            is_linkable = _is_worth_links(functions.found, wanted) and facts.has_uprobe_multi
            originals = {each.name: each for each in functions.found if not each.has_moved_arguments}
            sites = []
            for function in functions.found:
                call = UserCall(function, originals.get(function.name), binary, registers)
                site = replace(
                    _site(function, call, copy, registers, is_linkable),
                    optional=not functions.are_named,
                    distance_to=partial(distance_to_variable, binary, function.start),
                )
                if "args" in wanted.terms:
                    site = replace(site, arguments=call.named(), signature=call.signature, typed=bool(call.prototype))
                sites.append(site)
            return Matches(sites, list(functions.skipped))

        return self.in_copies(target, facts, find)


class Uretprobe(Uprobe):
    name = "uretprobe"
    help = "The return of a function in an executable or a library"
    returns = True


SOURCES = [Uprobe(), Uretprobe()]
