"""From the description of a Python function, and one of its instructions, to a frame."""

from __future__ import annotations

import re

from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.runtimes.cpython import layouts
from perfbpfd.reading.stacks.runtimes.cpython.layouts import Layout
from perfbpfd.reading.stacks.runtimes.cpython.lines import lines_past_first

_NAME_AT = WORD + layouts.CODE_BYTES
_FILE_AT = _NAME_AT + layouts.NAME_BYTES
_TABLE_AT = _FILE_AT + layouts.FILE_BYTES
# By the bytes of a character. Python has these built in, and so needs to import nothing for them.
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}
# The flags that follow the three bits of that width.
_IS_COMPACT, _IS_ASCII = 1 << 3, 1 << 4
# What an import would leave out of a path; or else all but the file and its folder.
_BEFORE_MODULE = re.compile(r"^.*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\d+t?)/|^.*/(?=[^/]+/[^/]+$)")


def _number(copy: bytes, at: int, size: int) -> int:
    return int.from_bytes(copy[at : at + size], "little")


def _text(layout: Layout, copy: bytes) -> str:
    """That of a string object, cut if the copy is. Raises ValueError if it is none, or could not be read."""
    length = _number(copy, layout.object_size, WORD)
    flags = _number(copy, layout.object_size + 2 * WORD, 4) >> layout.width_bit
    width, start = flags % _IS_COMPACT, layout.ascii_size if flags & _IS_ASCII else layout.compact_size
    if width not in _ENCODINGS or not flags & _IS_COMPACT:
        raise ValueError
    content = copy[start : start + length * width]
    text = content.decode(_ENCODINGS[width], errors="replace")
    if "\0" in text:
        raise ValueError
    return text if len(content) == length * width else f"{text}..."


def frame_of(layout: Layout, description: bytes, instruction: int) -> Frame | None:
    """None for a frame that a traceback leaves out, since it has not begun. Raises ValueError.

    `instruction` is as the frame has it, less the bytecode's address if it is a pointer.
    """
    has_lines = not _number(description, 0, WORD)
    code, table = description[WORD:_NAME_AT], description[_TABLE_AT:]
    if layout.first_traceable and instruction < 2 * _number(code, layout.first_traceable, 4):
        return None
    name, path = _text(layout, description[_NAME_AT:_FILE_AT]), _text(layout, description[_FILE_AT:_TABLE_AT])
    offset = 2 * instruction if layout.minor_version == 10 else instruction
    past_first = lines_past_first(layout.minor_version, table, offset) if has_lines else None
    if instruction < 0:
        past_first = 0
    line = 0 if past_first is None else max(_number(code, layout.first_line, 4) + past_first, 0)
    return Frame(f"{name} ({_BEFORE_MODULE.sub('', path)})", source=path, line=line)
