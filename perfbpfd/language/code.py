"""The body of one BPF program, as it is being written. The macros are in compiler/prelude.h."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from perfbpfd.base.errors import mismatch, suggest
from perfbpfd.base.quantities import U64
from perfbpfd.language.types import Array, Int, Opaque, Pointer, Struct, StructMember, Type
from perfbpfd.language.values import Value, any_fault


class Types(Protocol):
    """The kernel's types."""

    def named(self, name: str) -> Type | None: ...
    def enumerator(self, name: str) -> int | None: ...


def literal(number: int) -> str:
    return f"{number & U64:#x}ULL" if not 0 <= number < 1 << 16 else str(number)


def narrow(code: str, type_: Type) -> str:
    """Keep the bits that the type has, and extend them to 64 by its sign."""
    if isinstance(type_, Int) and type_.size < 8:
        return f"(u64)({'s' if type_.signed else 'u'}{8 * type_.size}){code}"
    return code


class Code:
    """Only numbers and names made here go into the C: never a word of the configuration."""

    def __init__(self, types: Types, machine: str) -> None:
        self.types = types
        self.machine = machine
        self.lines: list[str] = []
        # Locals that are set once, before anything else, however often they are asked for.
        self.preamble: dict[str, str] = {}
        self.uses_cgroups = False
        self._depth = 0
        self._names = 0

    def emit(self, *lines: str) -> None:
        self.lines.extend("    " * self._depth + line for line in lines)

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.emit(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    def name(self, stem: str = "v") -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def let(self, expression: str) -> str:
        name = self.name()
        self.emit(f"u64 {name} = {expression};")
        return name

    def once(self, name: str, expression: str) -> str:
        self.preamble[name] = expression
        return name

    def context(self, offset: int, type_: Type, width: int = 8) -> Value:
        """A number or pointer that the hook hands to the program."""
        return Value(type_, self.let(narrow(f"*(volatile u{8 * width} *)(ctx + {offset})", type_)))

    def context_address(self) -> str:
        """The context's address as a plain number, on which the verifier allows any arithmetic."""
        return self.once("ctx_address", "PLAIN(ctx)")

    def load(self, address: str, type_: Type, fault: str = "") -> Value:
        """What lies at an address, in kernel or user memory."""
        if isinstance(type_, Array | Struct):
            return Value(type_, self.let(address), fault)
        if isinstance(type_, Opaque) or type_.size > 8:
            raise mismatch(f"a value of type {type_.spelling} cannot be read", "cast it, as in .as(u32)")
        status = self.let(f"PEEK(&word, {type_.size}, {address})")
        unsigned = narrow("word", Int(type_.size, False, ""))
        value = self.let(narrow("word", type_) if isinstance(type_, Int) and type_.signed else unsigned)
        return Value(type_, value, any_fault(fault, status))

    def member(self, base: Value, name: str) -> Value:
        """A member of a struct, or of the struct that a pointer leads to."""
        holder = base.type.target if isinstance(base.type, Pointer) else base.type
        if not isinstance(holder, Struct):
            raise mismatch(
                f'a value of type {base.type.spelling} has no field "{name}"',
                "if it points to a struct, say which: .as(STRUCT)",
            )
        member = holder.member(name)
        if member is None:
            names = (member.name for member in holder.members())
            raise mismatch(f'{holder.spelling} has no field "{name}"', suggest(name, names))
        if member.bits:
            return self._bit_field(base, member)
        return self.load(f"{base.code} + {member.bit_offset // 8}", member.type, base.fault)

    def _bit_field(self, base: Value, member: StructMember) -> Value:
        first, shift = divmod(member.bit_offset, 8)
        size = (shift + member.bits + 7) // 8
        if size > 8:
            raise mismatch(f"the bit field {member.name} spans more than 8 bytes")
        status = self.let(f"PEEK(&word, {size}, {base.code} + {first})")
        value = Value(member.type, "", any_fault(base.fault, status))
        top = f"({'s64' if value.signed else 'u64'})(word << {64 - shift - member.bits})"
        return replace(value, code=self.let(f"{top} >> {64 - member.bits}"))

    def struct(self, name: str) -> Struct:
        found = self.types.named(f"struct {name}")
        if not isinstance(found, Struct):
            raise mismatch(
                f"this kernel does not describe struct {name}",
                "fields need a kernel with BTF (CONFIG_DEBUG_INFO_BTF); arg0 to arg5 work without",
            )
        return found

    def offset(self, struct: str, *names: str) -> int:
        """Where the first of these members that exists lies, in bytes."""
        holder = self.struct(struct)
        for name in names:
            if member := holder.member(name):
                return member.bit_offset // 8
        raise mismatch(f'{holder.spelling} has no field "{names[0]}" on this kernel')


# How a site reads one of its arguments.
Operand = Callable[[Code], Value]
