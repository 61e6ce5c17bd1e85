"""The arguments of a USDT probe, which its note gives in the assembler's notation."""

from __future__ import annotations

import re
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import integer
from perfbpfd.host.elf.answers import UsdtNote
from perfbpfd.host.elf.client import Binary
from perfbpfd.kernel.registers import Registers, whole_register
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, load, member, typed
from perfbpfd.probes.language.nodes import Literal, Operation, Operator, Word, plus
from perfbpfd.probes.language.types import BUILTIN_INTS, Int
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import ArgumentPlace
from perfbpfd.probes.sources.calls import register
from perfbpfd.probes.sources.terms import TERMS

# %fs:DISPLACEMENT(BASE,INDEX,SCALE), of which any part may be missing.
_X86_MEMORY = re.compile(r"(%fs:)?([^%(]*)(?:\((%\w+)?(?:,(%\w+)(?:,(\d))?)?\))?")
# [BASE], [BASE, DISPLACEMENT] and [BASE, INDEX, EXTENSION SHIFT]
_ARM_MEMORY = re.compile(r"\[(\w+)(?:, *#?([^,\]]+)(?:, *(lsl|[su]xt[wx])(?: +#?(\d))?)?)?\]")
# The low 12 bits of a symbol's address, or of its distance from the thread pointer.
_ARM_LOW_BITS = re.compile(r":(?:tprel_)?lo12(?:_nc)?:(.+)")
_LOW_12_BITS = 0xFFF
_ZERO_REGISTERS = ("xzr", "wzr")
_SECOND_BYTES = ("ah", "bh", "ch", "dh")


def split_arguments(text: str) -> list[str]:
    """A note's arguments. Spaces part them, except inside square brackets."""
    return re.findall(r"(?:\[[^]]*\]|\S)+", text)


def type_name(text: str) -> str:
    """An argument's type, such as `s32`, or `f64` for a floating-point number."""
    found = re.match(r"(-?)(\d{1,2})(f?)@", text)
    return f"{found[3] or ('s' if found[1] else 'u')}{8 * int(found[2])}" if found else "u64"


def is_in_memory(text: str) -> bool:
    """Whether an argument is neither a register nor a constant."""
    return not re.fullmatch(r"(-?\w+@)?(%\w+|\$.*|#?-?\d\w*|[wx](\d+|zr)|sp)", text)


def _register_and_number(word: Word) -> tuple[int | None, int] | None:
    """The offset of the register and the number that add up to a word, if that is all that it is."""
    match word:
        case Literal(number):
            return None, number
        case nodes.ContextField(offset):
            return offset, 0
        case Operation(Operator.ADD, left, right):
            first, second = _register_and_number(left), _register_and_number(right)
            if first and second and second[0] is None:
                return first[0], first[1] + second[1]
    return None


def place_of(argument: Value, signature: str) -> ArgumentPlace:
    """An argument in the few forms that libbpf's code for USDT can read. Raises ProbeError for any other."""
    word = argument.word
    if isinstance(word, nodes.FailUnlessZero):
        word = word.value
    if isinstance(word, nodes.Narrow):
        word = word.operand
    parts = _register_and_number(word.address if isinstance(word, nodes.Load) else word)
    if parts:
        place = ArgumentPlace(argument.type.size, argument.signed, *parts, is_in_memory=isinstance(word, nodes.Load))
        if (place.register is not None) if place.is_in_memory else (place.register is None or not place.number):
            return place
    raise mismatch(f"an object cannot read all the arguments of {signature}", "use a `usdt` probe, which can")


def _added(left: Word, right: Word) -> Word:
    return Operation(Operator.ADD, left, right)


