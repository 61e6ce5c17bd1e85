"""The types of a probed program in the language's own terms, and the values of its typed parameters."""

from __future__ import annotations

import functools

from perfbpfd.host.elf.answers import Parameter, Prototype, Slice, TypeInfo, TypeKind
from perfbpfd.host.elf.client import Binary
from perfbpfd.kernel.registers import Registers
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import (
    Array,
    Int,
    Opaque,
    Piece,
    Pointer,
    Struct,
    StructMember,
    Type,
    declare,
)
from perfbpfd.probes.sources.calls import register


class ProgramTypes:
    """The types in one binary's debug information. Its methods raise ProbeError."""

    def __init__(self, binary: Binary) -> None:
        self._binary = binary

    def of(self, info: TypeInfo) -> Type:
        if info.kind is TypeKind.INTEGER:
            return Int(info.size, info.is_signed, info.spelling, info.enumerators, info.is_character)
        if info.kind is TypeKind.POINTER and info.target:
            return Pointer(self.of(info.target), info.spelling, is_reference=info.is_reference)
        if info.kind is TypeKind.ARRAY and info.target:
            return Array(self.of(info.target), info.length, info.spelling)
        if info.kind is TypeKind.STRUCT:
            load = functools.cache(lambda: self._members(info.entry))
            return Struct(info.spelling, info.size, info.spelling, load, info.text)
        return Opaque(info.spelling, info.size)

    def _members(self, struct: int) -> list[StructMember]:
        members = self._binary.members(struct)
        return [StructMember(each.name, self.of(each.type), each.bit_offset, each.bits) for each in members]

    def named(self, name: str) -> Type | None:
        info = self._binary.type_named(name)
        return self.of(info) if info else None

    def of_variable(self, name: str) -> Type | None:
        info = self._binary.type_of_variable(name)
        return self.of(info) if info else None


def pieces_of(parameter: Parameter, registers: Registers, site_address: int) -> tuple[Piece, ...]:
    """Where a program at the site with this address in its file finds the bytes of a parameter."""

    def word(part: Slice) -> nodes.Word:
        first, *further = part.offsets
        found: nodes.Word = nodes.Literal(first)
        if part.register == Slice.LOAD_ADDRESS:
            found = nodes.plus(register(registers, "ip"), first - site_address)
        elif part.register:
            found = nodes.plus(register(registers, part.register), first)
        for offset in further:
            found = nodes.plus(nodes.Load(found, WORD), offset)
        return nodes.masked(nodes.shift_right(found, part.shift), part.mask) if part.is_cut else found

    known = (each for each in parameter.slices if each.register in ("", Slice.LOAD_ADDRESS, *registers.offsets))
    return tuple(Piece(each.start, each.size, word(each), each.is_in_memory) for each in known)


def signature(name: str, prototype: Prototype) -> str:
    """A prototype for people. That of a function of C is written as in C."""

    def declared(type_: TypeInfo, variable: str) -> str:
        return f"{variable} {type_.spelling}" if prototype.is_go else declare(Opaque(type_.spelling), variable).strip()

    parameters = ", ".join(declared(each.type, each.name) for each in prototype.parameters)
    if name.isidentifier() and len(prototype.results) == 1:
        return f"{declared(prototype.results[0], name)}({parameters or 'void'})"
    results = ", ".join(each.spelling for each in prototype.results if each.spelling != "void")
    return f"{name}{'  ' if name.endswith((')', ' const')) else ''}({parameters})" + (
        f" -> {results}" if results else ""
    )
