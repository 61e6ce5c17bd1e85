"""A binary's code, piece by piece: where each instruction begins, what it calls, and how it is left."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.instructions import MACHINES, Instruction, Kind, Pointer
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import STT_FUNC, STT_GNU_IFUNC

_ADDRESS_TABLES = (".got", ".got.plt")
_USUAL_STUB, _LONGEST_STUB = 16, 24
_LONGEST_PIECE = 1 << 20
# How far into a Go function its check of the stack can reach.
_LONGEST_STACK_CHECK = 48
_LONGEST_SLOT_LOAD = 4
_MAKES_FRAME = re.compile(r"sp,.*|.*\[sp.*!")
# The choice of an indirect function of the same file, which has no name left. Those are routines such as memcpy.
CHOSEN_ROUTINE = ElfSymbol("", 0, 0, STT_GNU_IFUNC, is_defined=False)

# An address in this file, a function of another, or what a pointer holds.
Target = int | ElfSymbol | Pointer


class Undecodable(Exception):
    """It cannot be told where the instructions of some code begin. The message says why."""


class Jump(NamedTuple):
    """A jump out of a piece of code: to a cold part of its function, or as a tail call."""

    address: int
    target: Target
    is_conditional: bool


@dataclass
class Piece:
    """A function, or a part of it that the compiler has put elsewhere."""

    start: int
    end: int
    returns: list[int] = field(default_factory=list)
    calls: list[Target] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)
    # The places in it that its own jumps lead to.
    labels: set[int] = field(default_factory=set)
    has_branches: bool = False
    switches_stack: bool = False

    @property
    def targets(self) -> list[Target]:
        return [*self.calls, *(jump.target for jump in self.jumps)]


class Disassembly:
    """The instructions of a binary, each decoded once, when it is asked for. Its methods raise Undecodable."""

    def __init__(self, image: Image, symbols: Symbols) -> None:
        self._image = image
        self._symbols = symbols
        self._machine = MACHINES[image.machine]
        self._pieces: dict[int, Piece] = {}

    def _extent(self, address: int) -> tuple[int, int]:
        extent = self._symbols.extent_around(address)
        if extent is None:
            raise Undecodable(f"nothing says where the code at {address:#x} begins and ends")
        if extent[1] - extent[0] > _LONGEST_PIECE:
            raise Undecodable(f"the code at {address:#x} is longer than {_LONGEST_PIECE >> 20} MiB")
        return extent

    def _decode(self, start: int, end: int) -> list[Instruction]:
        return self._machine.decode(self._image.read(start, end - start), start)

    def is_instruction(self, address: int) -> bool:
        """Whether an instruction begins there."""
        start, end = self._extent(address)
        instructions = self._decode(start, end)
        if not instructions or instructions[-1].end <= address:
            raise Undecodable(f"an instruction before {address:#x} is not known to Capstone")
        return any(each.address == address for each in instructions)

    def makes_frame(self, address: int) -> bool:
        """Whether the arm64 function at an address ever moves the stack pointer down."""
        return any(_MAKES_FRAME.fullmatch(each.operands) for each in self._decode(*self._extent(address)))

    def after_stack_check(self, address: int) -> int:
        """Where a Go function goes on once its stack is large enough. If the stack must grow, it begins again."""
        is_checking = False
        for instruction in self._decode(address, address + _LONGEST_STACK_CHECK):
            kind = self._machine.kind(instruction)
            is_checking = is_checking or self._machine.is_go_stack_check(instruction)
            if is_checking and instruction.mnemonic in ("jbe", "b.ls"):
                return instruction.end
            if kind not in (Kind.PLAIN, Kind.PADDING, Kind.BRANCH):
                break
        return address

    def _in_slot(self, slot: int | None) -> Target | None:
        """What a word of the table of addresses holds. Any other word may change."""
        if slot is None or not self._image.is_in(slot, *_ADDRESS_TABLES):
            return None
        relocation = self._image.relocations.get(slot)
        if relocation is None or relocation.address:
            return self._image.pointer_at(slot) or None
        if not relocation.symbol:
            return CHOSEN_ROUTINE
        symbol = self._symbols.dynamic[relocation.symbol]
        return symbol.address if symbol.is_defined and symbol.type == STT_FUNC else symbol

    def _behind_stub(self, address: int) -> Target:
        stub = self._decode(address, address + _LONGEST_STUB)
        length = next((n + 1 for n, each in enumerate(stub) if self._machine.kind(each) is Kind.JUMP), 0)
        return (length and self._in_slot(self._machine.slot(stub[:length]))) or Pointer.MEMORY

    def stubs(self) -> Iterator[tuple[int, int, str]]:
        """The address and the size of each stub, with the name of the function that it leads to."""
        for name in (name for name in STUBS if name in self._image.sections):
            size = self._image.sections[name].header.sh_entsize or _USUAL_STUB
            for address in self._image.span(name)[::size]:
                target = self._behind_stub(address)
                named = self._symbols.at_address.get(target, [None])[0] if isinstance(target, int) else target
                if isinstance(named, ElfSymbol) and named.name:
                    yield address, size, named.name

    def _target(self, instructions: Sequence[Instruction], position: int, kind: Kind) -> Target:
        instruction = instructions[position]
        if (address := instruction.target) is not None:
            return self._behind_stub(address) if self._image.is_in(address, *STUBS) else address
        recent = instructions[max(position - _LONGEST_SLOT_LOAD, 0) : position + 1]
        if target := self._in_slot(self._machine.slot(recent)):
            return target
        return Pointer.MEMORY if kind is Kind.CALL else self._machine.pointer(instruction, instructions[:position])

    def piece_around(self, address: int) -> Piece:
        start, end = self._extent(address)
        if start not in self._pieces:
            self._pieces[start] = self._read_piece(start, end)
        return self._pieces[start]

    def _read_piece(self, start: int, end: int) -> Piece:
        """All of it is decoded in order, since a handler of exceptions is reached by no jump.

        Data among the code would pass for instructions. It shows as an unknown one, or as a jump into another.
        """
        instructions, piece = self._decode(start, end), Piece(start, end)
        if not instructions or instructions[-1].end != end:
            raise Undecodable(f"an instruction at {instructions[-1].end if instructions else start:#x} is not known")
        starts, last_kind = {each.address for each in instructions}, Kind.PLAIN
        for position, instruction in enumerate(instructions):
            kind = self._machine.kind(instruction)
            last_kind = last_kind if kind is Kind.PADDING else kind
            piece.has_branches |= kind is Kind.BRANCH
            if kind is Kind.PLAIN:
                piece.switches_stack |= self._machine.switches_stack(instruction)
            elif kind is Kind.RETURN:
                piece.returns.append(instruction.address)
            elif kind is Kind.UNPROBEABLE_RETURN:
                raise Undecodable(f"the kernel cannot probe the authenticated return at {instruction.address:#x}")
            elif kind is Kind.CALL:
                piece.calls.append(self._target(instructions, position, kind))
            elif kind in (Kind.JUMP, Kind.BRANCH) and instruction.target != end:
                target = self._target(instructions, position, kind)
                if not (isinstance(target, int) and start <= target < end):
                    piece.jumps.append(Jump(instruction.address, target, kind is Kind.BRANCH))
                elif target not in starts:
                    raise Undecodable(f"the jump at {instruction.address:#x} leads into the middle of an instruction")
                else:
                    piece.labels.add(target)
            elif kind in (Kind.JUMP, Kind.BRANCH) and end in self._symbols.at_address:
                # Without a function there, the compiler has only marked a case that cannot happen.
                piece.jumps.append(Jump(instruction.address, end, kind is Kind.BRANCH))
        if last_kind in (Kind.PLAIN, Kind.BRANCH):
            # It runs on into whatever comes next.
            piece.calls.append(Pointer.MEMORY)
        return piece
