"""Where each version of CPython keeps what frames.h reads, and the formats in which that sends it.

The offsets are those of CPython's headers, on any 64-bit machine. A test compares them.
"""

from __future__ import annotations

import array
from pathlib import Path
from typing import NamedTuple

from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.layout import WORD

# The most frames that a program walks, including those through which C has entered the interpreter.
# Each costs the verifier of Linux 6.1 some 1,800 of its million steps, and one program may take two stacks.
MOST_FRAMES = 160
# A program sends the number of the layout, with this bit if there were more frames. Then, from the leaf, it sends
# a word for each frame: its function's identity, and in the low bits its instruction. After the frames that one call
# of the evaluator runs, a word below FIRST_IDENTITY tells where on the stack that call is, in words.
IS_CUT = 1 << 8
INSTRUCTION_BITS = 20
FIRST_IDENTITY = 1 << 63
# A description is a word that is 0 if it has the table of lines, so many bytes each of three objects, and that table.
CODE_BYTES, NAME_BYTES, FILE_BYTES, MOST_TABLE_BYTES = 256, 256, 384, 16 << 10
# Where the slots for thread-specific data are, from the thread pointer: glibc's themselves, and a pointer to musl's.
# On arm64 glibc's record of a thread changes its size with the version, so the span is wider than the 32 slots of two
# words each. pthread_self() gives the start of that record, which is at most NEAR_THREAD below the thread pointer.
# From 3.15 on, the state is in a thread-local variable instead. Those of the program and its libraries are near too.
_SLOTS = {
    "x86_64": "GLIBC_SLOTS = 784, GLIBC_SLOT_WORDS = 64, MUSL_SLOTS = 128, THREAD_LOCALS = -512, NEAR_THREAD = 0",
    "aarch64": "GLIBC_SLOTS = -1776, GLIBC_SLOT_WORDS = 96, MUSL_SLOTS = -88, THREAD_LOCALS = 16, NEAR_THREAD = 2048",
}
# No byte is as large.
_NEVER = 256


class Layout(NamedTuple):
    """Offsets in bytes, unless a comment says otherwise. Programs read these as a struct of the same names."""

    minor_version: int
    is_free_threaded: int
    # In the thread's state. `cframe` points to a record on the stack of each call of the evaluator, or is 0.
    thread_id: int
    cframe: int
    # The innermost frame: in the cframe if `is_frame_in_cframe`, and else in the thread's state.
    frame: int
    is_frame_in_cframe: int
    # In a cframe. It is 0 where entry frames tell the same.
    previous_cframe: int
    # In a frame.
    frame_size: int
    previous: int
    code: int
    instruction: int
    # A frame whose byte at `entry_mark` is at least `least_entry_mark` is the first of a call of the evaluator.
    # With `has_entry_frames`, it is only a marker on that call's stack, and of no function.
    entry_mark: int
    least_entry_mark: int
    has_entry_frames: int
    # The index of the thread's copy of the bytecode, in a frame; and in a code object those copies, or 0.
    copy_index: int
    copies: int
    # In a code object. Its size is where the bytecode begins, if `is_instruction_pointer`.
    code_size: int
    is_instruction_pointer: int
    first_line: int
    # Its co_version, which no other code object of the process has. Without one, this is `first_line`.
    identifying: int
    file: int
    name: int
    lines: int
    first_traceable: int
    # What every object begins with: its last word is the type. The rest of a string before its text, if that is
    # ASCII and if it is not. And the lowest of the bits that give the width of a character.
    object_size: int
    ascii_size: int
    compact_size: int
    width_bit: int
    # Py_TPFLAGS_IMMUTABLETYPE of the type of code objects. Only this tells 3.10 from 3.9.
    is_immutable: int


