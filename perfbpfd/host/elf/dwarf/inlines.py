"""The copies of a function that the compiler has put into its callers, and where each is entered.

Debug information says which instructions belong to a copy, but not that one of them runs once in each call: the
compiler may have moved it into a loop or out of one, or made several of it. So an entry is taken only where the code
itself bears it out. Any other copy is a gap.
"""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from perfbpfd.host.elf.aliases import Aliases
from perfbpfd.host.elf.code import Disassembly, Undecodable, Unsafe
from perfbpfd.host.elf.dwarf.entries import At, Entry, Line, Tag
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.flow import Flow
from perfbpfd.host.elf.instructions import Kind
from perfbpfd.host.elf.spellings import without_template_arguments
from perfbpfd.host.elf.symbols import Symbols

# What differs between the rounds of a loop that has been unrolled.
_REGISTERS_AND_NUMBERS = re.compile(r"\w+")
_MOST_FLOWS_KEPT = 64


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
        return bool(function.linkage_name) or self._debug.qualified_name(function) == function.name

    def descriptions_by_path(self, path: str) -> set[Entry]:
        """The entries of all overloads and instances of a function, given its name with its scopes."""
        name = path.rpartition("::")[2]
        named = (each for ending in "\0<" for each in self._debug.named(name, ending) if each.tag == Tag.FUNCTION)
        return {each for each in named if without_template_arguments(self._debug.qualified_name(each)) == path}

    def copies(self, descriptions: Iterable[Entry]) -> list[InlinedCopy]:
        """The copies of the function that these entries describe."""
        seen = {each for description in descriptions for each in description.with_origins()}
        waiting, entries = list(seen), list[Entry]()
        while waiting:
            function = waiting.pop()
            is_prototype = function.has_own(At.DECLARATION) and not function.linkage_name.startswith("_")
            if function.entry_address or (is_prototype and self._debug.qualified_name(function) == function.name):
                continue
            for entry in self._debug.completing(function) - seen:
                seen.add(entry)
                if entry.tag in (Tag.FUNCTION, Tag.INLINED_COPY):
                    (waiting if entry.tag == Tag.FUNCTION else entries).append(entry)
        # Each unit that has a function of C++ describes it, and the linker has kept one body for all.
        describing: dict[int, Entry] = {}
        found = []
        for entry in sorted(entries, key=lambda each: each.position):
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
            if entry.has_own(At.ENTRY_PC):
                addresses = self._marked_entries(entry, flow, own, all_copies)
            else:
                addresses = [self._dominating_entry(entry, flow, start, own)]
            if not all(map(self._code.takes_breakpoint, addresses)):
                raise Unsafe("the kernel cannot probe its first instruction")
        except (Unsafe, Undecodable) as error:
            return InlinedCopy(entry, outer.name, (), str(error))
        return InlinedCopy(entry, outer.name, tuple(addresses))

    def _marked_entries(self, entry: Entry, flow: Flow, own: set[int], all_copies: Sequence[Entry]) -> list[int]:
        """GCC follows the entry through its passes. Any duplicates of it show only in the table of lines."""
        place = entry.file, entry.number(At.DECL_LINE), entry.number(At.DECL_COLUMN)
        rows = (row for span in entry.ranges() for row in entry.unit.lines(range(span.start, span.stop + 1)))
        marks = {row.address for row in rows if row.begins_statement and row[1:4] == place}
        marks -= {each.entry_address for each in all_copies}
        addresses = [entry.entry_address or 0, *sorted(marks)]
        for address in addresses:
            if address not in flow.instructions:
                raise Unsafe("nothing is left of its beginning")
            ways_in = flow.predecessors.get(address, [])
            jumps = [at for at in ways_in if flow.instructions[at].end != address or flow.kinds[at] is Kind.JUMP]
            if not own.isdisjoint(jumps):
                raise Unsafe("it may begin with a loop")
            if jumps and len(ways_in) > 1 and address not in own:
                raise Unsafe("it begins where other code does too")
        return addresses

    def _dominating_entry(self, entry: Entry, flow: Flow, start: int, own: set[int]) -> int:
        """For other compilers: the one instruction of the copy that comes before all its others."""
        first = flow.reached_from([start], ends=own) & own
        if len(first) != 1:
            raise Unsafe("it has several beginnings" if first else "nothing is left of its beginning")
        [address] = first
        if not own.isdisjoint(flow.predecessors.get(address, ())):
            raise Unsafe("it may begin with a loop")
        acts = {at for at in own if at in flow.calls or self._code.machine.may_store(flow.instructions[at])}
        again = flow.after(own, ends={address}) - {address}
        for at in own:
            leaving = [each for each in flow.successors[at] if each not in own and each != address]
            if at in again and flow.kinds[at] is not Kind.PADDING and at in flow.reached_from(leaving, {address}):
                raise Unsafe("its beginning may have been moved out of a loop")
        if not acts:
            raise Unsafe("it only computes, which the compiler may do at any time")
        if self._is_repeated(entry, flow, own):
            raise Unsafe("it has been duplicated")
        return address

    def _is_repeated(self, entry: Entry, flow: Flow, own: set[int]) -> bool:
        """Whether half of its instructions have a twin from the same place in the source, as in an unrolled loop."""
        rows: list[Line] = sorted(row for span in entry.ranges() for row in entry.unit.lines(span))
        twins: Counter[object] = Counter()
        for at in own:
            position = bisect.bisect(rows, at, key=lambda row: row.address)
            instruction, source = flow.instructions[at], rows[position - 1][1:4] if position else None
            twins[source, instruction.mnemonic, _REGISTERS_AND_NUMBERS.sub("", instruction.operands)] += 1
        return 2 * sum(count for count in twins.values() if count > 1) >= len(own)


def _instructions_in(flow: Flow, span: range) -> Iterator[int]:
    at = span.start
    while at < span.stop and at in flow.instructions:
        yield at
        at = flow.instructions[at].end


def _is_split_off(copy: Entry) -> bool:
    """GCC splits a function in two, and may inline the second part too. That call stands at the function's own name."""
    called_at = copy.number(At.CALL_LINE), copy.number(At.CALL_COLUMN)
    return called_at[0] is None or (
        copy.has_own(At.ENTRY_PC) and called_at == (copy.number(At.DECL_LINE), copy.number(At.DECL_COLUMN))
    )