@frozen
class Argument:
    """One argument. Its `text` is a size in bytes, negative if it is signed, then `@` and an operand."""

    text: str
    note: UsdtNote
    binary: Binary
    registers: Registers
    # At another site of the probe it lies in memory. All sites must agree on whether it can fail.
    is_in_memory_elsewhere: bool = False

    def read(self, types: Types) -> Value:
        value = self._value(types)
        if self.is_in_memory_elsewhere and not value.node.can_fail:
            return replace(value, node=nodes.FailUnlessZero(Literal(0), value.word))
        return value

    def _value(self, types: Types) -> Value:
        operand, type_ = re.sub(r"^-?\d+f?@", "", self.text), self._type()
        if found := _ARM_MEMORY.fullmatch(operand):
            return load(self._arm_address(*found.groups()), type_)
        if "x0" in self.registers.offsets:
            constant = integer(operand.removeprefix("#"))
            return typed(self._register(operand) if constant is None else Literal(constant), type_)
        if operand.startswith("$"):
            return typed(self._sum(operand[1:]), type_)
        if found := _X86_MEMORY.fullmatch(operand):
            return load(self._x86_address(types, *found.groups()), type_)
        return typed(self._register(operand), type_)

    def _unreadable(self, why: str) -> ProbeError:
        return mismatch(f"cannot read the argument {self.text} of {self.note.provider}:{self.note.name}: {why}")

    def _type(self) -> Int:
        name = type_name(self.text)
        if name not in BUILTIN_INTS:
            raise self._unreadable(
                "it is a floating-point number" if "f" in name else "it is not of 1, 2, 4 or 8 bytes"
            )
        return BUILTIN_INTS[name]

    def _register(self, written: str) -> Word:
        written = written.lstrip("%")
        if written in _ZERO_REGISTERS:
            return Literal(0)
        name = whole_register(written)
        if name not in self.registers.offsets:
            raise self._unreadable(f"a probe does not see the register {written}")
        whole = register(self.registers, name)
        return nodes.shift_right(whole, 8) if written in _SECOND_BYTES else whole

    def _parts(self, written: str) -> tuple[int, bool]:
        """The value in the file of a sum of numbers and symbols, and whether that is an address."""
        total, is_address = 0, False
        for part in filter(None, re.split(r"\+|(?=-)", written.strip("()"))):
            number = integer(part)
            if number is None:
                name, _, relocation = part.partition("@")
                location = self.binary.location(name) if relocation.lower() in ("", "tpoff") else None
                if location is None:
                    raise self._unreadable(
                        f"the file has no one symbol {part}; if it is stripped, install its debug file"
                    )
                number, is_address = location.number, is_address or not location.is_thread_local
            total += number
        return total, is_address

    def _sum(self, written: str) -> Word:
        """The same sum as the running program has it. The probe's own address shows where the file was loaded."""
        total, is_address = self._parts(written)
        return plus(register(self.registers, "ip"), total - self.note.address) if is_address else Literal(total)

    def _x86_address(self, types: Types, segment: str, displacement: str, base: str, index: str, scale: str) -> Word:
        address = self._sum(displacement)
        if base == "%rip" and not self._parts(displacement)[1]:
            raise self._unreadable("it counts from an instruction that is not there")
        if base and base != "%rip":
            address = _added(self._register(base), address)
        if index:
            address = _added(address, Operation(Operator.MULTIPLY, self._register(index), Literal(int(scale or 1))))
        if segment:
            address = _added(address, member(member(TERMS["task"](types), "thread"), "fsbase").word)
        return address

    def _arm_address(self, base: str, second: str | None, extension: str | None, shift: str | None) -> Word:
        address = self._register(base)
        if second is None:
            return address
        if (number := integer(second)) is not None:
            return plus(address, number)
        if low_bits := _ARM_LOW_BITS.fullmatch(second):
            return plus(address, self._parts(low_bits[1])[0] & _LOW_12_BITS)
        index = self._register(second)
        if extension in ("sxtw", "uxtw"):
            index = nodes.Narrow(index, size=4, signed=extension == "sxtw")
        return _added(address, nodes.shift_left(index, int(shift or 0)))
