"""argv(): a program's arguments, joined by spaces."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.string import ANY_STRING, LONG_STRING_ROOM, STRING_TYPE, Text
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import Int, Pointer, Struct, pointed_to
from perfbpfd.probes.language.values import Value


def _text_of(value: Value) -> nodes.ArgumentsText:
    target = pointed_to(value.type)
    if isinstance(target, Struct) and target.name == "task_struct":
        memory = member(value, "mm")
        return nodes.ArgumentsText(member(memory, "arg_start").word, member(memory, "arg_end").word)
    is_vector = isinstance(value.type, Pointer) and isinstance(target, Pointer)
    if value.is_number and (is_vector or (isinstance(value.type, Int) and value.type.size == WORD)):
        return nodes.ArgumentsText(value.word)
    raise mismatch(f"argv() needs a vector of strings or a task, and this is {value.type.spelling}")


def _capture(types: Types, value: Value) -> Value:
    return Value(STRING_TYPE, nodes.LoadString(0, _text_of(value)))


DECODERS = [Decoder("argv", Text(), _capture, reads_memory=True, least_room=LONG_STRING_ROOM, any_result=ANY_STRING)]
