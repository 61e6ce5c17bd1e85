"""The JVM's interpreter, which it generates at its start as many small pieces, and the frames that this makes."""

from __future__ import annotations

import bisect

from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Structs

# In an interpreted frame on x86-64, from its frame pointer. The last is the end of the part that all frames have.
CALLERS_STACK_POINTER, METHOD, BYTECODE, END_OF_FIXED_PART = (-words * WORD for words in (1, 3, 8, 9))
_MOST_PIECES = 1024


class Interpreter:
    """Making one raises Unreadable."""

    def __init__(self, structs: Structs) -> None:
        queue = structs.read("AbstractInterpreter::_code")
        start = structs.read("StubQueue::_stub_buffer", queue)
        self.addresses = range(start, start + structs.read("StubQueue::_queue_end", queue))
        self._code = structs.memory.read(start, len(self.addresses))
        self._starts: list[int] = []
        # The starts of the pieces through which a method is entered.
        self._entries: set[int] = set()
        position = 0
        while 0 <= position < len(self._code) and len(self._starts) < _MOST_PIECES:
            head = self._code[position : position + structs.sizes["InterpreterCodelet"]]
            description = structs.within(head, "InterpreterCodelet::_description")
            if description and structs.memory.text(description).startswith("method entry point"):
                self._entries.add(position)
            self._starts.append(position)
            position += structs.within(head, "InterpreterCodelet::_size")

    def around(self, address: int) -> tuple[bytes, bytes, bool]:
        """The code of a piece before an address and from there on, and whether a method is entered through it."""
        position = address - self.addresses.start
        count = bisect.bisect(self._starts, position)
        start, end = self._starts[count - 1], (*self._starts, len(self._code))[count]
        return self._code[start:position], self._code[position:end], start in self._entries
