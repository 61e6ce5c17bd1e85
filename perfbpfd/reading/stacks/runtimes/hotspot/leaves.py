"""The callers of generated code whose frame may be half made, on x86-64.

No table tells that. The instructions around the address leave few possibilities, and the walk tries each in turn.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.runtimes.hotspot.code_cache import Blob
from perfbpfd.reading.stacks.sample import Place, StackCopy

# Gives a caller, or raises IndexError.
Guess = Callable[[], Place]

_ALIGNMENT = 16
_SAVED_REGISTERS = range(5)
_LARGEST_STUB_FRAME = 4096
_COPY_STACK_POINTER = rb"\x48(?:\x8b\xec|\x89\xe5)"
# With only the frame pointer pushed: its pop, its `mov rbp, rsp`, or the `sub rsp` that makes the rest of the frame.
_POP, _AFTER_PUSH = b"\x5d", re.compile(_COPY_STACK_POINTER + rb"|\x48[\x81\x83]\xec")
# `mov [rsp + N], rbp`, with which C2 fills in a frame that it has made.
_SAVE_FRAME_POINTER = re.compile(rb"\x48\x89[\x6c\xac]\x24")
# The interpreter's `push rax; push rbp; mov rbp, rsp`, where rax has the return address.
_PUSH_BOTH = b"\x50\x55"
_MAKE_FRAME = re.compile(_PUSH_BOTH + _COPY_STACK_POINTER)
# Its `leave`, and as much as has run of the pop of the return address and of the move to the caller's stack pointer.
_LEFT_FRAME = re.compile(rb"\xc9(?:(\x41\x5d|\x5f)([\x48-\x4c][\x89\x8b].(?:\x41\x55)?)?)?\Z", re.DOTALL)
_POP_RETURN_ADDRESS = (b"\x41\x5d", b"\x5f")
# A call with a 32-bit distance, through a register, or through memory.
_CALL = re.compile(rb"(?:\xe8....|\xff[\xd0-\xd7\x10-\x17]|\xff[\x50-\x57].|\xff[\x90-\x97\x15]....)\Z", re.DOTALL)


def ends_in_call(code: bytes) -> bool:
    return bool(_CALL.search(code))


def above_frame(stack: StackCopy, end: int) -> Place:
    """The caller of a frame that ends in the frame pointer and the return address."""
    return Place(stack.word(end - WORD), end, stack.word(end - 2 * WORD))


def _without_frame_pointer(stack: StackCopy, place: Place, size: int = WORD) -> Place:
    end = place.stack_pointer + size
    return Place(stack.word(end - WORD), end, place.frame_pointer)


def of_compiled_method(stack: StackCopy, place: Place, blob: Blob, code: bytes) -> Iterator[Guess]:
    """`code` is what follows the address. Every call leaves the stack pointer aligned, but for the return address."""
    top, is_beginning = place.stack_pointer, place.address < blob.frame_complete_at
    if top % _ALIGNMENT or blob.frame_size <= 0:
        yield lambda: _without_frame_pointer(stack, place)
        yield lambda: above_frame(stack, top + WORD + blob.frame_size)
    elif code.startswith(_POP) or (is_beginning and _AFTER_PUSH.match(code)):
        yield lambda: above_frame(stack, top + 2 * WORD)
    elif is_beginning and _SAVE_FRAME_POINTER.match(code):
        yield lambda: _without_frame_pointer(stack, place, blob.frame_size)
    else:
        yield lambda: above_frame(stack, top + blob.frame_size)


def _of_subtype_check(stack: StackCopy, place: Place, saved: int) -> Place:
    """That stub pushes some registers, and its caller has pushed two arguments."""
    caller = _without_frame_pointer(stack, place, WORD * (saved + 1))
    return caller._replace(stack_pointer=caller.stack_pointer + 2 * WORD)


def of_stub(stack: StackCopy, place: Place, blob: Blob, code: bytes, is_in_interpreted: bool) -> Iterator[Guess]:
    """A stub has no frame, one with a frame pointer, or one of a known size. An adapter moves the return address."""
    top, frame_pointer = place.stack_pointer, place.frame_pointer
    if place.is_interrupted:
        if code.startswith(_POP) or _AFTER_PUSH.match(code):
            yield lambda: above_frame(stack, top + 2 * WORD)
        if "adapters" in blob.name:
            yield lambda: Place(stack.word(top), stack.register("r13"), frame_pointer)
            yield lambda: Place(stack.register("ax"), stack.register("r13"), frame_pointer)
        if "slow_subtype_check" in blob.name:
            yield from (functools.partial(_of_subtype_check, stack, place, saved) for saved in _SAVED_REGISTERS)
            return
        yield lambda: _without_frame_pointer(stack, place)
    if blob.frame_size > 0:
        yield lambda: above_frame(stack, top + blob.frame_size)
    if 0 <= frame_pointer - top < _LARGEST_STUB_FRAME and not is_in_interpreted:
        yield lambda: above_frame(stack, frame_pointer + 2 * WORD)
        # The barrier at a method's entry pushes a word before it makes its frame.
        yield lambda: above_frame(stack, frame_pointer + 3 * WORD)._replace(frame_pointer=stack.word(frame_pointer))


def is_before_frame(before: bytes, is_entry: bool) -> bool:
    """Whether the interpreter, after this much of a piece, has yet to make the frame of the method that it enters."""
    return is_entry and not _MAKE_FRAME.search(before)


def before_interpreted_frame(stack: StackCopy, place: Place, before: bytes) -> Iterator[Guess]:
    """The caller's stack pointer is in r13, and the return address moves between the stack and rax."""
    top, callers_top = place.stack_pointer + WORD * before.endswith(_PUSH_BOTH), stack.register("r13")
    yield lambda: Place(stack.word(top), callers_top, place.frame_pointer)
    yield lambda: Place(stack.register("ax"), callers_top, place.frame_pointer)


def after_interpreted_frame(stack: StackCopy, place: Place, before: bytes, code: bytes) -> list[Guess]:
    """There are none unless the interpreter has just left a frame. That of a native method uses other registers."""
    left = _LEFT_FRAME.search(before[-8:])
    pop = left and (left[1] or next(filter(code.startswith, _POP_RETURN_ADDRESS), None))
    if not left or not pop:
        return []
    address, callers_top = ("di", "r11") if len(pop) == 1 else ("r13", "bx")
    returns_to = stack.register(address) if left[1] else stack.word(place.stack_pointer)
    return [lambda: Place(returns_to, stack.register(callers_top), place.frame_pointer)]
