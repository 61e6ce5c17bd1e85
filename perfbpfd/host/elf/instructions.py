"""What the instructions of each machine do to the flow of control. Capstone decodes them."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import capstone

from perfbpfd.kernel.registers import whole_register

# How many instructions before a jump through a register are searched for what it was loaded from.
_LOOK_BACK = 24
# What arm64's adrp counts in.
_PAGE = 4096
# Capstone 6 has only the first name, and its earlier releases only the second.
_CAPSTONE_ARM64 = getattr(capstone, "CS_ARCH_AARCH64", None) or capstone.CS_ARCH_ARM64


class Kind(enum.Enum):
    """A branch is a jump that may not be taken. A trap, like a jump, is never followed by the next instruction."""

    PLAIN = enum.auto()
    PADDING = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()


class Pointer(enum.Enum):
    """Where the target of an indirect jump comes from: a table of its own function's places, or anywhere else."""

    TABLE = enum.auto()
    MEMORY = enum.auto()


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

    _architecture: tuple[int, int]
    _kinds: dict[str, Kind]
    _branches: tuple[str, ...]
    # The instructions that give up a function's frame, with their operands.
    _epilogue: re.Pattern[str]
    # How a switch gets the distance to a case from its table.
    _load_from_table: re.Pattern[str]

    def __init__(self) -> None:
        self._decoder = capstone.Cs(*self._architecture)
        self._detailed_decoder = capstone.Cs(*self._architecture)
        self._detailed_decoder.detail = True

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

    def registers_used(self, code: bytes) -> tuple[set[str], set[str]] | None:
        """The registers that the instruction at the start of some code reads, and those that it changes, if known."""
        for instruction in self._detailed_decoder.disasm(code, 0, count=1):
            read, written = (
                {whole_register(instruction.reg_name(n)) for n in each} for each in instruction.regs_access()
            )
            return read, written
        return None

    def follows_epilogue(self, before: Sequence[Instruction]) -> bool:
        """Whether the straight run of instructions at the end of these gives up a frame."""
        for each in reversed(before[-_LOOK_BACK:]):
            if self.kind(each) is not Kind.PLAIN:
                break
            if self._epilogue.match(f"{each.mnemonic} {each.operands}"):
                return True
        return False

    def source_of_jump(self, jump: Instruction, before: Sequence[Instruction]) -> Pointer | int:
        """Where an indirect jump gets its target from, as far as the instructions before it show.

        A number is the address of an array, which may hold a switch's cases or pointers to functions.
        """
        source = jump.operands
        while "[" not in source:
            write = self._last_write(source, before)
            if write is None:
                return Pointer.MEMORY
            if write.mnemonic in ("add", "lea") and "rip" not in write.operands:
                recent = (f"{each.mnemonic} {each.operands}" for each in before[-_LOOK_BACK:])
                return Pointer.TABLE if any(map(self._load_from_table.match, recent)) else Pointer.MEMORY
            source, before = write.operands.partition(", ")[2], before[: before.index(write)]
            if write.mnemonic != "mov" and "[" not in source:
                return Pointer.MEMORY
        return self._array(source, before) or Pointer.MEMORY

    def _array(self, operand: str, before: Sequence[Instruction]) -> int | None:
        """The fixed address of the array of words of which an operand is an element."""
        return None

    def may_store(self, instruction: Instruction) -> bool:
        """Whether it may write to memory other than the stack."""
        raise NotImplementedError

    def branches(self, code: bytes, address: int) -> Iterator[tuple[int, int]]:
        """The place and the target of all that looks like a call or a long jump, without decoding in order."""
        raise NotImplementedError

    def loaded_addresses(self, code: bytes, address: int) -> Iterator[int]:
        """The same for the addresses that instructions work out from their own."""
        raise NotImplementedError

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        """The fixed address from which the last of these, a call or a jump, takes its target."""
        raise NotImplementedError

    def constant_loaded(self, instruction: Instruction, known: Mapping[str, int]) -> dict[str, int]:
        """The register in which it puts a fixed address, with that, or nothing. `known` has earlier such results."""
        raise NotImplementedError

    def switches_stack(self, instruction: Instruction) -> bool:
        """Whether it loads the stack pointer from memory, or from an argument."""
        raise NotImplementedError

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        """Whether it reads the limit of a goroutine's stack."""
        raise NotImplementedError


