"""What the instructions of each machine do to the flow of control. Capstone decodes them."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

import capstone

# How many instructions before a jump through a register are searched for what it was loaded from.
_LOOK_BACK = 24


class Kind(enum.Enum):
    """A branch is a jump that may not be taken. A trap, like a jump, is never followed by the next instruction."""

    PLAIN = enum.auto()
    PADDING = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()
    UNPROBEABLE_RETURN = enum.auto()


class Pointer(enum.Enum):
    """Where the target of an indirect jump comes from: a switch's table, memory, or the function's own arguments."""

    TABLE = enum.auto()
    MEMORY = enum.auto()
    ARGUMENT = enum.auto()


class Instruction(NamedTuple):
    address: int
    size: int
    mnemonic: str
    operands: str

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def target(self) -> int | None:
        """Where a direct call, jump or branch leads."""
        last = self.operands.rpartition(" ")[2].removeprefix("#")
        return int(last, 0) if last[:1].isdigit() and not last.endswith("]") else None


class Machine:
    """One instruction set."""

    _decoder: capstone.Cs
    _kinds: dict[str, Kind]
    _branches: tuple[str, ...]

    def decode(self, code: bytes, address: int) -> list[Instruction]:
        """The instructions up to the first that is not known. A prefix such as `bnd` is dropped."""
        return [
            Instruction(at, size, mnemonic.rpartition(" ")[2], operands)
            for at, size, mnemonic, operands in self._decoder.disasm_lite(code, address)
        ]

    def kind(self, instruction: Instruction) -> Kind:
        other = Kind.BRANCH if instruction.mnemonic.startswith(self._branches) else Kind.PLAIN
        return self._kinds.get(instruction.mnemonic, other)

    def _last_write(self, register: str, before: Sequence[Instruction]) -> Instruction | None:
        writes = (each for each in reversed(before[-_LOOK_BACK:]) if each.operands.partition(",")[0] == register)
        reads_only = ("cmp", "test", "push", "st", "cb", "tb", "tst")
        return next((each for each in writes if not each.mnemonic.startswith(reads_only)), None)

    def pointer(self, jump: Instruction, before: Sequence[Instruction]) -> Pointer:
        """Where an indirect jump gets its target from, as far as the instructions before it show.

        If a tail call is mistaken for a switch's table, the calls that leave by it are booked as lost.
        """
        source = jump.operands
        while "[" not in source:
            write = self._last_write(source, before)
            if write is None:
                return Pointer.ARGUMENT
            if write.mnemonic in ("add", "lea"):
                return Pointer.TABLE
            source, before = write.operands.partition(", ")[2], before[: before.index(write)]
            if write.mnemonic != "mov" and "[" not in source:
                return Pointer.MEMORY
        return Pointer.TABLE if "*8" in source or "lsl #3" in source else Pointer.MEMORY

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        """The fixed address from which the last of these, a call or a jump, takes its target."""
        raise NotImplementedError

    def switches_stack(self, instruction: Instruction) -> bool:
        """Whether it loads the stack pointer from memory, or from an argument."""
        raise NotImplementedError

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        """Whether it reads the limit of a goroutine's stack."""
        raise NotImplementedError


class _X86(Machine):
    _decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    _kinds = {"call": Kind.CALL, "jmp": Kind.JUMP, "ret": Kind.RETURN, "nop": Kind.PADDING}  # noqa: RUF012
    _kinds |= dict.fromkeys(("ud2", "hlt", "int3"), Kind.TRAP)
    _branches = ("j", "loop", "xbegin")

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        found = re.fullmatch(r"qword ptr \[rip ([+-]) (\w+)\]", instructions[-1].operands)
        return instructions[-1].end + int(found[1] + found[2], 0) if found else None

    def switches_stack(self, instruction: Instruction) -> bool:
        is_move = instruction.mnemonic in ("mov", "xchg")
        return is_move and bool(re.fullmatch(r"rsp, (r[sd]i|qword ptr \[(?!rbp).*)", instruction.operands))

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        pattern = r"(rsp|r12), qword ptr \[(r14|rcx) \+ 0x1[08]\]"
        return instruction.mnemonic == "cmp" and bool(re.fullmatch(pattern, instruction.operands))


class _Arm(Machine):
    _decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    _kinds = {"bl": Kind.CALL, "blr": Kind.CALL, "b": Kind.JUMP, "br": Kind.JUMP, "ret": Kind.RETURN}  # noqa: RUF012
    _kinds |= {"nop": Kind.PADDING, "brk": Kind.TRAP, "udf": Kind.TRAP}
    _kinds |= dict.fromkeys(("retaa", "retab"), Kind.UNPROBEABLE_RETURN)
    _branches = ("b.", "cbz", "cbnz", "tbz", "tbnz")
    # Capstone 4 does not know these two.
    _AUTHENTICATED_RETURNS = (bytes.fromhex("ff0b5fd6"), bytes.fromhex("ff0f5fd6"))

    def decode(self, code: bytes, address: int) -> list[Instruction]:
        """All have four bytes, so one that is not known, or a constant among them, hides none of the others."""
        found: list[Instruction] = []
        while (position := 4 * len(found)) + 4 <= len(code):
            mnemonic = "retaa" if code[position : position + 4] in self._AUTHENTICATED_RETURNS else "udf"
            found += super().decode(code[position:], address + position) or [
                Instruction(address + position, 4, mnemonic, "")
            ]
        return found

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        load = self._last_write(instructions[-1].operands, instructions[:-1])
        found = load and load.mnemonic == "ldr" and re.fullmatch(r"\w+, \[(\w+)(?:, #(\w+))?\]", load.operands)
        if not (load and found):
            return None
        page = self._last_write(found[1], instructions[: instructions.index(load)])
        return page.target + int(found[2] or "0", 0) if page and page.mnemonic == "adrp" and page.target else None

    def switches_stack(self, instruction: Instruction) -> bool:
        return instruction.mnemonic == "mov" and bool(re.fullmatch(r"sp, x1?\d", instruction.operands))

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        return instruction.mnemonic == "ldr" and bool(re.fullmatch(r"x(1|16), \[x28, #0x1[08]\]", instruction.operands))


MACHINES: dict[str, Machine] = {"x86_64": _X86(), "aarch64": _Arm()}
