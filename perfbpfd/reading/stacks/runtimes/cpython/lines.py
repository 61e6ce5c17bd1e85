"""The three formats in which CPython has kept the line of each instruction.

Each function gives how far an instruction's line is from its function's first, or None if it has no line.
"""

from __future__ import annotations

from collections.abc import Iterator

_NO_LINE_IN_3_10 = -128
# The kinds of entry since 3.11. Below the first, the line stays; the next three add 0, 1 or 2 to it.
_ONE_LINE, _NO_COLUMNS, _LONG, _NO_LOCATION = 10, 13, 14, 15
_BEGINS_ENTRY = 0x80
_MORE_FOLLOWS, _BITS_PER_BYTE = 0x40, 6
_BYTES_PER_UNIT = 2


def _pairs(table: bytes) -> Iterator[tuple[int, int]]:
    return zip(table[::2], memoryview(table).cast("b")[1::2], strict=False)


def _in_3_9(table: bytes, offset: int) -> int | None:
    line = start = 0
    for length, step in _pairs(table):
        start += length
        if start > offset:
            break
        line += step
    return line


def _in_3_10(table: bytes, offset: int) -> int | None:
    line = end = 0
    for length, step in _pairs(table):
        end += length
        line += 0 if step == _NO_LINE_IN_3_10 else step
        if end > offset:
            return None if step == _NO_LINE_IN_3_10 else line
    return None


def _signed_number(table: bytes, at: int) -> int:
    number = 0
    for position, byte in enumerate(table[at : at + 6]):
        number |= byte % _MORE_FOLLOWS << _BITS_PER_BYTE * position
        if not byte & _MORE_FOLLOWS:
            break
    return -(number >> 1) if number & 1 else number >> 1


def _since_3_11(table: bytes, offset: int) -> int | None:
    line = end = 0
    for at, byte in enumerate(table):
        if byte < _BEGINS_ENTRY:
            continue
        kind, more_units = divmod(byte - _BEGINS_ENTRY, 8)
        if kind in (_NO_COLUMNS, _LONG):
            line += _signed_number(table, at + 1)
        elif _ONE_LINE <= kind < _NO_COLUMNS:
            line += kind - _ONE_LINE
        end += _BYTES_PER_UNIT * (more_units + 1)
        if end > offset:
            return None if kind == _NO_LOCATION else line
    return None


def lines_past_first(minor_version: int, table: bytes, offset: int) -> int | None:
    """For the instruction so many bytes into the bytecode."""
    return {9: _in_3_9, 10: _in_3_10}.get(minor_version, _since_3_11)(table, offset)
