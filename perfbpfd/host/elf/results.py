"""Whether a function that only its own file can call still gives its result.

LLVM drops the result of such a function if no caller uses it, and keeps its name. GCC would make a clone.
"""

from __future__ import annotations

import contextlib
import re

from perfbpfd.host.elf.callers import Callers
from perfbpfd.host.elf.code import Disassembly, Undecodable
from perfbpfd.host.elf.dwarf.entries import At
from perfbpfd.host.elf.dwarf.search import DebugInfo
from perfbpfd.host.elf.flow import Flow
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.instructions import Kind
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.registers import CONVENTIONS

_LLVM = re.compile(r"clang|rustc")


class Results:
    """Judges the functions of one binary by the code of their callers."""

    def __init__(
        self, image: Image, symbols: Symbols, code: Disassembly, callers: Callers, debug: DebugInfo | None
    ) -> None:
        self._image = image
        self._symbols = symbols
        self._code = code
        self._callers = callers
        self._debug = debug
        self._registers = CONVENTIONS[image.machine]

    def may_be_dropped(self, start: int) -> bool:
        function = self._debug.source_function_at(start) if self._debug else None
        producer = function.unit.text(At.PRODUCER) if function else self._image.content(".comment").decode("latin-1")
        is_local = all(each.is_local for each in self._symbols.at_address.get(start, ()))
        if not (is_local and _LLVM.search(producer)) or self._symbols.is_go_function(start):
            return False
        with contextlib.suppress(Undecodable):
            # Without optimisation nothing is dropped, and the arguments go straight to their places in a frame.
            if self._is_unoptimised(start) or self._is_used(start, {start}):
                return False
        return True

    def _is_unoptimised(self, start: int) -> bool:
        function = self._debug.source_function_at(start) if self._debug else None
        return function is not None and function.is_unoptimised

    def _is_used(self, start: int, seen: set[int]) -> bool:
        if self._callers.is_reached_unseen(start):
            return True
        for piece in self._callers.pieces_reaching(start):
            flow = Flow(self._code, piece.start)
            after_calls = [each for at, target in flow.calls.items() if target == start for each in flow.successors[at]]
            is_read, is_returned = self._fate(flow, after_calls)
            is_returned |= any(jump.target == start for jump in piece.jumps)
            if is_read or (is_returned and self._hands_on(piece.start, seen)):
                return True
        return False

    def _hands_on(self, caller: int, seen: set[int]) -> bool:
        """Whether a caller that leaves the register alone has a result of its own, which is used."""
        function = self._debug.source_function_at(caller) if self._debug else None
        if caller in seen or function is None or function.reference(At.TYPE) is None:
            return False
        seen.add(caller)
        return self._is_used(caller, seen)

    def _fate(self, flow: Flow, first: list[int]) -> tuple[bool, bool]:
        """Whether the result's register can be read from these instructions on, and whether it can be returned."""
        result, waiting, seen, is_returned = self._registers.result, list(first), set(first), False
        while waiting:
            at = waiting.pop()
            instruction, kind = flow.instructions[at], flow.kinds[at]
            target, _, source = instruction.operands.partition(", ")
            only_clears = target == source and instruction.mnemonic in ("xor", "sub")
            if result in self._code.read_by(at) and kind is not Kind.PADDING and not only_clears:
                return True, False
            is_returned |= kind is Kind.RETURN
            if kind is not Kind.CALL and result not in self._code.written_by(at):
                new = set(flow.successors[at]) - seen
                seen |= new
                waiting += new
        return False, is_returned
