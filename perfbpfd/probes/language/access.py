"""Typed access to memory: fields of a hook's context, members of structs, and whatever lies at an address."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from perfbpfd.base.errors import UnknownName, mismatch, suggest
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import (
    Array,
    Int,
    Opaque,
    Piece,
    Pointer,
    Struct,
    StructInPieces,
    StructInRegister,
    StructMember,
    Type,
    in_one_register,
    is_signed,
    pointed_to,
)
from perfbpfd.probes.language.values import Value

_WORD_BITS = 8 * WORD
# The pointers that lead on from any task, by their struct and their name. The verifier too takes them for such.
_NEVER_NULL = frozenset({
    ("task_struct", "cgroups"), ("css_set", "dfl_cgrp"), ("cgroup", "kn"), ("sched_entity", "cfs_rq"),
    ("task_struct", "signal"), ("task_struct", "group_leader"),
})  # fmt: skip


class Types(Protocol):
    """The kernel's types."""

    def named(self, name: str) -> Type | None:
        """The type of this name, if the kernel describes it."""

    def enumerator(self, name: str) -> int | None:
        """The value of a constant of any of the kernel's enums."""


class TypesOfProgram(Protocol):
    """The types in a binary's debug information."""

    def named(self, name: str) -> Type | None: ...
    def of_variable(self, name: str) -> Type | None: ...


# Makes the value of a term or an argument. It is called only for those that a probe uses, and may raise ProbeError.
Operand = Callable[[Types], Value]


def _bits_of(word: nodes.Word, first: int, count: int, signed: bool) -> nodes.Word:
    return nodes.shift_right(nodes.shift_left(word, _WORD_BITS - first - count), _WORD_BITS - count, signed)


def typed(word: nodes.Word, type_: Type) -> Value:
    """A word as a value of a type: it keeps the bits that the type has, extended to 64 by the type's sign."""
    if isinstance(type_, Int) and type_.size in (1, 2, 4):
        word = nodes.Narrow(word, type_.size, type_.signed)
    elif isinstance(type_, Int) and type_.size < WORD:
        word = _bits_of(word, 0, 8 * type_.size, type_.signed)
    return Value(type_, word)


def in_context(offset: int, type_: Type, size: int = WORD) -> Value:
    """A number or a pointer that the hook hands to the program, in a field of `size` bytes."""
    return typed(nodes.ContextField(offset, size), type_)


def load(address: nodes.Word, type_: Type) -> Value:
    """What lies at an address, in kernel or user memory. An array or a struct is not read yet."""
    if isinstance(type_, Array | Struct):
        return Value(type_, address)
    if isinstance(type_, Opaque) or type_.size > WORD:
        raise mismatch(f"a value of type {type_.spelling} cannot be read", "cast it, as in .as(u32)")
    return typed(nodes.Load(address, type_.size), type_)


def refers_to_number(type_: Type) -> bool:
    return isinstance(type_, Pointer) and type_.is_reference and isinstance(type_.target, Int | Pointer)


def referred_to(value: Value) -> Value:
    """The number behind a reference. Any other value stays as it is."""
    return load(value.word, pointed_to(value.type)) if refers_to_number(value.type) else value


def in_pieces(pieces: Sequence[Piece], type_: Type, offset: int = 0) -> Value | None:
    """The value that begins at an offset in some pieces. None if they lack it."""
    inside = [replace(each, start=each.start - offset) for each in pieces]
    inside = [each for each in inside if each.start < type_.size and each.start + each.size > 0]
    whole = next((each for each in inside if each.start <= 0 and each.start + each.size >= type_.size), None)
    if whole and whole.is_in_memory:
        return load(nodes.plus(whole.word, -whole.start), type_)
    if isinstance(type_, Struct) and inside:
        return Value(StructInPieces(type_.spelling, type_.size, type_, tuple(inside)), nodes.Literal(0))
    if whole and isinstance(type_, Int | Pointer) and type_.size - whole.start <= WORD:
        return typed(nodes.shift_right(whole.word, -8 * whole.start) if whole.start else whole.word, type_)
    return None