class _X86(Machine):
    _architecture = capstone.CS_ARCH_X86, capstone.CS_MODE_64
    _epilogue = re.compile(r"pop |leave|(add|lea|mov) rsp,")
    _load_from_table = re.compile(r"mov(sxd)? \w+, dword ptr \[\w+ \+ \w+\*4")
    _kinds = {"call": Kind.CALL, "jmp": Kind.JUMP, "ret": Kind.RETURN, "nop": Kind.PADDING}  # noqa: RUF012
    _kinds |= dict.fromkeys(("ud2", "hlt", "int3"), Kind.TRAP)
    _branches = ("j", "loop", "xbegin")
    # Each is followed by a distance of 32 bits.
    _LONG_BRANCH = re.compile(rb"[\xe8\xe9]|\x0f[\x80-\x8f]")
    _LOAD_OF_ADDRESS = re.compile(rb"\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]")

    def _array(self, operand: str, before: Sequence[Instruction]) -> int | None:
        if found := re.search(r"\[\w+\*8 \+ (0x\w+)\]", operand):
            return int(found[1], 0)
        found = re.search(r"\[(\w+) \+ \w+\*8\]", operand)
        load = self._last_write(found[1], before) if found else None
        distance = load and load.mnemonic == "lea" and re.search(r"\[rip ([+-]) (\w+)\]", load.operands)
        return load.end + int(distance[1] + distance[2], 0) if load and distance else None

    def may_store(self, instruction: Instruction) -> bool:
        only_reads = instruction.mnemonic in ("cmp", "test", "nop", "bt", "push") or self.kind(instruction) is Kind.JUMP
        return not only_reads and ("[" in instruction.operands.partition(",")[0] or instruction.mnemonic == "syscall")

    @staticmethod
    def _distances(pattern: re.Pattern[bytes], code: bytes, address: int) -> Iterator[tuple[int, int]]:
        for found in pattern.finditer(code):
            end = found.end() + 4
            yield address + found.start(), address + end + int.from_bytes(code[end - 4 : end], "little", signed=True)

    def branches(self, code: bytes, address: int) -> Iterator[tuple[int, int]]:
        return self._distances(self._LONG_BRANCH, code, address)

    def loaded_addresses(self, code: bytes, address: int) -> Iterator[int]:
        return (target for _, target in self._distances(self._LOAD_OF_ADDRESS, code, address))

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        found = re.fullmatch(r"qword ptr \[rip ([+-]) (\w+)\]", instructions[-1].operands)
        return instructions[-1].end + int(found[1] + found[2], 0) if found else None

    def constant_loaded(self, instruction: Instruction, known: Mapping[str, int]) -> dict[str, int]:
        text = f"{instruction.mnemonic} {instruction.operands}"
        if found := re.fullmatch(r"lea (r\w+), \[rip ([+-]) (\w+)\]", text):
            return {whole_register(found[1]): instruction.end + int(found[2] + found[3], 0)}
        found = re.fullmatch(r"mov(?:abs)? ([re][a-z]{2}), (0x\w+)", text)
        return {whole_register(found[1]): int(found[2], 0)} if found else {}

    def switches_stack(self, instruction: Instruction) -> bool:
        is_move = instruction.mnemonic in ("mov", "xchg")
        return is_move and bool(re.fullmatch(r"rsp, (r[sd]i|qword ptr \[(?!rbp).*)", instruction.operands))

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        pattern = r"(rsp|r12), qword ptr \[(r14|rcx) \+ 0x1[08]\]"
        return instruction.mnemonic == "cmp" and bool(re.fullmatch(pattern, instruction.operands))


