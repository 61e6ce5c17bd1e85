"""Telling CPython from other files, and putting its frames among the native ones."""

from __future__ import annotations

import bisect
import re
import struct
from collections.abc import Callable, Iterator

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import ElfSymbol, Symbols
from perfbpfd.reading.stacks.descriptions import Described
from perfbpfd.reading.stacks.frames import note, packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.base import NativeStack, Runtime
from perfbpfd.reading.stacks.runtimes.cpython.functions import frame_of
from perfbpfd.reading.stacks.runtimes.cpython.layouts import FIRST_IDENTITY, INSTRUCTION_BITS, IS_CUT, LAYOUTS, Layout

_EVALUATOR = "_PyEval_EvalFrameDefault"
# sys.implementation.cache_tag, which no stripping removes.
_CACHE_TAG = re.compile(rb"cpython-3(\d+)\0")
# On x86-64, a conditional jump with its 32-bit distance.
_LONG_JUMP = re.compile(rb"(?=\x0f[\x80-\x8f](....))", re.DOTALL)
_MOST_FRAMES_KEPT = 1 << 16
# A distance of so many words is that of a place below the stack pointer.
_BELOW = 1 << 60
_SUPPORTED = {layout.minor_version for layout in LAYOUTS}

# The frames that one call of the evaluator runs, and the position of that call among the native frames.
_Call = tuple[int, PackedStack]


def _frame(layout: Layout, word: int, described: Described) -> PackedStack:
    identity, instruction = divmod(word, 1 << INSTRUCTION_BITS)
    # A frame that has not begun is just before its first instruction.
    instruction -= instruction >> (INSTRUCTION_BITS - 1) << INSTRUCTION_BITS
    try:
        frame = frame_of(layout, described.by_identity[identity], instruction)
    except (KeyError, ValueError):
        described.ask_again(identity)
        return note("python", "the name of a function did not arrive")
    if len(described.frames) >= _MOST_FRAMES_KEPT:
        described.frames.clear()
    described.frames[word] = stack = packed(frame) if frame else b""
    return stack


def _calls_by_place(native: NativeStack, layout: Layout, sent: memoryview, described: Described) -> Iterator[_Call]:
    """Each call has a record in its own frame on the stack. What follows the last record has no known place."""
    known, frames = described.frames, b""
    for word in sent:
        if (frame := known.get(word)) is not None:
            frames += frame
        elif word >= FIRST_IDENTITY:
            frames += _frame(layout, word, described)
        elif frames:
            yield bisect.bisect(native.ends, word) if word < _BELOW else 0, frames
            frames = b""
    if frames:
        yield -1, frames


def _calls_by_count(evaluators: list[int], frames: list[PackedStack], has_root: bool) -> Iterator[_Call]:
    """Before 3.10, each frame has a call of its own. The innermost call may be without its frame for a moment."""
    spare = len(evaluators) - len(frames)
    if has_root:
        evaluators = evaluators[spare:] if spare >= 0 else [0] * -spare + evaluators
    yield from zip(evaluators + [-1] * len(frames), frames, strict=False)


def _spliced(native: NativeStack, calls: Iterator[_Call], is_cut: bool) -> NativeStack:
    """If the Python frames are cut, so is the stack, above the last of them."""
    functions, done = [], 0
    for position, frames in calls:
        if position > done:
            functions += native.functions[done:position]
            done = position
        functions.append(frames)
    if is_cut:
        return native._replace(functions=functions, is_whole=False)
    return NativeStack(functions + native.functions[done:], native.ends, native.addresses, native.is_whole)


class CPython(Runtime):
    is_interpreter = True

    def __init__(self, minor_version: int, evaluator: list[range]) -> None:
        """`evaluator` are the offsets of that function's parts in the file, as far as they are known."""
        self._minor_version = minor_version
        self._evaluator = evaluator

    def is_evaluator(self, offset: int) -> bool:
        return any(offset in part for part in self._evaluator)

    def _without_frames(self, native: NativeStack, evaluators: list[int]) -> NativeStack:
        reason = "the thread's frames were not found"
        if self._minor_version not in _SUPPORTED:
            reason = f"version 3.{self._minor_version} is not supported"
        return _spliced(native, iter([(position, note("python", reason)) for position in evaluators]), is_cut=False)

    def with_own_frames(
        self, native: NativeStack, evaluators: Callable[[], list[int]], sent: memoryview, described: Described
    ) -> NativeStack:
        """Another version may look to a program like one that it knows."""
        is_cut, number = divmod(sent[0], IS_CUT) if sent else (0, len(LAYOUTS))
        if number >= len(LAYOUTS) or (layout := LAYOUTS[number]).minor_version != self._minor_version:
            return self._without_frames(native, evaluators())
        if layout.cframe or layout.has_entry_frames:
            return _spliced(native, _calls_by_place(native, layout, sent[1:], described), bool(is_cut))
        frames = [described.frames.get(word) or _frame(layout, word, described) for word in sent[1:]]
        calls = _calls_by_count(evaluators(), frames, has_root=native.is_whole and not is_cut)
        return _spliced(native, calls, bool(is_cut))


def _parts(image: Image, symbols: Symbols, function: ElfSymbol) -> list[range]:
    """The offsets of a function and of its rarely run part, which in a stripped file only the jumps to it reveal."""
    code, jumps_to = image.read(function.address, function.size), []
    for jump in _LONG_JUMP.finditer(code):
        jumps_to.append(symbols.extent_around(function.address + jump.end(1) + struct.unpack("<i", jump[1])[0]))
    # Other bytes may look like a jump, but hardly ever do several lead to one place.
    extents = {each for each in set(jumps_to) if each and jumps_to.count(each) > 3}
    extents.add((function.address, function.address + function.size))
    return [range(image.offset_of(start), image.offset_of(start) + end - start) for start, end in extents]


def recognise(image: Image, symbols: Symbols) -> CPython | None:
    evaluator = next((each for each in symbols.functions if each.name == _EVALUATOR), None)
    tag = _CACHE_TAG.search(image.content(".rodata")) if evaluator or ".PyRuntime" in image.sections else None
    return CPython(int(tag[1]), _parts(image, symbols, evaluator) if evaluator else []) if tag else None