_3_9 = Layout(
    minor_version=9,
    is_free_threaded=False,
    thread_id=176,
    cframe=0,
    frame=24,
    is_frame_in_cframe=False,
    previous_cframe=0,
    frame_size=112,
    previous=24,
    code=32,
    instruction=104,
    entry_mark=0,
    least_entry_mark=_NEVER,
    has_entry_frames=False,
    copy_index=0,
    copies=0,
    code_size=176,
    is_instruction_pointer=False,
    first_line=40,
    identifying=40,
    file=104,
    name=112,
    lines=120,
    first_traceable=0,
    object_size=16,
    ascii_size=48,
    compact_size=72,
    width_bit=2,
    is_immutable=False,
)
_3_10 = _3_9._replace(
    minor_version=10, cframe=48, previous_cframe=8, instruction=96, least_entry_mark=0, is_immutable=True
)
_3_11 = _3_10._replace(
    minor_version=11,
    thread_id=152,
    cframe=56,
    frame=8,
    is_frame_in_cframe=True,
    previous_cframe=16,
    frame_size=72,
    previous=48,
    instruction=56,
    entry_mark=68,
    least_entry_mark=1,
    code_size=184,
    is_instruction_pointer=True,
    first_line=72,
    identifying=72,
    file=112,
    name=128,
    lines=136,
    first_traceable=168,
)
_3_12 = _3_11._replace(
    minor_version=12,
    thread_id=136,
    frame=0,
    previous_cframe=0,
    previous=8,
    code=0,
    entry_mark=70,
    least_entry_mark=3,
    has_entry_frames=True,
    code_size=192,
    first_line=68,
    identifying=92,
    first_traceable=176,
    ascii_size=40,
    compact_size=56,
)
_3_13 = _3_12._replace(
    minor_version=13, thread_id=152, cframe=0, frame=72, is_frame_in_cframe=False, code_size=200, first_traceable=184
)
_3_14 = _3_13._replace(minor_version=14, frame_size=80, entry_mark=74, code_size=208, first_traceable=192)
_3_15 = _3_14._replace(minor_version=15, thread_id=176)


def _free_threaded(layout: Layout) -> Layout:
    """Every object begins with two more words."""
    moved = ["code_size", "first_line", "identifying", "file", "name", "lines", "first_traceable"]
    moved += ["object_size", "ascii_size", "compact_size"]
    layout = layout._replace(is_free_threaded=True, **{name: getattr(layout, name) + 2 * WORD for name in moved})
    if layout.minor_version < 14:
        return layout
    copies = layout.code_size
    return layout._replace(entry_mark=78, copy_index=72, copies=copies, code_size=copies + WORD, width_bit=8)


LAYOUTS = (_3_11, _3_12, _3_13, _3_14, _3_15, _3_10, _3_9, *map(_free_threaded, (_3_13, _3_14, _3_15)))


def for_programs() -> bytes:
    """The layouts, as programs find them in their table."""
    return array.array("Q", [number for layout in LAYOUTS for number in layout]).tobytes()


def header() -> str:
    """The C that walks frames, with what it needs from here."""
    constants = {
        "LAYOUTS": len(LAYOUTS),
        "MOST_FRAMES": MOST_FRAMES,
        "IS_CUT": IS_CUT,
        "INSTRUCTION_BITS": INSTRUCTION_BITS,
        "FIRST_IDENTITY": FIRST_IDENTITY,
        "CODE_BYTES": CODE_BYTES,
        "NAME_BYTES": NAME_BYTES,
        "FILE_BYTES": FILE_BYTES,
        "MOST_TABLE_BYTES": MOST_TABLE_BYTES,
    }
    places = " || ".join(f"test({offset})" for offset in sorted({layout.thread_id for layout in LAYOUTS}))
    return "\n".join(
        (
            *(f"#define PYTHON_{name} {value:#x}" for name, value in constants.items()),
            f"enum {{ {_SLOTS[MACHINE]} }};",
            f"#define AT_ANY_THREAD_ID(test) ({places})",
            f"struct python_layout {{ volatile u64 {', '.join(Layout._fields)}; }};",
            Path(__file__).with_name("frames.h").read_text(),
        )
    )
