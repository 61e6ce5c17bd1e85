"""Choosing where to see a function return, so that the program never dies of it.

The kernel's return probe replaces the return address while the function runs. An exception, a collector of garbage, a
switch of stacks or a look at the caller cannot pass that, and nothing in a binary proves that none will come. So the
breakpoints go on the return instructions, or else on the instructions that the function returns to.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from typing import NamedTuple

from perfbpfd.host.elf.answers import ExitKind
from perfbpfd.host.elf.callers import Callers
from perfbpfd.host.elf.code import Disassembly, Undecodable, Unsafe
from perfbpfd.host.elf.instructions import Pointer
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import STT_GNU_IFUNC

_MOST_EXITS = 256
_TOO_MANY = f"it has more than {_MOST_EXITS} ways to return"
# Functions that return twice, switch stacks, or look at their own return address.
_USES_RETURN_ADDRESS = re.compile(
    r"_*(libc_)?(vfork|clone3?|(sig)?setjmp|(get|set|swap|start_)context|dl(m?open|v?sym)|backtrace|mcount|fentry__"
    r"|dl_runtime_\w+|morestack\w*|(jump|ontop)_fcontext|start)"
)
_NEVER_RETURNS = re.compile(
    r"_*(abort|exit|Exit|stack_chk_fail|assert_fail|(sig)?longjmp\w*|cxa_(re)?throw|Unwind_Resume)"
)


class Exits(NamedTuple):
    """The addresses at which one function's returns are seen."""

    addresses: tuple[int, ...]
    kind: ExitKind
    # Calls of other functions pass some of them too.
    are_shared: bool


class ExitFinder:
    """Finds the exits of the functions of one binary."""

    def __init__(self, code: Disassembly, symbols: Symbols, callers: Callers) -> None:
        self._code = code
        self._symbols = symbols
        self._callers = callers

    def exits(self, start: int, may_share: bool, handed_to: Collection[int] = ()) -> Exits:
        """Those of the function at `start`, but for the calls that it passes on to `handed_to`. Raises Unsafe."""
        try:
            exits = self._at_return_instructions(start, handed_to)
            if may_share or not exits.are_shared:
                return exits
            problem = "it ends by jumping to another function, whose other callers would count too"
        except (Unsafe, Undecodable) as error:
            problem = str(error)
        with contextlib.suppress(Unsafe, Undecodable):
            exits = self._in_callers(start)
            if not handed_to and (may_share or not exits.are_shared):
                return exits
        raise Unsafe(problem)

    def _at_return_instructions(self, start: int, handed_to: Collection[int]) -> Exits:
        """Those of a function, of its cold parts and of the functions that it ends by jumping to."""
        own = self._code.with_own_parts(self._code.piece_around(start))
        seen, waiting, returns = {piece.start for piece in own}, list(own), list[int]()
        while waiting:
            piece = waiting.pop()
            returns += piece.returns
            for target in (jump.target for jump in piece.jumps if jump.target not in handed_to):
                if isinstance(target, int):
                    reached = self._code.piece_around(target)
                    waiting += [] if reached.start in seen else [reached]
                    seen.add(reached.start)
                elif target is Pointer.MEMORY:
                    raise Unsafe("it ends by jumping through a pointer")
                elif isinstance(target, ElfSymbol) and not _NEVER_RETURNS.fullmatch(target.name):
                    where = "that the CPU decides on" if target.type == STT_GNU_IFUNC else "in another file"
                    raise Unsafe(f"it ends by jumping to {target.name or 'a function'} {where}")
            if max(len(returns), len(seen)) > _MOST_EXITS:
                raise Unsafe(_TOO_MANY)
        self._need_breakpoints(returns)
        calls_other_body = any(target in handed_to for piece in own for target in piece.calls.values())
        return Exits(tuple(returns), ExitKind.RETURN_INSTRUCTION, len(seen) > len(own) or calls_other_body)

    def _in_callers(self, start: int) -> Exits:
        """The instruction after each call of a function, and of the functions that end by jumping to it."""
        seen, waiting, after_calls = {start}, [start], list[int]()
        while waiting:
            callee = waiting.pop()
            if self._callers.is_reached_unseen(callee) or self._code.has_frame_at(callee):
                raise Unsafe("its callers are not all known")
            for piece in self._callers.pieces_reaching(callee):
                ends = (piece.instructions[at].end for at, target in piece.calls.items() if target == callee)
                # A call at the very end is one that does not return.
                after_calls += (end for end in ends if end < piece.end)
                if piece.start not in seen and any(jump.target == callee for jump in piece.jumps):
                    seen.add(piece.start)
                    waiting.append(piece.start)
            if max(len(after_calls), len(seen)) > _MOST_EXITS:
                raise Unsafe(_TOO_MANY)
        if not after_calls:
            raise Unsafe("it has no known caller")
        self._need_breakpoints(after_calls)
        is_shared = len(seen) > 1 or any(map(self._may_be_jumped_to, after_calls))
        return Exits(tuple(after_calls), ExitKind.IN_CALLER, is_shared)

    def _may_be_jumped_to(self, address: int) -> bool:
        piece = self._code.piece_around(address)
        # Another part of the function may jump into this one.
        if self._code.has_frame_at(piece.start):
            return True
        jumps = (jump for each in self._code.with_own_parts(piece) for jump in (*each.jumps, *each.inner_jumps))
        return any(jump.target in (address, Pointer.TABLE) for jump in jumps)

    def _need_breakpoints(self, addresses: Collection[int]) -> None:
        for address in addresses:
            if not self._code.takes_breakpoint(address):
                raise Unsafe(
                    self._code.hazard_at(address) or f"the kernel cannot probe the instruction at {address:#x}"
                )

    def may_take_return_probe(self, start: int) -> bool:
        """Whether a return probe is harmless at least for as long as nothing unwinds through the function."""
        names = [symbol.name for symbol in self._symbols.at_address.get(start, ())]
        if not names or self._symbols.is_go_function(start):
            return False
        if any(".cold" in name or _USES_RETURN_ADDRESS.fullmatch(name) for name in names):
            return False
        try:
            return not self._code.piece_around(start).switches_stack
        except Undecodable:
            return True
