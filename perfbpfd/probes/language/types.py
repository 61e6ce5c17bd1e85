"""C types, as BTF, DWARF and tracepoint formats describe them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import field, replace

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.nodes import Word


@frozen
class Int:
    """An integer, a character or an enum. `spelling`, here and in the other types, is its name in messages."""

    size: int
    signed: bool
    spelling: str
    enumerators: tuple[tuple[str, int], ...] = ()
    character: bool = False


@frozen
class Pointer:
    target: Type
    spelling: str
    size: int = 8
    # As in C++ and Rust. One to a number stands for that number.
    is_reference: bool = False


@frozen
class Array:
    """An array. One of length 0 runs on past the end of its struct."""

    element: Type
    length: int
    spelling: str

    @property
    def size(self) -> int:
        return self.element.size * self.length


@frozen
class StructMember:
    """A member of a struct. `bits` is the width of a bit field, and 0 for any other member."""

    name: str
    type: Type
    bit_offset: int
    bits: int = 0

    @property
    def span(self) -> range:
        """The bits of the struct that it takes."""
        return range(self.bit_offset, self.bit_offset + (self.bits or 8 * self.type.size))


@frozen
class Struct:
    """A struct or union. Members load on demand, since types refer to each other in circles."""

    name: str
    size: int
    spelling: str
    load: Callable[[], list[StructMember]] = field(repr=False, compare=False)
    # If it is a string, as in Go, Rust and C++: the offsets of the pointer to the text, and of its length.
    text: tuple[int, int] | None = None

    def members(self) -> Iterator[StructMember]:
        """Named members, with those of anonymous structs and unions among them."""
        for member in self.load():
            if member.name:
                yield member
            elif isinstance(member.type, Struct):
                for inner in member.type.members():
                    yield replace(inner, bit_offset=member.bit_offset + inner.bit_offset)

    def member(self, name: str) -> StructMember | None:
        return self._by_name.get(name)

    def is_overlaid(self, member: StructMember) -> bool:
        """Whether a member shares some of its bits with another, as in a union."""
        own = member.span
        return sum(other.start < own.stop and own.start < other.stop for other in self._spans) > 1

    @functools.cached_property
    def _spans(self) -> list[range]:
        return [member.span for member in self.members() if member.span]

    @functools.cached_property
    def _by_name(self) -> dict[str, StructMember]:
        """The members by name. Of several with one name, it has the first."""
        return {member.name: member for member in reversed(list(self.members()))}


@frozen
class StructInRegister(Int):
    """A struct that is passed or returned by value in one register. It is a number too, as a kuid_t is."""

    struct: Struct | None = None


@frozen
class Variable(Array):
    """A global variable, whose type nobody has told us."""


@frozen
class Opaque:
    """void, a function, a float: nothing that can be read."""

    spelling: str
    size: int = 0


@frozen
class Piece:
    """`size` bytes of a value, from its byte `start` on. The word is those bytes, or else their address."""

    start: int
    size: int
    word: Word
    is_in_memory: bool


@frozen
class StructInPieces(Opaque):
    """A struct that is passed by value in registers. It has no address, so only its fields can be read."""

    struct: Struct | None = None
    pieces: tuple[Piece, ...] = ()


Type = Int | Pointer | Array | Struct | Opaque

VOID = Opaque("void")
CHAR = Int(1, True, "char", character=True)
UINT32 = Int(4, False, "u32")
UINT64 = Int(8, False, "u64")
INT64 = Int(8, True, "s64")
# A register whose C type nobody has told us.
REGISTER = Int(8, False, "register")
RESULT_REGISTER = Int(8, True, "register")
SYSCALL_RESULT = Int(8, True, "a system call's result")


def _builtin_ints() -> Iterator[Int]:
    for size in (1, 2, 4, 8):
        for prefix in ("", "__"):
            yield Int(size, False, f"{prefix}u{8 * size}")
            yield Int(size, True, f"{prefix}s{8 * size}")
    for name, size in (("short", 2), ("int", 4), ("long", 8), ("long long", 8)):
        yield Int(size, True, name)
        yield Int(size, False, f"unsigned {name}")
    yield CHAR
    yield Int(1, False, "unsigned char", character=True)
    yield Int(4, False, "unsigned")
    yield Int(1, False, "bool")
    yield Int(8, False, "size_t")
    yield Int(8, True, "ssize_t")
    yield Int(4, True, "pid_t")


# The types that are known by name even on a kernel without BTF.
BUILTIN_INTS = {type_.spelling: type_ for type_ in _builtin_ints()}


def pointer_to(target: Type) -> Pointer:
    return Pointer(target, declare(target, "*"))


def pointed_to(type_: Type) -> Type:
    """The target of a pointer. Any other type is returned as it is."""
    return type_.target if isinstance(type_, Pointer) else type_


def is_signed(type_: Type) -> bool:
    return isinstance(type_, Int) and type_.signed


def declare(type_: Type, name: str) -> str:
    """How C declares a name of this type."""
    return type_.spelling + ("" if type_.spelling.endswith("*") else " ") + name


@frozen
class Signature:
    """A function's prototype."""

    name: str
    result: Type
    parameters: tuple[tuple[str, Type], ...]

    def __str__(self) -> str:
        parameters = ", ".join(declare(type_, name) for name, type_ in self.parameters)
        return f"{declare(self.result, self.name)}({parameters or 'void'})"


def in_one_register(type_: Type) -> Int | Pointer | None:
    """The type of an argument or a result as a register holds it, or None if it does not fit one."""
    if not 0 < type_.size <= 8:
        return None
    if isinstance(type_, Struct):
        members = list(type_.members())
        only = in_one_register(members[0].type) if len(members) == 1 else None
        return StructInRegister(type_.size, only is not None and is_signed(only), type_.spelling, struct=type_)
    return type_ if isinstance(type_, Int | Pointer) else None
