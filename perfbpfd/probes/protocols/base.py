"""What a protocol is: the fields of its requests, and a parser that runs in the kernel.

The parser of a protocol NAME is in NAME.h. It is made of the prelude's requests/parsing.h, and has three functions:

- `NAME_look` gives a verdict on the first bytes of a call, on a connection that is not being followed.
- `NAME_read` takes one step through the stream of requests, or through that of responses.
- `NAME_close` may end a request whose response has no end but that of the connection.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.plain import Named, Number
from perfbpfd.probes.decoders.string import STRING_TYPE, UpperCaseText
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import CHAR, UINT32, UINT64, Array, Int
from perfbpfd.probes.language.values import Printer, Value


class Common(enum.IntEnum):
    """The positions of the values that every protocol has. The first three are the connection's."""

    SK = 0
    SIDE = 1
    PORT = 2
    # The key under which the request waits, and the time of its first byte.
    KEY = 3
    SINCE = 4
    # The time of the call that is being read and, if the hook is at its return, that of its entry or 0.
    TIME = 5
    ENTERED = 6
    # The process with which the connection ends unseen, or 0.
    OWNER = 7
    REQUEST_BYTES = 8
    RESPONSE_BYTES = 9
    # The address of its text.
    TEXT = 10


# How many values a request has, with those of its protocol.
VALUES = len(Common) + 5


@frozen
class Field:
    """One `args.NAME` of a protocol. It is a number, or else a short text in upper case that takes so many words."""

    name: str
    # It is known only from the response.
    is_late: bool = False
    words: int = 0
    names: tuple[tuple[str, int], ...] = ()
    # For a short text: a late field, and the text that stands for this one where that is not 0.
    unless: tuple[str, str] | None = None

    def value(self, position: int) -> Value:
        if self.words:
            words = tuple(nodes.RequestWord(position + each) for each in range(self.words))
            size = WORD * self.words
            return Value(Array(CHAR, size, f"args.{self.name}"), nodes.Joined(size, words), UpperCaseText())
        printer: Printer = Named(self.names) if self.names else Number()
        return Value(replace(UINT32, spelling=f"args.{self.name}"), nodes.RequestWord(position), printer)


@frozen
class Protocol:
    """What the compiler needs to know of a protocol: the values of its requests, and what its parser uses."""

    name: str
    fields: tuple[Field, ...]
    # The name of its one long text, which is kept only for a probe that reads it.
    text: str = ""
    # Responses come in the order of their requests. Otherwise the parser gives each request a key.
    is_in_order: bool = True
    # It also goes over UDP, and has the further names that requests/datagrams.h uses.
    has_datagrams: bool = False
    # Its parser keeps texts in the map STATEMENTS.
    has_statements: bool = False
    # Its parser repeats `NAME_scan` as the routine SCAN, for a loop that the verifier could not follow.
    has_scan: bool = False
    # In seconds, how long a request may wait unless the probe says otherwise. None is as long as its connection lasts.
    timeout: float | None = None
    # C that is generated from tables in Python, and that goes before its parser.
    definitions: str = ""

    def positions(self) -> Iterator[tuple[Field, int]]:
        """Each field, with the position of its first word among a request's values."""
        position = len(Common)
        for field in self.fields:
            yield field, position
            position += field.words or 1

    def arguments(self, late: bool) -> dict[str, Value]:
        """The values of `args`, but for the socket: those that the request tells, or else those of the response."""
        found = {field.name: field.value(position) for field, position in self.positions() if field.is_late == late}
        # A request that waits in a queue may be saved before its last byte, so only its end is sure of its size.
        is_size_late = {"response_bytes": True, "request_bytes": self.is_in_order}
        found |= {name: _common(name, UINT64) for name, is_late in is_size_late.items() if is_late == late}
        if not late:
            found["side"] = Field("side", names=(("server", 0), ("client", 1))).value(Common.SIDE)
            found["port"] = _common("port", UINT32)
        if self.text and not late:
            found[self.text] = Value(STRING_TYPE, nodes.RequestWord(Common.TEXT))
        return found

    def header(self) -> str:
        """Its parser, with the constants that this needs."""
        places = (f"{self.name}_{field.name} = {position}".upper() for field, position in self.positions())
        parser = Path(__file__).with_name(f"{self.name}.h").read_text()
        return "\n".join((f"enum {{ {', '.join(places)} }};", self.definitions, parser))


def _common(name: str, type_: Int) -> Value:
    return Value(type_, nodes.RequestWord(Common[name.upper()]), Number())
