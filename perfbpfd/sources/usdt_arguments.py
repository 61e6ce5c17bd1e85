"""The arguments of a USDT probe, which its note gives in the assembler's notation."""

from __future__ import annotations

import re

from perfbpfd.base.errors import ProbeError, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import integer
from perfbpfd.host.elf import Binary, UsdtNote
from perfbpfd.kernel.registers import Registers
from perfbpfd.language.access import Types, load, typed
from perfbpfd.language.nodes import Literal, Operation, Operator, Word, plus
from perfbpfd.language.types import BUILTIN_INTS, Int
from perfbpfd.language.values import Value
from perfbpfd.sources.calls import register

# DISPLACEMENT(BASE,INDEX,SCALE) and [BASE, DISPLACEMENT]
_X86_MEMORY = re.compile(r"([^(]*)\((%\w+)(?:,(%\w+)(?:,(\d))?)?\)")
_ARM_MEMORY = re.compile(r"\[(\w+)(?:, *#?(-?\w+))?\]")
# From the assembler's name for any part of a register to the name in pt_regs.
_REGISTER_NAMES = (
    (re.compile(r"(r\d+)[dwb]?"), r"\1"),
    (re.compile(r"[wx](\d+)"), r"x\1"),
    (re.compile(r"[re]?([abcd])[xl]"), r"\1x"),
    (re.compile(r"[re]?(si|di|bp|sp|ip)l?"), r"\1"),
)


def split_arguments(text: str) -> list[str]:
    """A note's arguments. Spaces part them, except inside square brackets."""
    return re.findall(r"(?:\[[^]]*\]|\S)+", text)


@frozen
class Argument:
    """One argument. Its `text` is a size in bytes, negative if it is signed, then `@` and an operand."""

    text: str
    note: UsdtNote
    binary: Binary
    registers: Registers

    def read(self, types: Types) -> Value:
        size, _, operand = self.text.rpartition("@")
        type_ = self._type(size or "8")
        constant = integer(operand.lstrip("$#"))
        if constant is not None:
            return typed(Literal(constant), type_)
        if found := _ARM_MEMORY.fullmatch(operand):
            return load(self._address(base=found[1], displacement=found[2] or ""), type_)
        if found := _X86_MEMORY.fullmatch(operand):
            displacement, base, index, scale = found.groups()
            address = self._address(base, displacement)
            if index:
                scaled = Operation(Operator.MULTIPLY, self._register(index), Literal(int(scale or 1)))
                address = Operation(Operator.ADD, address, scaled)
            return load(address, type_)
        return typed(self._register(operand), type_)

    def _unreadable(self) -> ProbeError:
        return mismatch(f"cannot read the USDT argument {self.text}")

    def _type(self, size: str) -> Int:
        if size.removeprefix("-") not in ("1", "2", "4", "8"):
            raise self._unreadable()
        sign = "s" if size.startswith("-") else "u"
        return BUILTIN_INTS[f"{sign}{8 * abs(int(size))}"]

    def _register(self, written: str) -> Word:
        name = written.lstrip("%")
        for pattern, replacement in _REGISTER_NAMES:
            if found := pattern.fullmatch(name):
                name = found.expand(replacement)
                break
        if name not in self.registers.offsets:
            raise self._unreadable()
        return register(self.registers, name)

    def _address(self, base: str, displacement: str) -> Word:
        """A register plus a displacement, which is a sum of numbers and, beside %rip, of symbols."""
        offset = 0
        for part in re.split(r"\+|(?=-)", displacement):
            if not part:
                continue
            number = integer(part)
            if number is None and base == "%rip" and (address := self.binary.address_of(part)) is not None:
                number = address - self.note.address
            if number is None:
                raise self._unreadable()
            offset += number
        return plus(self._register(base), offset)
