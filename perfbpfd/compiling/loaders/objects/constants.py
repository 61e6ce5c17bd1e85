"""`constants`: values for an object's read-only variables, checked against their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from perfbpfd.base.errors import ProbeError, mismatch, suggest
from perfbpfd.base.quantities import integer
from perfbpfd.compiling.loaders.layouts import Field
from perfbpfd.compiling.loaders.objects.relocated import RelocatedMap
from perfbpfd.host.btf import Btf
from perfbpfd.probes.config.spec import ObjectConstant
from perfbpfd.probes.language.types import Array, Int, Pointer, Type, is_signed

_BOOLEANS = {"false": 0, "true": 1}
_HOW_TO_DECLARE = "declare it as `const volatile`"


def _number(text: str, type_: Int | Pointer) -> bytes:
    is_boolean = not {"bool", "_Bool"}.isdisjoint(type_.spelling.split())
    words = _BOOLEANS if is_boolean else dict(type_.enumerators) if isinstance(type_, Int) else {}
    bits = 1 if is_boolean else 8 * type_.size
    lowest = -(1 << bits - 1) if is_signed(type_) and not is_boolean else 0
    highest = lowest + (1 << bits) - 1
    number = words.get(text.lower() if is_boolean else text, integer(text))
    if number is None or not lowest <= number <= highest:
        hint = suggest(text, words) or f"give a whole number from {lowest:,} to {highest:,}"
        raise mismatch(f'"{text:.60}" is no {type_.spelling}', hint)
    return number.to_bytes(type_.size, "little", signed=lowest < 0)


def _encoded(value: str | tuple[str, ...], type_: Type) -> bytes:
    """A value as a variable of this type holds it."""
    if isinstance(type_, Int | Pointer) and isinstance(value, str):
        return _number(value, type_)
    if Field("", type_, 0).is_text and isinstance(value, str):
        if len(value.encode()) >= type_.size:
            raise mismatch(f'"{value:.60}" does not fit a {type_.spelling}', f"keep it to {type_.size - 1} bytes")
        return value.encode().ljust(type_.size, b"\0")
    if isinstance(type_, Array) and isinstance(value, tuple):
        if len(value) > type_.length:
            raise mismatch(f"{len(value)} items do not fit a {type_.spelling}")
        return b"".join(_encoded(item, type_.element) for item in value).ljust(type_.size, b"\0")
    given = "a single value" if isinstance(value, str) else "a list"
    raise mismatch(f"a {type_.spelling} cannot be set to {given}", "set numbers, strings and arrays of them")


def contents_with(constants: Sequence[ObjectConstant], maps: Sequence[RelocatedMap], btf: Btf) -> Mapping[str, bytes]:
    """By its name, what each section of global variables begins with. Raises ProbeError."""
    sections = [each for each in maps if each.section]
    contents = {each.section: bytearray(each.content) for each in sections}
    variables = {variable.name: (each, variable) for each in sections for variable in btf.variables(each.section)}
    read_only = [name for name, (holder, _) in variables.items() if holder.section.startswith(".rodata")]
    for constant in constants:
        try:
            if constant.name not in variables:
                hint = suggest(constant.name, read_only) or _HOW_TO_DECLARE
                raise mismatch("the object has no such variable", hint)
            holder, variable = variables[constant.name]
            if constant.name not in read_only:
                raise mismatch("that variable is not read-only", _HOW_TO_DECLARE)
            if not variable.is_volatile:
                raise mismatch("it is not volatile, so the compiler has put its value into the code", _HOW_TO_DECLARE)
            encoded = _encoded(constant.value, variable.type)
        except ProbeError as error:
            message = f"cannot set the constant {constant.name}: {error.message}"
            raise mismatch(message, *error.hints).at(constant.place) from None
        content = contents[holder.section] = contents[holder.section].ljust(holder.spec.value_size, b"\0")
        content[variable.offset : variable.offset + len(encoded)] = encoded
    return {section: bytes(content) for section, content in contents.items()}
