"""sql(): the shape of a statement, without its literals and comments."""

from __future__ import annotations

from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.string import ANY_STRING, LONG_STRING_ROOM, STRING_TYPE, Text, address_to_fold
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types
from perfbpfd.probes.language.values import Value


def _capture(types: Types, value: Value) -> Value:
    text = nodes.SqlText(address_to_fold(types, value, "sql()"))
    return Value(STRING_TYPE, nodes.LoadString(0, text))


DECODERS = [Decoder("sql", Text(), _capture, reads_memory=True, least_room=LONG_STRING_ROOM, any_result=ANY_STRING)]