def _words(code: bytes) -> memoryview:
    return memoryview(code)[: len(code) // 4 * 4].cast("I")


def _signed(number: int, bits: int) -> int:
    """The lowest bits of a number, of which the highest is the sign."""
    sign = 1 << (bits - 1)
    return (number & (sign - 1)) - (number & sign)


class _Arm(Machine):
    _architecture = _CAPSTONE_ARM64, capstone.CS_MODE_ARM
    _epilogue = re.compile(r"(add|mov) sp,|ld[pr] .*\[sp\], ")
    _load_from_table = re.compile(r"ldrs?[bhw]? \w+, \[\w+, [wx]")
    _kinds = {"bl": Kind.CALL, "blr": Kind.CALL, "b": Kind.JUMP, "br": Kind.JUMP, "ret": Kind.RETURN}  # noqa: RUF012
    _kinds |= {"nop": Kind.PADDING, "brk": Kind.TRAP, "udf": Kind.TRAP}
    _kinds |= dict.fromkeys(("retaa", "retab"), Kind.RETURN)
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

    def may_store(self, instruction: Instruction) -> bool:
        is_store = re.match(r"st|cas|swp|svc|ld(add|clr|eor|set|[su]m)", instruction.mnemonic)
        return bool(is_store) and "[sp" not in instruction.operands

    def branches(self, code: bytes, address: int) -> Iterator[tuple[int, int]]:
        for number, word in enumerate(_words(code)):
            if word & 0x7C000000 == 0x14000000:  # b or bl
                yield address + 4 * number, address + 4 * (number + _signed(word, 26))

    def loaded_addresses(self, code: bytes, address: int) -> Iterator[int]:
        pages: dict[int, int] = {}
        for number, word in enumerate(_words(code)):
            here, register, source = address + 4 * number, word & 31, (word >> 5) & 31
            if word & 0x1F000000 == 0x10000000:  # adr, or adrp with the top bit
                distance = 4 * _signed(word >> 5, 19) + ((word >> 29) & 3)
                if word >> 31:
                    pages[register] = (here // _PAGE + distance) * _PAGE
                else:
                    yield here + distance
            elif word & 0xFFC00000 == 0x91000000 and source in pages:  # add of a constant
                yield pages[source] + (word >> 10) % _PAGE

    def slot(self, instructions: Sequence[Instruction]) -> int | None:
        load = self._last_write(instructions[-1].operands, instructions[:-1])
        found = load and load.mnemonic == "ldr" and re.fullmatch(r"\w+, \[(\w+)(?:, #(\w+))?\]", load.operands)
        if not (load and found):
            return None
        page = self._last_write(found[1], instructions[: instructions.index(load)])
        return page.target + int(found[2] or "0", 0) if page and page.mnemonic == "adrp" and page.target else None

    def constant_loaded(self, instruction: Instruction, known: Mapping[str, int]) -> dict[str, int]:
        text = f"{instruction.mnemonic} {instruction.operands}"
        if found := re.fullmatch(r"adrp? (x\d+), #?(\w+)", text):
            return {found[1]: int(found[2], 0)}
        found = re.fullmatch(r"add (x\d+), (x\d+), #(\w+)", text)
        return {found[1]: known[found[2]] + int(found[3], 0)} if found and found[2] in known else {}

    def switches_stack(self, instruction: Instruction) -> bool:
        return instruction.mnemonic == "mov" and bool(re.fullmatch(r"sp, x1?\d", instruction.operands))

    def is_go_stack_check(self, instruction: Instruction) -> bool:
        return instruction.mnemonic == "ldr" and bool(re.fullmatch(r"x(1|16), \[x28, #0x1[08]\]", instruction.operands))


MACHINES: dict[str, Machine] = {"x86_64": _X86(), "aarch64": _Arm()}
