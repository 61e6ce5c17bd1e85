"""From the symbols of one function to places for breakpoints, such that each call passes exactly one."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.elf.aliases import Aliases
from perfbpfd.host.elf.answers import ExitKind, Function, Needs, Returns
from perfbpfd.host.elf.callers import Callers
from perfbpfd.host.elf.code import Disassembly, Undecodable, Unsafe
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.entries import Entry, EntryFinder
from perfbpfd.host.elf.exits import ExitFinder, Exits
from perfbpfd.host.elf.hazards import copies_its_code
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.matching import Match, Matcher
from perfbpfd.host.elf.results import Results
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.elf_structs import PF_X

# The clones whose arguments the compiler may have moved or dropped, and those that may have lost their result too.
_OTHER_ARGUMENTS, _OTHER_RESULT = re.compile(r"isra|constprop|specialized|arg"), re.compile(r"isra|argelim")
_OPT_IN = "if nothing ever unwinds through it, set `unsafe_returns: true`; if something does, that kills the program"
_ANOTHER_FUNCTION = "probe a function that it calls, or that calls it"


def _unasked_suffix(body: Match) -> str:
    """Whoever names a clone itself gets its registers as they are."""
    return "" if body.shown == body.symbol.name else body.suffix


class Bodies:
    """Places breakpoints in the functions of one binary. Its methods raise ProbeError."""

    def __init__(
        self,
        image: Image,
        symbols: Symbols,
        matcher: Matcher,
        code: Disassembly,
        aliases: Aliases,
        debug: DebugInfo | None,
    ) -> None:
        self._image = image
        self._symbols = symbols
        self._matcher = matcher
        self._code = code
        self._aliases = aliases
        self._callers = Callers(image, symbols, code)
        self._entries = EntryFinder(code, symbols, image.machine)
        self._results = Results(image, symbols, code, self._callers, debug)
        self._exits = ExitFinder(code, symbols, self._callers)

    def _wholes(self, group: Sequence[Match]) -> list[Match]:
        """One symbol for each body that calls enter. Of two for one body, the first has the version, if any has."""
        wholes = (match for match in reversed(group) if match.is_understood and not match.is_piece)
        bodies = list({match.symbol.address: match for match in wholes}.values())[::-1]
        return [body for body in bodies if self._image.offset_of(body.symbol.address, PF_X)]

    def of_function(self, group: Sequence[Match], needs: Needs) -> list[Function]:
        """The places in all the bodies of one function, given its symbols."""
        wholes, found = self._wholes(group), list[Function]()
        # A variant that nothing may call, as that of an abstract class's destructor, is only a trap.
        bodies = [each for each in wholes if not self._code.is_trap(each.symbol.address)] or wholes
        for body in bodies:
            shared_with = self._aliases.unrelated(body.symbol)
            places = self.places_in(body, needs, self._handed_to(body, bodies) if len(bodies) > 1 else ())
            found += (replace(place, shared_with=shared_with) for place in places)
        return found

    def unseen_calls(self, group: Sequence[Match], has_inlined_copies: bool) -> Iterator[str]:
        """A few words on each way in which a function is known to be called that passes none of its places."""
        own = {match.symbol.address for match in group}
        for match in group:
            if not match.is_understood:
                yield f"{match.symbol.name} may or may not be a whole copy of {match.shown}"
            elif not has_inlined_copies and match.is_piece and ".part" in match.suffix and ".cold" not in match.suffix:
                with contextlib.suppress(Undecodable):
                    if own.issuperset(piece.start for piece in self._callers.pieces_reaching(match.symbol.address)):
                        continue
                yield f"the first part of {match.shown} is inlined in some callers, and no debug file says where"

    def _handed_to(self, body: Match, bodies: Sequence[Match]) -> list[int]:
        """If a body is a wrapper, the other bodies of its function that it leads to."""
        try:
            piece = self._code.piece_around(body.symbol.address)
        except Undecodable:
            return []
        reached = [other for other in bodies if other is not body and other.symbol.address in piece.targets]
        if self._symbols.is_go_function(body.symbol.address):
            return [] if "go.shape" in body.stem else [other.symbol.address for other in reached]
        # A function that calls its own clone is recursive, unless it does nothing else.
        name = body.stem, body.symbol.version
        is_trivial = not piece.has_branches and any(each.suffix for each in (body, *reached))
        return [each.symbol.address for each in reached if is_trivial or (each.stem, each.symbol.version) != name]

    def inner_place(self, shown: str, address: int, needs: Needs) -> Function:
        """An instruction inside a function."""
        try:
            problem = "" if self._code.is_instruction(address) else "it is in the middle of an instruction"
        except Undecodable as error:
            problem = str(error)
        problem = self._code.hazard_at(address) or problem
        if not problem and not self._code.takes_breakpoint(address):
            problem = "the kernel rejects that instruction, or runs it wrongly"
        if problem:
            message = f"a breakpoint at {shown} could harm the program: {problem}"
            raise ProbeError(Reason.UNSAFE, message, "take another address that `objdump -d` shows")
        if needs.returns is not Returns.UNHOOKED:
            raise ProbeError(Reason.MISMATCH, f"{shown} is inside a function, so it has no return", "use `until`")
        return replace(self.place(shown, address, address), is_entry=False)

    def place(self, shown: str, start: int, address: int) -> Function:
        """A place of which no more is known than where it is."""
        around, _ = self._symbols.extent_around(address) or (start, start)
        go = self._symbols.go.get(around)
        is_go, waits = (
            self._symbols.is_go_function(around) and not (go and go.is_assembly),
            copies_its_code(self._image),
        )
        return Function(shown, start, address, self._image.offset_of(address), is_go, waits_for_start=waits)

    def places_in(self, body: Match, needs: Needs, handed_to: Collection[int] = ()) -> list[Function]:
        """The places in one body. A wrapper has none for the calls that it passes on to `handed_to`."""
        start = body.symbol.address
        try:
            entries = self._entries.entries(start, handed_to)
        except Unsafe as error:
            remedy = f"name one body alone, as in {body.shown}@VERSION or by its address" if handed_to else ""
            message = f"{body.shown} cannot be probed safely and exactly: {error}"
            raise ProbeError(Reason.UNSAFE, message, remedy or _ANOTHER_FUNCTION) from None
        if not entries:
            return []
        self._refuse_unreadable(body, needs)
        exits = Exits((), ExitKind.RETURN_INSTRUCTION, are_shared=False)
        if needs.returns is not Returns.UNHOOKED:
            exits = self._exits_of(body, entries, needs, handed_to)
        return [
            replace(
                self.place(body.shown, start, entry.address),
                exits=tuple(map(self._image.offset_of, exits.addresses)),
                exit_kind=exits.kind,
                shares_exits=exits.are_shared,
                changed_registers=entry.changed_registers,
                identity=self._matcher.identity_of(body.symbol),
                is_clone=bool(_OTHER_ARGUMENTS.search(body.symbol.name.partition(".")[2])),
                has_moved_arguments=bool(_OTHER_ARGUMENTS.search(_unasked_suffix(body))),
            )
            for entry in entries
        ]

    def _is_leaf(self, start: int) -> bool:
        """Go never preempts its assembly, so a function of that which calls nothing stays on its thread and stack."""
        try:
            piece = self._code.piece_around(start)
        except Undecodable:
            return False
        return not (piece.targets or piece.switches_stack)

    def _refuse_unreadable(self, body: Match, needs: Needs) -> None:
        """Raise ProbeError if the body does not have its registers, its result or its goroutine in the usual places."""
        go = self._symbols.go.get(body.symbol.address)
        is_timed = needs.returns is not Returns.UNHOOKED and not (go and self._is_leaf(body.symbol.address))
        wants_registers = needs.reads_arguments or needs.reads_result or is_timed
        if wants_registers and self._symbols.is_go_function(body.symbol.address) and (go is None or go.is_assembly):
            cause = "is written in Go's assembly" if go else "was built by a Go before 1.18"
            raise ProbeError(Reason.UNSUPPORTED, f"{body.shown} {cause}, so it can only be counted")
        if needs.reads_result and _OTHER_RESULT.search(_unasked_suffix(body)):
            raise ProbeError(
                Reason.MISMATCH,
                f"{body.shown} has a clone whose result the compiler may have changed",
                f"count or time it only; or name {body.symbol.name} to read that clone's registers as they are",
                f"{body.shown}+0 is the original alone, if there is one",
            )
        if needs.reads_result and self._results.may_be_dropped(body.symbol.address):
            message = f"the result of {body.shown} may be optimised out, since no caller is seen to use it"
            raise ProbeError(Reason.MISMATCH, message, "count or time it only")

    def _exits_of(self, body: Match, entries: Sequence[Entry], needs: Needs, handed_to: Collection[int]) -> Exits:
        start, is_paired = body.symbol.address, needs.returns is Returns.PAIRED
        is_too_late = any(
            each.has_taken_time or not each.changed_registers.isdisjoint({"sp", "x30"}) for each in entries
        )
        if is_paired and is_too_late:
            message = f"{body.shown} can only be counted: it begins with a loop or other work before its breakpoint"
            raise ProbeError(Reason.MISMATCH, message, _ANOTHER_FUNCTION)

        def return_probe() -> Exits | None:
            """The kernel's return probe, if the function could have one."""
            is_possible = len(entries) == 1 and not is_too_late and self._exits.may_take_return_probe(start)
            return Exits((entries[0].address,), ExitKind.RETURN_PROBE, are_shared=False) if is_possible else None

        if needs.never_unwinds and (preferred := return_probe()):
            return preferred
        try:
            exits = self._exits.exits(start, may_share=is_paired, handed_to=handed_to)
        except Unsafe as error:
            opt_in = return_probe()
            if opt_in and needs.unsafe_returns:
                return opt_in
            message = f"the returns of {body.shown} cannot be probed safely: {error}"
            remedy = "count its calls, or time a function that it calls or that calls it"
            raise ProbeError(Reason.UNSAFE, message, remedy, _OPT_IN if opt_in else "") from None
        if not exits.addresses and not is_paired:
            raise ProbeError(Reason.MISMATCH, f"{body.shown} never returns")
        return exits
