"""Following the arguments through a function's first instructions.

Without optimisation, the debug information gives each parameter a place in the frame, where it arrives only after the
entry. The instructions that put it there show which register it came in, whatever the language's calling convention.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from perfbpfd.host.elf.code import Disassembly
from perfbpfd.host.elf.instructions import Instruction, Kind
from perfbpfd.kernel.registers import Registers, whole_register

_LONGEST = 256
_X86_MEMORY = re.compile(r"(?:(\w+) ptr )?\[(\w+)(?: ([+-]) (\d\w*))?\]")
_X86_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16}
_X86_MOVES = ("mov", "movzx", "movsx", "movsxd")
# The registers, the base, the distance, a mark if the base moves there first, and a step of the base afterwards.
_ARM_ACCESS = re.compile(r"(\w+), (?:(\w+), )?\[(\w+)(?:, #(-?\w+))?\](!)?(?:, #(-?\w+))?")
_ARM_LOAD_OR_STORE = re.compile(r"(ld|st)(?:u?rs?([bhw])?|p)")
_ARM_SIZES = {"b": 1, "h": 2, "w": 4, "s": 4, "x": 8, "d": 8, "q": 16}
_ARM_MOVES = ("mov", "uxtb", "uxth", "sxtb", "sxth", "sxtw")


class Arrived(NamedTuple):
    """What was in a register at the entry or, with no register, what lay this far above the stack pointer."""

    register: str
    distance: int = 0


class InFrame(NamedTuple):
    """An address, by its distance from the stack pointer at the entry."""

    distance: int


Content = Arrived | InFrame | None


class Prologue:
    """The registers and the frame after the first straight run of a function, or as they are at an address in it."""

    def __init__(self, code: Disassembly, registers: Registers, start: int, until: int | None = None) -> None:
        """Raises Undecodable."""
        self._code = code
        self._first_of_caller = registers.return_address
        self.registers: dict[str, Content] = {name: Arrived(name) for name in registers.offsets} | {"sp": InFrame(0)}
        # What was first written at each distance in the frame, and its size.
        self.slots: dict[int, tuple[Content, int]] = {}
        self._latest: dict[int, Content] = {}
        self.address, instructions = start, code.piece_around(start).instructions
        last = ""
        for _ in range(_LONGEST):
            instruction = instructions.get(self.address)
            kind = instruction and code.machine.kind(instruction)
            if instruction is None or self.address == until:
                break
            # A variadic function first saves its floating-point registers, unless `al` says that there are none.
            if kind not in (Kind.PLAIN, Kind.PADDING, Kind.JUMP) and not (kind is Kind.BRANCH and last == "al, al"):
                break
            last = instruction.operands
            if code.machine.follows_epilogue([instruction]) and ", -" not in instruction.operands:
                break
            self.address = (instruction.target or 0) if kind is Kind.JUMP else instruction.end
            if kind is Kind.PLAIN and not (self._on_x86 if registers.return_address else self._on_arm)(instruction):
                self.registers |= dict.fromkeys(code.written_by(instruction.address))

    def _get(self, register: str) -> Content:
        return self.registers.get(whole_register(register))

    def _in_frame(self, base: str, distance: int) -> InFrame | None:
        content = self._get(base)
        return InFrame(content.distance + distance) if isinstance(content, InFrame) else None

    def _store(self, address: InFrame | None, content: Content, size: int) -> None:
        if address:
            self.slots.setdefault(address.distance, (content, size))
            self._latest[address.distance] = content

    def _load(self, address: InFrame | None) -> Content:
        if address is None:
            return None
        of_caller = Arrived("", address.distance) if address.distance >= self._first_of_caller else None
        return self._latest.get(address.distance, of_caller)

    def _on_x86(self, instruction: Instruction) -> bool:
        """Do what an instruction does. False if it is none of the few that matter."""
        mnemonic, (target, _, source) = instruction.mnemonic, instruction.operands.partition(", ")
        if mnemonic == "push" or (mnemonic in ("sub", "add") and target == "rsp" and source.lstrip("-")[:1].isdigit()):
            step = int(source or "8", 0)
            self.registers["sp"] = self._in_frame("sp", step if mnemonic == "add" else -step)
            return True
        if mnemonic == "and" and source == "1" and "[" not in target:  # as for a bool
            return True
        memory = _X86_MEMORY.fullmatch(target) or _X86_MEMORY.fullmatch(source)
        address = self._in_frame(memory[2], int((memory[3] or "") + (memory[4] or "0"), 0)) if memory else None
        is_move = mnemonic in _X86_MOVES and source not in ("ah", "bh", "ch", "dh")
        if memory and "[" in target and self._code.machine.may_store(instruction):
            self._store(address, self._get(source) if is_move else None, _X86_SIZES.get(memory[1], 8))
        elif is_move and "[" not in target and (memory or "[" not in source):
            self.registers[whole_register(target)] = self._load(address) if memory else self._get(source)
            return True
        elif mnemonic == "lea":
            self.registers[whole_register(target)] = address
            return True
        return False

    def _on_arm(self, instruction: Instruction) -> bool:
        mnemonic, operands = instruction.mnemonic, instruction.operands.split(", ")
        kind, access = _ARM_LOAD_OR_STORE.fullmatch(mnemonic), _ARM_ACCESS.fullmatch(instruction.operands)
        if kind and access:
            first, second, base, distance, moves_first, step = access.groups()
            size = _ARM_SIZES.get(kind[2] or first[0], 8)
            for number, register in enumerate(filter(None, (first, second))):
                address = self._in_frame(base, int(distance or "0", 0) + number * size)
                if kind[1] == "st":
                    self._store(address, self._get(register), size)
                else:
                    self.registers[whole_register(register)] = self._load(address)
            if moves_first or step:
                self.registers[whole_register(base)] = self._in_frame(base, int(step or distance, 0))
        elif mnemonic in _ARM_MOVES or (mnemonic == "and" and operands[2:] in (["#1"], ["#0xff"], ["#0xffff"])):
            self.registers[whole_register(operands[0])] = self._get(operands[1])
        elif mnemonic in ("add", "sub") and operands[2].startswith("#") and operands[3:] in ([], ["lsl #12"]):
            amount = int(operands[2][1:], 0) << (12 if operands[3:] else 0)
            moved = self._in_frame(operands[1], amount if mnemonic == "add" else -amount)
            self.registers[whole_register(operands[0])] = moved
        else:
            return False
        return True