def _member_in_pieces(holder: StructInPieces, field: StructMember) -> Value:
    if isinstance(field.type, Opaque | Array):
        raise mismatch(f"{field.name} is a {field.type.spelling} inside a register, which cannot be read")
    # A bit field lies within one number of its own type.
    first_bit = field.bit_offset % (8 * field.type.size) if field.bits else 0
    value = in_pieces(holder.pieces, field.type, (field.bit_offset - first_bit) // 8)
    if value is None or first_bit + field.bits > 8 * field.type.size:
        raise mismatch(f"the field {field.name} of {holder.spelling} is optimised out")
    return replace(value, node=_bits_of(value.word, first_bit, field.bits, value.signed)) if field.bits else value


def member(base: Value, name: str) -> Value:
    """A member of a struct, or of the struct that a pointer leads to."""
    holder = base.type.struct if isinstance(base.type, StructInRegister | StructInPieces) else pointed_to(base.type)
    if not isinstance(holder, Struct):
        raise mismatch(
            f'a value of type {base.type.spelling} has no field "{name}"',
            "if it points to a struct, say which: .as(STRUCT)",
        )
    found = holder.member(name)
    if found is None:
        names = (each.name for each in holder.members())
        raise UnknownName(name, f'{holder.spelling} has no field "{name}"', suggest(name, names))
    if isinstance(base.type, StructInPieces):
        return _member_in_pieces(base.type, found)
    if isinstance(base.type, StructInRegister):
        return _member_in_register(base.word, found)
    if found.bits:
        return _bit_field(base.word, found)
    if known := _known_member(base.word, holder, found):
        return known
    return load(nodes.plus(base.word, found.bit_offset // 8), found.type)


def _known_member(base: nodes.Word, holder: Struct, field: StructMember) -> Value | None:
    """A member that needs no check, because the verifier knows its struct. None for any other."""
    if isinstance(base, nodes.OfTask) and (of_task := _known_member(base.value, holder, field)):
        return replace(of_task, node=replace(base, value=of_task.word))
    # In a union, the verifier may take another member for the one that is meant.
    if not isinstance(base, nodes.KnownAddress) or holder.is_overlaid(field):
        return None
    address = replace(base, offset=base.offset + field.bit_offset // 8)
    if isinstance(field.type, Struct):
        return Value(field.type, address)
    if (holder.name, field.name) in _NEVER_NULL:
        return Value(field.type, nodes.KnownAddress(base.argument, (*base.hops, address.offset)))
    if isinstance(field.type, Int | Pointer) and field.type.size in (1, 2, 4, WORD):
        return typed(nodes.KnownField(address, field.type.size), field.type)
    return None


def _member_in_register(word: nodes.Word, field: StructMember) -> Value:
    type_ = in_one_register(field.type)
    if type_ is None:
        raise mismatch(f"{field.name} is a {field.type.spelling} inside a register, which cannot be read")
    return Value(type_, _bits_of(word, field.bit_offset, field.bits or 8 * type_.size, is_signed(type_)))


def _bit_field(struct_address: nodes.Word, field: StructMember) -> Value:
    first_byte, first_bit = divmod(field.bit_offset, 8)
    size = (first_bit + field.bits + 7) // 8
    if size > WORD:
        raise mismatch(f"the bit field {field.name} spans more than 8 bytes")
    loaded = nodes.Load(nodes.plus(struct_address, first_byte), size)
    return Value(field.type, _bits_of(loaded, first_bit, field.bits, is_signed(field.type)))


def struct_named(types: Types, name: str) -> Struct:
    found = types.named(f"struct {name}")
    if not isinstance(found, Struct):
        raise mismatch(
            f"this kernel does not describe struct {name}",
            "fields need a kernel with BTF (CONFIG_DEBUG_INFO_BTF); arg0 to arg5 work without",
        )
    return found


def offset_of(types: Types, struct: str, *names: str) -> int:
    """Where a member lies in a struct, in bytes. `names` are those that it has had in different kernels."""
    holder = struct_named(types, struct)
    for name in names:
        if found := holder.member(name):
            return found.bit_offset // 8
    raise mismatch(f'{holder.spelling} has no field "{names[0]}" on this kernel')


def need_number(value: Value, use: str) -> Value:
    """The value, if it is a number or a pointer. `use` names what needs it, for the error."""
    if not value.is_number:
        raise mismatch(f"{use} needs a number, and this is {value.type.spelling}")
    return value
