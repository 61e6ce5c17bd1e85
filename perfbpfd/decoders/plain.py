"""How a value prints when no decoder is named: by its type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from perfbpfd.base.errors import mismatch
from perfbpfd.base.quantities import signed
from perfbpfd.decoders.string import STRING, is_string
from perfbpfd.language.code import Code
from perfbpfd.language.types import Int, Pointer, Struct
from perfbpfd.language.values import Names, Printer, Shown, Value


@dataclass(frozen=True)
class Number(Printer):
    kind = "number"
    is_plain_number = True

    signed: bool = True

    def show(self, raw: int, names: Names) -> Shown:
        return signed(raw) if self.signed else raw


@dataclass(frozen=True)
class ProcessId(Number):
    kind = "process_id"

    def is_gone(self, raw: int, names: Names) -> bool:
        return not names.has_task(raw)


@dataclass(frozen=True)
class Address(Printer):
    kind = "address"

    def show(self, raw: int, names: Names) -> Shown:
        return hex(raw)


@dataclass(frozen=True)
class Named(Printer):
    """Numbers with names. An unknown one prints as a number."""

    kind = "named"
    table: tuple[tuple[str, int], ...]

    def show(self, raw: int, names: Names) -> Shown:
        number = signed(raw)
        return next((name for name, value in self.table if value == number), str(number))

    def constants(self) -> Iterable[tuple[str, int]]:
        return self.table


def enum_printer(enumerators: tuple[tuple[str, int], ...]) -> Named:
    """Prints without the prefix that most names share. Filters take a name with it or without."""
    names = [name for name, _ in enumerators]
    prefix = ""
    for name in names[len(names) // 2 :][:1]:
        for end in (n + 1 for n, char in enumerate(name) if char == "_"):
            sharing = sum(other.startswith(name[:end]) for other in names)
            if sharing > 1 and sharing >= 0.75 * len(names):
                prefix = name[:end]
    short = [(name.removeprefix(prefix), value) for name, value in enumerators]
    return Named((*short, *enumerators))


def by_type(code: Code, value: Value) -> Value:
    """The value, ready to be captured and printed."""
    type_ = value.type
    if value.printer:
        return value
    if is_string(type_):
        return STRING.apply(code, value)
    if isinstance(type_, Pointer):
        return replace(value, printer=Address())
    if isinstance(type_, Int) and type_.enumerators:
        return replace(value, printer=enum_printer(type_.enumerators))
    if isinstance(type_, Int):
        # Narrower unsigned numbers fit the signed range, so sites whose types differ can still agree.
        return replace(value, printer=Number(type_.signed or type_.size < 8))
    fields = ", ".join(member.name for member in type_.members()) if isinstance(type_, Struct) else ""
    raise mismatch(
        f"a value of type {type_.spelling} is neither a number nor a string",
        f"pick a field: {fields:.300}" if fields else "pick an element, as in [0], or use str() or inet()",
    )
