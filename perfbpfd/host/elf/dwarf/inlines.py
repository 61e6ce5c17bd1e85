"""The copies of a function that the compiler has put into its callers, and where each is entered.

Debug information says which instructions belong to a copy, but not that one of them runs once in each call. An entry
that might run more often is left out. The compiler may also have unrolled, merged or dropped a copy without a trace, so
the count of an inlined function is never known to be whole.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from perfbpfd.host.elf.aliases import Aliases
from perfbpfd.host.elf.code import Disassembly, Undecodable, Unsafe
from perfbpfd.host.elf.dwarf.entries import At, Entry, Tag
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.flow import Flow
from perfbpfd.host.elf.instructions import Kind
from perfbpfd.host.elf.spellings import spellings, without_spaces, without_template_arguments
from perfbpfd.host.elf.symbols import Symbols

_MOST_FLOWS_KEPT = 64
_IN_C = re.compile(r"GNU C\d")
_NO_BEGINNING = "nothing is left of its beginning"


class InlinedCopy(NamedTuple):
    """A copy in the function `caller`. Each call passes one of `addresses`; if there are none, `doubt` says why."""

    entry: Entry
    caller: str
    addresses: tuple[int, ...]
    doubt: str = ""


class Inlines:
    """Finds the inlined copies in one binary. Its methods raise OutOfTime."""

    def __init__(self, debug: DebugInfo, code: Disassembly, symbols: Symbols, aliases: Aliases) -> None:
        self._debug = debug
        self._code = code
        self._symbols = symbols
        self._aliases = aliases
        self._flows: dict[int, Flow] = {}

    def descriptions(self, stem: str, addresses: Iterable[int], is_folded: bool) -> set[Entry]:
        """The entries, in any unit, of the function that has this name and its bodies at these addresses."""
        bodies = [each for address in addresses for each in self._debug.functions_at(address)]
        found = {each for each in bodies if not is_folded or stem in (each.name, each.linkage_name)}
        for name in {each.linkage_name or each.name for each in found if self._has_own_name(each)} or {stem}:
            named = (each for each in self._debug.named(name) if each.tag == Tag.FUNCTION)
            found.update(
                each for each in named if (each.linkage_name or each.name) == name and self._has_own_name(each)
            )
        return found

    def _has_own_name(self, function: Entry) -> bool:
        """Whether no other function has its name. In C++, those of an unnamed namespace lack a linkage name."""
        is_in_c = _IN_C.match(function.unit.text(At.PRODUCER))
        return bool(function.linkage_name or is_in_c) or self._debug.qualified_name(function) == function.name

    def descriptions_by_path(self, path: str) -> set[Entry]:
        """The entries of all overloads and instances of a function, given its name with its scopes."""
        name = path.rpartition("::")[2]
        named = (each for ending in "\0<" for each in self._debug.named(name, ending) if each.tag == Tag.FUNCTION)
        return {each for each in named if self._has_path(each, path)}

    def _has_path(self, function: Entry, path: str) -> bool:
        """A class is declared in many units, and a linkage name tells of it sooner than a walk through each."""
        if spelling := spellings([function.linkage_name]).get(function.linkage_name):
            return without_spaces(path) in spelling.forms
        return without_template_arguments(self._debug.qualified_name(function)) == path

    def copies(self, descriptions: Iterable[Entry]) -> list[InlinedCopy]:
        """The copies of the function that these entries describe."""
        sound = (each for each in descriptions if not each.origin or self._debug.is_real(each))
        seen = {each for description in sound for each in description.with_origins()}
        waiting, entries = list(seen), list[Entry]()
        while waiting:
            function = waiting.pop()
            # Nothing completes a body, nor a prototype in C.
            is_prototype = function.has_own(At.DECLARATION) and _IN_C.match(function.unit.text(At.PRODUCER))
            if function.entry_address or is_prototype:
                continue
            for entry in self._debug.completing(function) - seen:
                seen.add(entry)
                if entry.tag in (Tag.FUNCTION, Tag.INLINED_COPY):
                    (waiting if entry.tag == Tag.FUNCTION else entries).append(entry)
        # Each unit that has a function of C++ describes it, and the linker has kept one body for all.
        describing: dict[int, Entry] = {}
        found = []
        entries = sorted(filter(self._debug.is_real, entries), key=lambda each: each.position)
        for entry in entries:
            outer = next((each for each in self._debug.around(entry) if each.tag == Tag.FUNCTION), None)
            start = next((span.start for span in outer.ranges()), 0) if outer else 0
            is_kept = start in self._symbols.at_address or (self._symbols.extent_around(start) or (-1,))[0] == start
            if outer and is_kept and describing.setdefault(start, outer) == outer and not _is_split_off(entry):
                found.append(self._copy(entry, outer, start, entries))
        return found

    def _copy(self, entry: Entry, outer: Entry, start: int, all_copies: Sequence[Entry]) -> InlinedCopy:
        try:
            if any(map(self._aliases.unrelated, self._symbols.at_address.get(start, ())[:1])):
                raise Unsafe("other functions have the same code")
            if start not in self._flows:
                self._flows = dict(list(self._flows.items())[-_MOST_FLOWS_KEPT:]) | {start: Flow(self._code, start)}
            flow = self._flows[start]
            own = {at for span in entry.ranges() for at in _instructions_in(flow, span)}
            if _is_from_gcc(entry):
                addresses = _marked_entries(entry, all_copies)
            else:
                addresses = [self._first_instruction(flow, start, own)]
            others = {each.entry_address or 0 for each in all_copies if each != entry}
            for address in addresses:
                _need_once_per_call(flow, address, own, others)
            if not all(map(self._code.takes_breakpoint, addresses)):
                raise Unsafe("the kernel cannot probe its first instruction")
        except (Unsafe, Undecodable) as error:
            return InlinedCopy(entry, outer.name, (), str(error))
        return InlinedCopy(entry, outer.name, tuple(addresses))

    def _first_instruction(self, flow: Flow, start: int, own: set[int]) -> int:
        """For a compiler that marks no entry: the one instruction of the copy that comes before all its others."""
        first = flow.reached_from([start], ends=own) & own
        if len(first) != 1:
            raise Unsafe("it has several beginnings" if first else _NO_BEGINNING)
        if not any(at in flow.calls or self._code.machine.may_store(flow.instructions[at]) for at in own):
            raise Unsafe("it only computes, which the compiler may do at any time")
        return first.pop()


def _is_from_gcc(entry: Entry) -> bool:
    return entry.unit.text(At.PRODUCER).startswith("GNU ")


def _marked_entries(entry: Entry, all_copies: Sequence[Entry]) -> list[int]:
    """GCC follows the entry through its passes. Any duplicates of it show only in the table of lines."""
    if not entry.has_own(At.ENTRY_PC):
        raise Unsafe(_NO_BEGINNING)
    place = entry.file, entry.number(At.DECL_LINE), entry.number(At.DECL_COLUMN)
    rows = (row for span in entry.ranges() for row in entry.unit.lines(range(span.start, span.stop + 1)))
    marks = {row.address for row in rows if row.begins_statement and (row.file, row.line, row.column) == place}
    return [entry.entry_address or 0, *sorted(marks - {each.entry_address for each in all_copies})]


def _need_once_per_call(flow: Flow, address: int, own: set[int], others: set[int]) -> None:
    """Raise Unsafe if more than the beginnings of calls may pass an entry.

    `own` are its copy's instructions, and `others` the entries of the function's other copies.
    """
    if address not in flow.instructions:
        raise Unsafe(_NO_BEGINNING)
    head = address
    while len(ways_in := flow.predecessors.get(head, [])) == 1 and flow.kinds[ways_in[0]] is Kind.PLAIN:
        head = ways_in[0]
    jumps = [at for at in ways_in if flow.instructions[at].end != head or flow.kinds[at] is Kind.JUMP]
    callers_decisions = {at for at, kind in flow.kinds.items() if kind is Kind.BRANCH} - own
    if (len(ways_in) > 1 and not own.isdisjoint(jumps)) or address in flow.after([address], callers_decisions):
        raise Unsafe("it may begin with a loop")
    if len(ways_in) > 1 and ((head == address and address not in own) or not others.isdisjoint(jumps)):
        raise Unsafe("it begins where other code does too")


def _instructions_in(flow: Flow, span: range) -> Iterator[int]:
    at = span.start
    while at < span.stop and at in flow.instructions:
        yield at
        at = flow.instructions[at].end


def _is_split_off(copy: Entry) -> bool:
    """GCC splits a function in two, and may inline the second part too. That call stands at the function's own name."""
    called_at = copy.number(At.CALL_LINE), copy.number(At.CALL_COLUMN)
    return called_at == (copy.number(At.DECL_LINE), copy.number(At.DECL_COLUMN)) and _is_from_gcc(copy)
