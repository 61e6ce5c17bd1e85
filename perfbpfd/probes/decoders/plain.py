"""How a value prints when no decoder is named: by its type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.probes.decoders.string import STRING, is_string
from perfbpfd.probes.language.access import Types
from perfbpfd.probes.language.types import Array, Int, Pointer, Struct, StructInPieces, Variable
from perfbpfd.probes.language.values import Names, Printer, Shown, Value

# The share of an enum's names that must have a prefix for it to be left out.
_LEAST_SHARE_WITH_PREFIX = 0.75


@frozen
class Number(Printer):
    kind = "number"
    is_plain_number = True

    signed: bool = True

    def show(self, raw: int, names: Names) -> Shown:
        return signed(raw) if self.signed else raw


@frozen
class ProcessId(Number):
    kind = "process_id"

    def is_gone(self, raw: int, names: Names) -> bool:
        return not names.has_task(raw)


@frozen
class Address(Printer):
    kind = "address"

    def show(self, raw: int, names: Names) -> Shown:
        return hex(raw)


@frozen
class Named(Printer):
    """Numbers with names. An unknown one prints as a number."""

    kind = "named"
    table: tuple[tuple[str, int], ...]

    def show(self, raw: int, names: Names) -> Shown:
        number = signed(raw)
        return next((name for name, value in self.table if value in (number, raw)), str(number))

    def constants(self) -> Iterable[tuple[str, int]]:
        return self.table


def _common_prefix(names: list[str]) -> str:
    """The longest prefix, up to an underscore, that most of the names have. The name in the middle is the model."""
    model = names[len(names) // 2] if names else ""
    longest = ""
    for position, character in enumerate(model):
        if character == "_":
            prefix = model[: position + 1]
            sharing = sum(name.startswith(prefix) for name in names)
            if sharing > 1 and sharing >= _LEAST_SHARE_WITH_PREFIX * len(names):
                longest = prefix
    return longest


def enum_printer(enumerators: tuple[tuple[str, int], ...]) -> Named:
    """A printer of an enum's names without the prefix that most of them share. Filters take a name either way."""
    prefix = _common_prefix([name for name, _ in enumerators])
    short = [(name.removeprefix(prefix), value) for name, value in enumerators]
    return Named((*short, *enumerators))


def by_type(types: Types, value: Value) -> Value:
    """The value with a printer: the one that it has, or else the one for its type."""
    type_ = value.type
    if value.printer:
        return value
    if is_string(type_):
        return STRING.apply(types, value)
    if isinstance(type_, Pointer):
        return replace(value, printer=Address())
    if isinstance(type_, Int) and type_.enumerators:
        return replace(value, printer=enum_printer(type_.enumerators))
    if isinstance(type_, Int):
        # Narrower unsigned numbers fit the signed range, so sites whose types differ can still agree.
        return replace(value, printer=Number(type_.signed or type_.size < 8))
    if isinstance(type_, Variable):
        raise mismatch(f"{type_.spelling} has no type", "give it one, as in .as(int) or .as(u64), or use str()")
    struct = type_.struct if isinstance(type_, StructInPieces) else type_
    fields = ", ".join(member.name for member in struct.members()) if isinstance(struct, Struct) else ""
    of_array = "pick an element, as in [0], or use str() or inet()" if isinstance(type_, Array) else ""
    raise mismatch(
        f"a value of type {type_.spelling} is neither a number nor a string",
        f"pick a field: {fields:.300}" if fields else of_array,
    )
