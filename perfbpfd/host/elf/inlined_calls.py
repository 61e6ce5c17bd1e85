"""From the inlined copies of a function to places for breakpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.elf.aliases import Aliases
from perfbpfd.host.elf.answers import Function, Functions, Needs, Returns
from perfbpfd.host.elf.bodies import Bodies
from perfbpfd.host.elf.code import Disassembly
from perfbpfd.host.elf.dwarf.inlines import InlinedCopy, Inlines
from perfbpfd.host.elf.dwarf.search import DebugInfo, OutOfTime
from perfbpfd.host.elf.matching import Match
from perfbpfd.host.elf.spellings import spellings
from perfbpfd.host.elf.symbols import Symbols

_MOST_COPIES = 512


def _not_searched(shown: str) -> Functions:
    why = f"{shown} may have inlined copies, and the debug information is damaged, or too large to search for them"
    return Functions((), (why,), are_named=False)


class InlinedCalls:
    """Places breakpoints in the inlined copies of one binary. Its methods raise ProbeError."""

    def __init__(self, debug: DebugInfo, code: Disassembly, symbols: Symbols, aliases: Aliases, bodies: Bodies) -> None:
        self._debug = debug
        self._aliases = aliases
        self._bodies = bodies
        self._inlines = Inlines(debug, code, symbols, aliases)

    def of_function(self, group: Sequence[Match], needs: Needs, is_named: bool) -> Functions:
        """For the function with these symbols."""
        addresses = [match.symbol.address for match in group if ".cold" not in match.suffix]
        is_folded = any(self._aliases.unrelated(match.symbol) for match in group)
        try:
            copies = self._inlines.copies(self._inlines.descriptions(group[0].stem, addresses, is_folded))
        except (OutOfTime, ValueError):
            return _not_searched(group[0].shown)
        return self._places(group[0].shown, copies, needs, is_named)

    def of_path(self, path: str, needs: Needs, known: Collection[int]) -> Functions:
        """For all functions with this name in the source, without the copies whose numbers are known."""
        try:
            copies = self._inlines.copies(self._inlines.descriptions_by_path(path))
        except (OutOfTime, ValueError):
            return _not_searched(path)
        by_name = defaultdict(list)
        for copy in copies:
            if self._debug.number_of(copy.entry) not in known:
                spelled = spellings([copy.entry.linkage_name]).values()
                by_name[next((each.shown for each in spelled), path)].append(copy)
        parts = [self._places(shown, copies, needs, is_named=True) for shown, copies in by_name.items()]
        found = tuple(place for part in parts for place in part.found)
        return Functions(found, tuple(why for part in parts for why in part.skipped), are_named=True)

    def _places(self, shown: str, copies: Sequence[InlinedCopy], needs: Needs, is_named: bool) -> Functions:
        if copies and (needs.returns is not Returns.UNHOOKED or len(copies) > _MOST_COPIES):
            problem = f"more than {_MOST_COPIES} places" if len(copies) > _MOST_COPIES else "where it has no return"
            message = f"{shown} is inlined in {copies[0].caller}{' and others' if copies[1:] else ''}, {problem}"
            if is_named:
                remedy = f"{shown}+0 is only the calls that are not inlined; or probe a caller"
                raise ProbeError(Reason.MISMATCH, message, remedy)
            return Functions((), (message,), is_named)
        found = [self._place(shown, copy, address) for copy in copies for address in copy.addresses]
        doubts = [f"{shown} is inlined in {each.caller}, and {each.doubt}" for each in copies if each.doubt]
        if found:
            doubts.append(f"{shown} is inlined, and the compiler may have merged or unrolled copies without a trace")
        return Functions(tuple(found), tuple(dict.fromkeys(doubts)), is_named)

    def _place(self, shown: str, copy: InlinedCopy, address: int) -> Function:
        place, number = self._bodies.place(shown, address, address), self._debug.number_of(copy.entry)
        return replace(place, is_entry=False, inlined_copy=number, has_moved_arguments=True)
