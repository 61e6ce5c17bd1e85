"""str(): a string in kernel or user memory."""

from __future__ import annotations

import codecs

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import from_c
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language.access import Types, in_pieces, need_number
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.nodes import CountedText, InVector, Literal, LoadString, StringInVector, Word
from perfbpfd.probes.language.types import (
    CHAR,
    UINT64,
    Array,
    Int,
    Piece,
    Pointer,
    Struct,
    StructInPieces,
    Type,
    pointed_to,
    pointer_to,
)
from perfbpfd.probes.language.values import Names, Printer, Shown, Value

STRING_TYPE = pointer_to(CHAR)
# What a program puts in the place of the NUL of a string that goes on past its room.
CUT = 1
# The room for a string that is usually long, even where other labels get less.
LONG_STRING_ROOM = 256


@frozen
class Text(Printer):
    kind = "text"

    def show(self, raw: bytes, names: Names) -> Shown:
        return from_c(raw)

    def encode(self, word: str) -> bytes:
        return word.encode(errors="replace") + b"\0"


@frozen
class UpperCaseText(Text):
    """A word that programs put into upper case. So a constant matches it in any case."""

    kind = "upper_case_text"

    def encode(self, word: str) -> bytes:
        return super().encode(word).upper()


@frozen
class MarkedText(Text):
    """Prints a string that may have the mark of a cut, which becomes an ellipsis after its last whole character."""

    kind = "marked_text"

    def show(self, raw: bytes, names: Names) -> Shown:
        if raw[-1] != CUT:
            return from_c(raw)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(raw[:-1])
        split_character, _ = decoder.getstate()
        return from_c(raw[:-1].removesuffix(split_character)) + "…"


def is_string(type_: Type) -> bool:
    """Whether it is a pointer to characters, an array of them, or a language's own string or a pointer to that."""
    match type_:
        case Pointer(target=Int(character=True)) | Array(element=Int(character=True)):
            return True
    return _text_in(type_) is not None


def _text_in(type_: Type) -> tuple[int, int] | None:
    struct = type_.struct if isinstance(type_, StructInPieces) else pointed_to(type_)
    return struct.text if isinstance(struct, Struct) else None


def _with_own_length(value: Value, offsets: tuple[int, int]) -> Value:
    type_ = value.type
    pieces = type_.pieces if isinstance(type_, StructInPieces) else [Piece(0, max(offsets) + WORD, value.word, True)]
    address, length = (in_pieces(pieces, UINT64, offset) for offset in offsets)
    if address is None or length is None:
        raise mismatch(f"the text or the length of this {type_.spelling} is optimised out")
    return counted_string(address, length)


def _capture(types: Types, value: Value) -> Value:
    if value.is_bytes:
        return value
    type_ = value.type
    if offsets := _text_in(type_):
        return _with_own_length(value, offsets)
    if isinstance(type_, Struct | StructInPieces) or (isinstance(type_, Int) and type_.size < WORD):
        raise mismatch(f"str() needs a pointer or an array, and this is {type_.spelling}")
    if isinstance(type_, Array) and type_.length:
        # An array that is full to its end has no NUL, so the copy needs a byte more.
        return Value(STRING_TYPE, LoadString(round_up(type_.size + 1, WORD), value.word, longest=type_.size))
    if isinstance(value.word, InVector):
        return Value(STRING_TYPE, LoadString(0, StringInVector(value.word.vector, value.word.position)))
    return Value(STRING_TYPE, LoadString(0, value.word))


def counted_string(address: Value, length: Value) -> Value:
    """`str(ADDRESS, LENGTH)`: a string that need not end in a NUL."""
    if (
        address.is_bytes
        or isinstance(address.type, StructInPieces)
        or (isinstance(address.type, Int) and address.type.size < WORD)
    ):
        raise mismatch(f"str() needs a pointer or an array, and this is {address.type.spelling}")
    text = CountedText(address.word, need_number(length, "a string's length").word)
    return Value(STRING_TYPE, LoadString(0, text), Text())


def address_to_fold(types: Types, value: Value, use: str) -> Word:
    """The address of a string that a routine is to work on. `use` names what needs that, for errors."""
    is_short_number = isinstance(value.type, Int) and value.type.size < WORD
    node = value.node if is_short_number else _capture(types, value).node
    if not isinstance(node, LoadString):
        raise mismatch(f"{use} needs a string in memory, and this is {value.type.spelling}", "use `map` for that")
    if types.enumerator("BPF_FUNC_loop") is None:
        raise ProbeError(Reason.UNSUPPORTED, f"{use} needs bpf_loop, which this kernel lacks", "it takes Linux 5.17")
    return node.address if node.longest is None else CountedText(node.address, Literal(node.longest))


ANY_STRING = Value(STRING_TYPE, LoadString(0, Literal(0)))
STRING = Decoder("str", Text(), _capture, any_result=ANY_STRING)
DECODERS = [STRING]
