"""C types, as BTF and tracepoint formats describe them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Int:
    size: int
    signed: bool
    spelling: str
    enumerators: tuple[tuple[str, int], ...] = ()
    character: bool = False


@dataclass(frozen=True)
class Pointer:
    target: Type
    spelling: str
    size: int = 8


@dataclass(frozen=True)
class Array:
    element: Type
    length: int
    spelling: str

    @property
    def size(self) -> int:
        return self.element.size * self.length


@dataclass(frozen=True)
class StructMember:
    name: str
    type: Type
    bit_offset: int
    bits: int = 0


@dataclass(frozen=True)
class Struct:
    """A struct or union. Members load on demand, since types refer to each other in circles."""

    name: str
    size: int
    spelling: str
    load: Callable[[], list[StructMember]] = field(repr=False, compare=False)

    def members(self) -> Iterator[StructMember]:
        """Named members, with those of anonymous structs and unions among them."""
        for member in self.load():
            if member.name:
                yield member
            elif isinstance(member.type, Struct):
                for inner in member.type.members():
                    yield replace(inner, bit_offset=member.bit_offset + inner.bit_offset)

    def member(self, name: str) -> StructMember | None:
        return next((member for member in self.members() if member.name == name), None)


@dataclass(frozen=True)
class Opaque:
    """void, a function, a float: nothing that can be read."""

    spelling: str
    size: int = 0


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

_WIDTHS = {"short": 2, "int": 4, "long": 8, "long long": 8}
BUILTIN_INTS: dict[str, Int] = {
    name: Int(size, signed, name, character=name.endswith("char"))
    for name, size, signed in (
        *((f"{prefix}u{8 * size}", size, False) for size in (1, 2, 4, 8) for prefix in ("", "__")),
        *((f"{prefix}s{8 * size}", size, True) for size in (1, 2, 4, 8) for prefix in ("", "__")),
        *((name, size, True) for name, size in _WIDTHS.items()),
        *((f"unsigned {name}", size, False) for name, size in _WIDTHS.items()),
        ("char", 1, True),
        ("unsigned char", 1, False),
        ("unsigned", 4, False),
        ("bool", 1, False),
        ("size_t", 8, False),
        ("ssize_t", 8, True),
        ("pid_t", 4, True),
    )
}


def pointer_to(target: Type) -> Pointer:
    return Pointer(target, declare(target, "*"))


def declare(type_: Type, name: str) -> str:
    return type_.spelling + ("" if type_.spelling.endswith("*") else " ") + name


@dataclass(frozen=True)
class Signature:
    name: str
    result: Type
    parameters: tuple[tuple[str, Type], ...]

    def __str__(self) -> str:
        parameters = ", ".join(declare(type_, name) for name, type_ in self.parameters)
        return f"{declare(self.result, self.name)}({parameters or 'void'})"
