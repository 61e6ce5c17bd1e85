"""Who calls a function, for those functions that nothing reaches through a pointer or from another file."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from functools import cached_property
from typing import Literal

from perfbpfd.host.elf.code import Disassembly, Piece, Undecodable
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.elf_structs import ET_DYN, PF_X

# How far a jump of two bytes can reach.
_SHORT_JUMP = 130
# SHT_PROGBITS, and the three arrays of functions that run at the start and at the end.
_HOLD_DATA = (1, 14, 15, 16)


def _numbers(content: bytes, start: int, kind: Literal["I", "Q"]) -> memoryview:
    size = 4 if kind == "I" else 8
    return memoryview(content)[start : start + max(len(content) - start, 0) // size * size].cast(kind)


class Callers:
    """The whole file is searched once, at the first question. The calls of an overlooked caller are booked as lost."""

    def __init__(self, image: Image, symbols: Symbols, code: Disassembly) -> None:
        self._image = image
        self._symbols = symbols
        self._code = code

    @cached_property
    def _references(self) -> tuple[dict[int, list[int]], set[int]]:
        """By function, the places of bytes that look like a call or a jump to it; and those whose address is taken."""
        image, starts = self._image, self._symbols.at_address.keys() | self._image.described_code.keys()
        branches, taken = defaultdict(list), {image.file.header().e_entry}
        taken.update(symbol.address for symbol in self._symbols.dynamic if symbol.is_defined)
        taken.update(each.address for each in image.relocations.values() if each.address)
        for segment in image.loaded:
            content = image.read(segment.p_vaddr, segment.p_filesz)
            if segment.p_flags & PF_X:
                for at, target in self._code.machine.branches(content, segment.p_vaddr):
                    if target in starts:
                        branches[target].append(at)
                taken |= starts.intersection(self._code.machine.loaded_addresses(content, segment.p_vaddr))
            if segment.p_flags & PF_X and image.file.header().e_type != ET_DYN:
                # Code that lies at a fixed address has addresses as plain numbers of 32 bits.
                for shift in range(4):
                    taken |= starts.intersection(_numbers(content, shift, "I"))
            else:
                taken |= starts.intersection(self._pointers(segment.p_vaddr, content))
        return branches, taken

    def _pointers(self, address: int, content: bytes) -> list[int]:
        """The words of a segment that may be addresses. The tables of symbols and of relocations have no pointers."""
        sections = (each.header for each in self._image.sections.values() if each.header.sh_type in _HOLD_DATA)
        spans = ((each.sh_addr - address, each.sh_size) for each in sections)
        parts = (content[at : at + size] for at, size in spans if 0 <= at < len(content) and not at % 8)
        return [number for part in parts for number in set(_numbers(part, 0, "Q"))]

    def is_reached_unseen(self, start: int) -> bool:
        """Whether something may call the function through a pointer, or from another file."""
        return start in self._references[1]

    def pieces_reaching(self, start: int) -> list[Piece]:
        """The pieces of code that call the function or jump to it. Raises Undecodable."""
        pieces = {piece.start: piece for piece in map(self._code.piece_around, self._references[0].get(start, ()))}
        for near, _ in self._symbols.extents_between(start - _SHORT_JUMP, start + _SHORT_JUMP):
            with contextlib.suppress(Undecodable):
                pieces[near] = self._code.piece_around(near)
        return [piece for piece in pieces.values() if start in piece.targets]
