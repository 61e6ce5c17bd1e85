"""Choosing where to see a function return, so that the program never dies of it.

A return probe is cheapest, but it replaces the return address while the function runs. An exception, a panic, a move of
a goroutine's stack or a switch of stacks cannot pass that, and a signal can bring these into any function. So it is the
first choice only in a program that shows no sign of them. Otherwise each return instruction gets a probe.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from perfbpfd.host.elf.answers import Exit, Needs, Returns
from perfbpfd.host.elf.code import CHOSEN_ROUTINE, Disassembly, Jump, Piece, Target, Undecodable
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.instructions import Pointer
from perfbpfd.host.elf.spellings import MANGLED
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols

_MOST_EXITS = 64
# A function that can reach more pieces of code than this is taken to unwind.
_MOST_PIECES_SEARCHED = 64
# Functions that return twice, switch stacks, or look at their own return address.
_USES_RETURN_ADDRESS = re.compile(
    r"_*(libc_)?(vfork|clone3?|(sig)?setjmp|(get|set|swap|start_)context|dl(m?open|v?sym)|backtrace|mcount|fentry__"
    r"|dl_runtime_\w+|morestack\w*|(jump|ontop)_fcontext|start)"
)
# The C library's functions that run the program's own code, or end its thread.
_CALLS_BACK = re.compile(
    r".*(qsort|bsearch|ftw|scandir|glob|t(search|find|walk|delete|destroy)|l(search|find)|dl_iterate|once|exit|raise"
    r"|kill|longjmp|pthread_(test)?cancel|pthread_unwind|start_main|tls_get_addr_opt).*"
)
_OPERATOR_DELETE = ("_Zdl", "_Zda")
_SIGNS_OF_UNWINDING = ("__gxx_personality_v0", "_Unwind_RaiseException", "swapcontext", "setcontext")
# With these, a signal can unwind any function, or leave its stack for another.
_SIGNS_OF_INTERRUPTION = ("sigaltstack", "pthread_cancel")


class Unsafe(Exception):
    """No safe way is known to see a function return. The message says why."""

    def __init__(self, message: str, is_certain_harm: bool = False, has_opt_in: bool = True) -> None:
        """With `is_certain_harm`, a return probe would not do even in a file of plain C.

        Without `has_opt_in` it would harm even a program that never unwinds.
        """
        super().__init__(message)
        self.is_certain_harm = is_certain_harm
        self.has_opt_in = has_opt_in


@dataclass
class Exits:
    """The exits of one function. The other fields are those of a Function."""

    found: list[Exit] = field(default_factory=list)
    are_shared: bool = False
    warnings: tuple[str, ...] = ()


class ExitFinder:
    """Finds the exits of the functions of one binary."""

    def __init__(self, image: Image, symbols: Symbols, code: Disassembly) -> None:
        self._image = image
        self._symbols = symbols
        self._code = code
        imports = {symbol.name for symbol in symbols.dynamic if not symbol.is_defined}
        # Cancelling a thread unwinds it from inside almost any call of the C library.
        self._cancels_threads = "pthread_cancel" in imports
        self._unwinds = (
            symbols.is_go
            or not imports.isdisjoint(_SIGNS_OF_UNWINDING)
            or any(MANGLED.fullmatch(symbol.name) and not symbol.name.startswith("_ZGV") for symbol in symbols.all)
            or (not symbols.all and ".gcc_except_table" in image.sections)
        )
        names = imports | symbols.by_name.keys()
        # Nothing is known of the programs that use a library.
        self._never_unwinds = not (image.is_library or self._unwinds) and names.isdisjoint(_SIGNS_OF_INTERRUPTION)
        self._verdicts: dict[int, bool] = {}
        # The harmless functions that can call themselves. The kernel nests only 64 return probes.
        self._recursive: set[int] = set()

    def _names_at(self, address: int) -> list[str]:
        return [symbol.name for symbol in self._symbols.at_address.get(address, ())]

    def _is_entry(self, address: int) -> bool:
        """Whether the return address is surely where a call leaves it. In a cold part, some variable is there."""
        names = self._names_at(address)
        return bool(names) and not any(".cold" in name for name in names)

    def _uses_return_address(self, piece: Piece) -> bool:
        return piece.switches_stack or any(map(_USES_RETURN_ADDRESS.fullmatch, self._names_at(piece.start)))

    def _is_harmless_import(self, symbol: ElfSymbol) -> bool:
        if symbol is CHOSEN_ROUTINE or symbol.type == CHOSEN_ROUTINE.type or symbol.name.startswith(_OPERATOR_DELETE):
            return True
        if _CALLS_BACK.fullmatch(symbol.name) or _USES_RETURN_ADDRESS.fullmatch(symbol.name):
            return False
        return symbol.version.startswith("GLIBC_") and not (self._cancels_threads and self._unwinds)

    def _is_harmless(self, target: Target) -> bool:
        """Whether nothing that a call can reach will unwind, or look at the return address."""
        if not isinstance(target, int):
            return isinstance(target, ElfSymbol) and self._is_harmless_import(target)
        if target not in self._verdicts:
            try:
                self._verdicts[target] = not self._symbols.is_go and self._reaches_no_harm(target)
            except Undecodable:
                self._verdicts[target] = False
        return self._verdicts[target]

    def _reaches_no_harm(self, address: int) -> bool:
        waiting, seen = [address], set()
        while waiting:
            piece = self._code.piece_around(waiting.pop())
            if piece.start in seen:
                continue
            seen.add(piece.start)
            others = [target for target in piece.targets if not isinstance(target, int)]
            if len(seen) > _MOST_PIECES_SEARCHED or self._uses_return_address(piece):
                return False
            if not all(map(self._is_harmless, others)):
                return False
            if address in piece.targets:
                self._recursive.add(address)
            waiting += (target for target in piece.targets if isinstance(target, int))
        return True

    def _exit(self, address: int, is_return_probe: bool) -> Exit:
        return Exit(self._image.offset_of(address), is_return_probe)

    def _takes_return_probe(self, jump: Jump) -> bool:
        """Whether it is a tail call of a harmless function. A return probe on the jump then lasts only for that."""
        is_tail_call = not isinstance(jump.target, int) or self._is_entry(jump.target)
        return is_tail_call and not jump.is_conditional and self._is_harmless(jump.target)

    def _is_own_part(self, piece: Piece, own_starts: set[int]) -> bool:
        """A part that has lost its name gives itself away by jumping back, or by never returning."""
        if names := self._names_at(piece.start):
            return any(".cold" in name for name in names)
        targets = (jump.target for jump in piece.jumps if isinstance(jump.target, int))
        extents = ((target, self._symbols.extent_around(target)) for target in targets)
        jumps_back = any(extent and extent[0] in own_starts and extent[0] != target for target, extent in extents)
        return jumps_back or not (piece.returns or piece.jumps)

    def _follow(self, address: int) -> Exits:
        """The return instructions of a function, of its cold parts and of the functions that it ends by jumping to."""
        exits, waiting, seen = Exits(), [address], set[int]()
        while waiting:
            piece = self._code.piece_around(waiting.pop())
            if piece.start in seen:
                continue
            exits.are_shared |= bool(seen) and not self._is_own_part(piece, seen)
            seen.add(piece.start)
            exits.found += (self._exit(at, is_return_probe=False) for at in piece.returns)
            for jump in piece.jumps:
                if self._takes_return_probe(jump):
                    exits.found.append(self._exit(jump.address, is_return_probe=True))
                elif isinstance(jump.target, int):
                    waiting.append(jump.target)
                elif isinstance(jump.target, ElfSymbol):
                    name = jump.target.name
                    calls_back = bool(_CALLS_BACK.fullmatch(name) or _USES_RETURN_ADDRESS.fullmatch(name))
                    raise Unsafe(f"it ends by jumping to {name} in another file", calls_back and self._image.is_library)
                elif jump.target is not Pointer.TABLE:
                    calls_back = jump.target is Pointer.ARGUMENT and self._image.is_library
                    raise Unsafe("it ends by jumping through a pointer", calls_back)
            if len(exits.found) > _MOST_EXITS or len(seen) > _MOST_PIECES_SEARCHED:
                raise Unsafe(f"it has more than {_MOST_EXITS} ways to return")
        return exits

    def _without_return_probe(self, address: int, returns: Returns) -> Exits:
        try:
            exits = self._follow(address)
        except Undecodable as error:
            raise Unsafe(str(error)) from None
        if exits.are_shared and returns is Returns.ALONE:
            raise Unsafe("it ends by jumping to another function, whose other callers would count too")
        return exits

    def _is_known_to_use_return_address(self, address: int) -> bool:
        try:
            return self._uses_return_address(self._code.piece_around(address))
        except Undecodable:
            return any(map(_USES_RETURN_ADDRESS.fullmatch, self._names_at(address)))

    def exits(self, address: int, needs: Needs) -> Exits:
        """The exits of the function at an address. Raises Unsafe."""
        return_probe = [self._exit(address, is_return_probe=True)]
        is_harmless = self._is_entry(address) and self._is_harmless(address)
        if is_harmless and self._never_unwinds and address not in self._recursive:
            return Exits(return_probe)
        try:
            return self._without_return_probe(address, needs.returns)
        except Unsafe as error:
            if is_harmless:
                return Exits(return_probe)
            is_entry = address not in self._symbols.go and self._is_entry(address)
            if not is_entry or self._is_known_to_use_return_address(address):
                raise Unsafe(str(error), has_opt_in=False) from None
            if needs.unsafe_returns:
                return Exits(return_probe)
            if self._unwinds or error.is_certain_harm:
                raise
            warning = f"has a return probe, since {error}; a program that throws an exception through it would die"
            return Exits(return_probe, warnings=(warning,) if self._image.is_library else ())
