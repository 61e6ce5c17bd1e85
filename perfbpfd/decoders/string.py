"""str(): a NUL-terminated string in kernel or user memory."""

from __future__ import annotations

from dataclasses import dataclass

from perfbpfd.base.errors import mismatch
from perfbpfd.base.text import from_c
from perfbpfd.decoders.base import Decoder
from perfbpfd.language.code import Code
from perfbpfd.language.layout import WORD, round_up
from perfbpfd.language.types import CHAR, Array, Int, Pointer, Struct, Type, pointer_to
from perfbpfd.language.values import Names, Printer, Shown, Value, any_fault

STRING_TYPE = pointer_to(CHAR)


@dataclass(frozen=True)
class Text(Printer):
    kind = "text"

    def show(self, raw: bytes, names: Names) -> Shown:
        return from_c(raw)

    def encode(self, word: str) -> bytes:
        return word.encode(errors="replace") + b"\0"


def is_string(type_: Type) -> bool:
    item = type_.target if isinstance(type_, Pointer) else type_.element if isinstance(type_, Array) else None
    return isinstance(item, Int) and item.character


def _capture(code: Code, value: Value) -> Value:
    if value.copy:
        return value
    if isinstance(value.type, Struct) or (isinstance(value.type, Int) and value.type.size < WORD):
        raise mismatch(f"str() needs a pointer or an array, and this is {value.type.spelling}")
    # An array that is full to its end has no NUL; one of length 0 runs on past its struct.
    room = value.type.size + 1 if isinstance(value.type, Array) and value.type.length else 0

    def copy(destination: str, size: int) -> str:
        code.emit(f"ZERO({destination}, {size});")
        status = code.let(f"PEEK_STRING({destination}, {min(size, room or size)}, {value.code})")
        return any_fault(value.fault, status)

    return Value(STRING_TYPE, value.code, copy=copy, size=round_up(room, WORD))


STRING = Decoder("str", Text(), _capture)
DECODERS = [STRING]
