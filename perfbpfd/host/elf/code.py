"""A binary's code, piece by piece: where each instruction begins, what it calls, and how it is left."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from perfbpfd.host.elf.breakpoints import LONGEST_INSTRUCTION, TAKES_BREAKPOINT
from perfbpfd.host.elf.hazards import hazards
from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.instructions import MACHINES, Instruction, Kind, Pointer
from perfbpfd.host.elf.libdw import Rule, Rules
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.kernel.elf_structs import PF_W, PF_X, STT_FUNC, STT_GNU_IFUNC
from perfbpfd.kernel.registers import CONVENTIONS

_ADDRESS_TABLES = (".got", ".got.plt")
_LONGEST_STUB = 24
_LONGEST_PIECE = 1 << 20
# How far into a Go function its check of the stack can reach.
_LONGEST_STACK_CHECK = 48
_LONGEST_SLOT_LOAD = 4
_LONGEST_PADDING = 64
# The dynamic linker has these only until the C library is loaded.
_ALWAYS_INTERPOSED = re.compile(r"_dl_(catch|signal)_(error|exception)")
# On arm64, a breakpoint between an exclusive load and its store makes the store fail for ever.
_LONGEST_EXCLUSIVE_SEQUENCE = 64
_EXCLUSIVE_ACCESS = re.compile(r"(ld|st)[al]?x[rp][bh]?")
# The rule for the caller's stack pointer where a function has no frame: DW_OP_bregx, the register, and a distance.
_WITHOUT_FRAME = {"x86_64": ((0x92, 7, 8),), "aarch64": ((0x92, 31, 0),)}
# The choice of an indirect function of the same file, which has no name left. Those are routines such as memcpy.
CHOSEN_ROUTINE = ElfSymbol("", 0, 0, STT_GNU_IFUNC, is_defined=False)

# An address in this file, a function of another, or what a pointer holds.
Target = int | ElfSymbol | Pointer


class Undecodable(Exception):
    """It cannot be told where the instructions of some code begin. The message says why."""


class Unsafe(Exception):
    """No place for a breakpoint is known that is harmless and counts rightly. The message says why."""


class Jump(NamedTuple):
    address: int
    target: Target


@dataclass
class Piece:
    """A function, or a part of it that the compiler has put elsewhere."""

    start: int
    end: int
    instructions: dict[int, Instruction]
    returns: list[int] = field(default_factory=list)
    calls: dict[int, Target] = field(default_factory=dict)
    # Those that may leave it: for a cold part of its function, as a tail call, or through a table.
    jumps: list[Jump] = field(default_factory=list)
    inner_jumps: list[Jump] = field(default_factory=list)
    has_branches: bool = False
    switches_stack: bool = False

    @property
    def targets(self) -> list[Target]:
        return [*self.calls.values(), *(jump.target for jump in self.jumps)]

    @property
    def labels(self) -> set[Target]:
        """The places in it that its own jumps lead to."""
        return {jump.target for jump in self.inner_jumps}


class Disassembly:
    """The instructions of a binary, each decoded once, when it is asked for. Its methods raise Undecodable."""

    def __init__(self, image: Image, symbols: Symbols) -> None:
        self._image = image
        self._symbols = symbols
        self.machine = MACHINES[image.machine]
        self._pieces: dict[int, Piece] = {}

    def _extent(self, address: int) -> tuple[int, int]:
        extent = self._symbols.extent_around(address)
        if extent is None:
            raise Undecodable(f"nothing says where the code at {address:#x} begins and ends")
        if extent[1] - extent[0] > _LONGEST_PIECE:
            raise Undecodable(f"the code at {address:#x} is longer than {_LONGEST_PIECE >> 20} MiB")
        return extent

    def _decode(self, start: int, end: int) -> list[Instruction]:
        return self.machine.decode(self._image.read(start, end - start), start)

    def is_instruction(self, address: int) -> bool:
        """Whether an instruction begins there."""
        start, end = self._extent(address)
        instructions = self._decode(start, end)
        if not instructions or instructions[-1].end <= address:
            raise Undecodable(f"an instruction before {address:#x} is not known to Capstone")
        return any(each.address == address for each in instructions)

    @cached_property
    def _hazards(self) -> list[tuple[range, str]]:
        return list(hazards(self._image, self._symbols))

    def hazard_at(self, address: int) -> str:
        """Why no instruction at this address may get a breakpoint, or nothing."""
        if not self._image.offset_of(address, PF_X):
            return "that is no code"
        if self._image.offset_of(address, PF_W):
            return "its code can be written to, and the kernel does not probe such code"
        return next((why for span, why in self._hazards if address in span), "")

    def takes_breakpoint(self, address: int) -> bool:
        """Whether a breakpoint on the instruction at an address is known to be harmless, and to be hit."""
        image = self._image
        if self.hazard_at(address) or not TAKES_BREAKPOINT[image.machine](image.read(address, LONGEST_INSTRUCTION)):
            return False
        if image.machine != "aarch64":
            # The kernel does a call itself, and leaves the shadow stack without its return address.
            first = self._decode(address, address + LONGEST_INSTRUCTION)[:1] if image.may_use_shadow_stack else []
            return all(self.machine.kind(each) is not Kind.CALL for each in first)
        start, _ = self._symbols.extent_around(address) or (address, address)
        for each in reversed(self._decode(max(start, address - _LONGEST_EXCLUSIVE_SEQUENCE), address)):
            if access := _EXCLUSIVE_ACCESS.fullmatch(each.mnemonic):
                return access[1] == "st"
        return True

    def is_trap(self, address: int) -> bool:
        return any(self.machine.kind(each) is Kind.TRAP for each in self._decode(address, address + 4)[:1])

    def may_jump_back_to(self, start: int) -> bool:
        """For code that cannot be decoded: whether any of its bytes look like a jump to its first instruction."""
        later = (begins for begins, _ in self._symbols.extents_between(start, start + _LONGEST_PIECE) if begins > start)
        _, end = self._symbols.extent_around(start) or (start, next(later, start + _LONGEST_PIECE))
        code = self._image.read(start, end - start)
        # A jump of two bytes ends in its distance from there.
        short = (found.end() for found in re.finditer(rb"[\x70-\x7f\xe0-\xe3\xeb]", code[:127]))
        has_short_jump = any(code[at : at + 1] == bytes([255 - at]) for at in short)
        long = (at for at, target in self.machine.branches(code, start) if target == start)
        return has_short_jump or any(code[at - start] != 0xE8 for at in long)

    def written_by(self, address: int) -> set[str]:
        """The registers that the instruction at an address may change."""
        used = self.machine.registers_used(self._image.read(address, LONGEST_INSTRUCTION))
        return used[1] if used else set(CONVENTIONS[self._image.machine].offsets)

    def read_by(self, address: int) -> set[str]:
        """Those that it is known to read."""
        used = self.machine.registers_used(self._image.read(address, LONGEST_INSTRUCTION))
        return used[0] if used else set()

    def after_stack_check(self, address: int) -> int:
        """Where a Go function goes on once its stack is large enough. If the stack must grow, it begins again."""
        is_checking = False
        for instruction in self._decode(address, address + _LONGEST_STACK_CHECK):
            kind = self.machine.kind(instruction)
            is_checking = is_checking or self.machine.is_go_stack_check(instruction)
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
        is_own = symbol.is_defined and symbol.type == STT_FUNC and not _ALWAYS_INTERPOSED.fullmatch(symbol.name)
        return symbol.address if is_own else symbol

    def _behind_stub(self, address: int) -> Target:
        stub = self._decode(address, address + _LONGEST_STUB)
        length = next((n + 1 for n, each in enumerate(stub) if self.machine.kind(each) is Kind.JUMP), 0)
        return (length and self._in_slot(self.machine.slot(stub[:length]))) or Pointer.MEMORY

    def _target(self, instructions: Sequence[Instruction], position: int, kind: Kind) -> Target:
        instruction = instructions[position]
        if (address := instruction.target) is not None:
            return self._behind_stub(address) if self._image.is_in(address, *STUBS) else address
        recent = instructions[max(position - _LONGEST_SLOT_LOAD, 0) : position + 1]
        if target := self._in_slot(self.machine.slot(recent)):
            return target
        is_inner = kind is not Kind.CALL and self._stays_inside(
            instruction, instructions[max(position - 64, 0) : position]
        )
        return Pointer.TABLE if is_inner else Pointer.MEMORY

    @cached_property
    def _rules(self) -> Rules:
        return Rules.of_eh_frame(ElfFile(os.dup(self._image.file.fd)))

    def rule_at(self, address: int) -> Rule | None:
        """The rule for unwinding at an address, without its registers."""
        found = self._rules.at(address, ())
        return found[0] if found else None

    def has_frame_at(self, address: int) -> bool:
        """Whether the rules for unwinding say that the function has moved the stack pointer by this address."""
        rule = self.rule_at(address)
        return rule is not None and rule.frame_address != _WITHOUT_FRAME[self._image.machine]

    def _stays_inside(self, jump: Instruction, before: Sequence[Instruction]) -> bool:
        """Whether an indirect jump is a switch's. If a tail call is mistaken for one, its calls are booked as lost."""
        start, end = self._extent(jump.address)
        if start in self._symbols.go and not self._symbols.go[start].is_assembly:
            return True
        # Some compilers write no rules for an epilogue.
        if self.has_frame_at(jump.address) and not self.machine.follows_epilogue(before):
            return True
        source = self.machine.source_of_jump(jump, before)
        return start < self._image.pointer_at(source) < end if isinstance(source, int) else source is Pointer.TABLE

    def _is_own_part(self, part: Piece, jump: Jump, own: dict[int, Piece]) -> bool:
        """A part that has lost its name gives itself away by its frame, by jumping back, or by never returning."""
        if symbols := self._symbols.at_address.get(part.start):
            return any(".cold" in symbol.name for symbol in symbols)
        targets = [each.target for each in part.jumps if isinstance(each.target, int)]
        jumps_back = any(piece.start < target < piece.end for target in targets for piece in own.values())
        has_frame = isinstance(jump.target, int) and self.has_frame_at(jump.target)
        return has_frame or jumps_back or not (part.returns or part.jumps)

    def with_own_parts(self, piece: Piece) -> list[Piece]:
        """A function's first piece, followed by the parts of it that the compiler has put elsewhere."""
        own, waiting = {piece.start: piece}, list(piece.jumps)
        while waiting:
            jump = waiting.pop()
            extent = self._symbols.extent_around(jump.target) if isinstance(jump.target, int) else None
            if extent and extent[0] not in own and self._is_own_part(part := self.piece_around(extent[0]), jump, own):
                own[part.start] = part
                waiting += part.jumps
        return list(own.values())

    def piece_around(self, address: int) -> Piece:
        start, end = self._extent(address)
        if start not in self._pieces:
            self._pieces[start] = self._read_piece(start, end)
        return self._pieces[start]

    def _read_piece(self, start: int, end: int) -> Piece:
        """All of it is decoded in order, since a handler of exceptions is reached by no jump.

        Data among the code would pass for instructions. It shows as an unknown one, or as a jump into another.
        """
        instructions = self._decode(start, end)
        if not instructions or instructions[-1].end != end:
            raise Undecodable(f"an instruction at {instructions[-1].end if instructions else start:#x} is not known")
        piece, last_kind = Piece(start, end, {each.address: each for each in instructions}), Kind.PLAIN
        for position, instruction in enumerate(instructions):
            kind = self.machine.kind(instruction)
            last_kind = last_kind if kind is Kind.PADDING else kind
            piece.has_branches |= kind is Kind.BRANCH
            if kind is Kind.PLAIN:
                piece.switches_stack |= self.machine.switches_stack(instruction)
            elif kind is Kind.RETURN:
                piece.returns.append(instruction.address)
            elif kind is Kind.CALL:
                piece.calls[instruction.address] = self._target(instructions, position, kind)
            elif kind in (Kind.JUMP, Kind.BRANCH):
                self._add_jump(piece, Jump(instruction.address, self._target(instructions, position, kind)))
        if last_kind in (Kind.PLAIN, Kind.BRANCH):
            # It runs on into whatever comes next.
            following = [at for at, _ in self._symbols.extents_between(end, end + _LONGEST_PADDING) if at >= end]
            piece.jumps.append(Jump(instructions[-1].address, following[0] if following else Pointer.MEMORY))
        return piece

    def _add_jump(self, piece: Piece, jump: Jump) -> None:
        if jump.target in piece.instructions:
            piece.inner_jumps.append(jump)
        elif isinstance(jump.target, int) and piece.start <= jump.target < piece.end:
            raise Undecodable(f"the jump at {jump.address:#x} leads into the middle of an instruction")
        # With no function at its end, a jump to there only marks a case that cannot happen.
        elif jump.target != piece.end or piece.end in self._symbols.at_address:
            piece.jumps.append(jump)
