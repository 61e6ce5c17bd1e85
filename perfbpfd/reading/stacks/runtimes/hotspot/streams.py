"""HotSpot's compressed tables: of the lines of a method, and of the methods that compiled code is in."""

from __future__ import annotations

_MOST_BYTES_PER_NUMBER, _BITS_PER_BYTE = 5, 6
# A byte below this ends a number.
_HIGH_BYTES = 192
# From this version on, no byte of a number is 0: each is one more.
_EXCLUDES_ZERO = 20
_END_OF_LINES, _LONG_STEP, _LINE_BITS = 0, 0xFF, 3


class Stream:
    """Numbers of one to five bytes each. Reading past the end raises IndexError."""

    def __init__(self, content: bytes, version: int, position: int = 0) -> None:
        self._content = content
        self._position = position
        self._least_byte = int(version >= _EXCLUDES_ZERO)

    def byte(self) -> int:
        self._position += 1
        return self._content[self._position - 1]

    def number(self) -> int:
        number = 0
        for position in range(_MOST_BYTES_PER_NUMBER):
            byte = self.byte()
            number += (byte - self._least_byte) << _BITS_PER_BYTE * position
            if byte < _HIGH_BYTES:
                break
        return number

    def signed_number(self) -> int:
        number = self.number()
        return (number >> 1) ^ -(number & 1)


def line_starts(table: Stream) -> list[tuple[int, int]]:
    """The first bytecode of each line, and that line, in the order of the bytecodes."""
    starts, bytecode, line = [], 0, 0
    while (step := table.byte()) != _END_OF_LINES:
        if step == _LONG_STEP:
            bytecodes, lines = table.signed_number(), table.signed_number()
        else:
            bytecodes, lines = divmod(step, 1 << _LINE_BITS)
        bytecode, line = bytecode + bytecodes, line + lines
        starts.append((bytecode, line))
    return sorted(starts, key=lambda start: start[0])
