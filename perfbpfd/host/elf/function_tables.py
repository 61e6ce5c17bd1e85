"""Finding a function that has no symbol, through a table of pointers that another function returns."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.elf.code import Disassembly, Undecodable
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.instructions import Kind
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.elf_structs import PF_X, STT_FUNC
from perfbpfd.kernel.registers import CONVENTIONS

_WORD = 8
_REMEDY = "name the function itself, with the file's debug symbols installed, or give its address"


class FunctionTables:
    """Reads the tables of functions of one binary."""

    def __init__(self, image: Image, symbols: Symbols, code: Disassembly) -> None:
        self._image = image
        self._symbols = symbols
        self._code = code

    def function_at(self, shown: str, getter: int, position: int) -> int:
        """The address of the function at a word of the table that the function at `getter` returns.

        Raises ProbeError, with `shown` for the target, unless the file alone proves which function that is.
        """
        table = self._constant_result(getter)
        if table is None:
            problem = "that function does more than return a fixed address"
        elif not self._image.is_constant(word := table + _WORD * position):
            problem = "that word is no constant, so the program may change it"
        elif not self._begins_function(address := self._pointer_at(word)):
            problem = "that word does not point to a function of this file"
        else:
            return address
        raise ProbeError(Reason.UNTRACEABLE, f"{shown} cannot be found: {problem}", _REMEDY)

    def _constant_result(self, start: int) -> int | None:
        """What a function returns, if it runs straight to its return and works that out from constants."""
        machine, known = self._code.machine, dict[str, int]()
        try:
            instructions = self._code.piece_around(start).instructions.values()
        except Undecodable:
            return None
        for each in (each for each in instructions if each.address >= start):
            if machine.kind(each) is Kind.RETURN:
                return known.get(CONVENTIONS[self._image.machine].result)
            if machine.kind(each) not in (Kind.PLAIN, Kind.PADDING):
                break
            loaded, written = machine.constant_loaded(each, known), self._code.written_by(each.address)
            known = {register: number for register, number in known.items() if register not in written} | loaded
        return None

    def _pointer_at(self, word: int) -> int:
        """The address in this file that a word holds once the file is loaded, or 0."""
        relocation = self._image.relocations.get(word)
        if not (relocation and relocation.symbol):
            return (relocation.address or 0) if relocation else self._image.pointer_at(word)
        symbol = self._symbols.dynamic[relocation.symbol]
        return symbol.address if symbol.is_defined and symbol.type == STT_FUNC else 0

    def _begins_function(self, address: int) -> bool:
        extent = self._symbols.extent_around(address)
        return bool(extent and extent[0] == address and self._image.offset_of(address, PF_X))
