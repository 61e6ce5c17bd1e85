"""Walking from a place in a JVM's generated code up to the stub through which native code has called Java."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.frames import packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.base import Stretch
from perfbpfd.reading.stacks.runtimes.hotspot import LIBRARY, leaves
from perfbpfd.reading.stacks.runtimes.hotspot.code_cache import CodeCache
from perfbpfd.reading.stacks.runtimes.hotspot.interpreter import (
    BYTECODE,
    CALLERS_STACK_POINTER,
    END_OF_FIXED_PART,
    METHOD,
    Interpreter,
)
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Structs, Unreadable
from perfbpfd.reading.stacks.sample import Place, StackCopy

_MOST_FRAMES = 768
_CODE_BYTES = 8
# The JVM diverts a thread to this stub from an instruction that is no call.
_POLL_HANDLER = "SafepointBlob"
# If the copy ends after so many frames that were as they should be, the guess that led to them was right.
_FRAMES_THAT_CONFIRM = 4


class InDoubt(Exception):
    """What is at an address now may have come there since the hit."""


class Walker:
    """Making one raises Unreadable or KeyError. A walk raises Ended or InDoubt."""

    def __init__(self, structs: Structs, cache: CodeCache, library: range) -> None:
        """`library` are the addresses of the JVM's own code."""
        self._memory, self._cache, self._library = structs.memory, cache, library
        self._interpreter = Interpreter(structs)
        self._from_native = structs.read("StubRoutines::_call_stub_return_address")

    def _method_frame(self, stack: StackCopy, address: int, bytecode: int) -> PackedStack:
        """`bytecode` is an address."""
        method = self._cache.methods.get(address) or self._cache.method(address)
        if stack.time < method.holds_since:
            raise InDoubt
        return method.frame(bytecode - method.bytecodes.start)

    def _callers(self, stack: StackCopy, place: Place, functions: list[PackedStack]) -> Place:
        """Add the frames of Java methods that have called one another, and give the native caller.

        Raises IndexError if the copy ends, and Unreadable if it does not lead to such frames.
        """
        sites, interpreted, word = self._cache.sites, self._interpreter.addresses, stack.word
        address, top, frame_pointer, _ = place
        for _ in range(_MOST_FRAMES):
            if address in interpreted:
                if frame_pointer < top:
                    raise Unreadable
                functions.append(
                    self._method_frame(stack, word(frame_pointer + METHOD), word(frame_pointer + BYTECODE))
                )
                address, top = word(frame_pointer + WORD), word(frame_pointer + CALLERS_STACK_POINTER)
                frame_pointer = word(frame_pointer)
            elif address == self._from_native:
                caller = leaves.above_frame(stack, frame_pointer + 2 * WORD)
                if frame_pointer < top or caller.address in self._cache.addresses:
                    raise Unreadable
                return caller
            else:
                names, size, holds_since, is_described, original_at, _ = sites.get(address) or self._cache.site(address)
                if stack.time < holds_since:
                    raise InDoubt
                if original_at is not None:
                    address = word(top + original_at)
                    continue
                if not is_described or size <= 0:
                    raise Unreadable
                functions.append(names)
                top += size
                address, frame_pointer = word(top - WORD), word(top - 2 * WORD)
        raise IndexError

    def _is_return_address(self, address: int) -> bool:
        if address in self._interpreter.addresses or address == self._from_native:
            return True
        if address in self._cache.addresses and self._cache.site(address).is_described:
            return True
        is_code = address in self._cache.addresses or address in self._library
        return is_code and leaves.ends_in_call(self._memory.read(address - _CODE_BYTES, _CODE_BYTES))

    def _first_that_leads_on(
        self, stack: StackCopy, own: PackedStack, guesses: Iterable[leaves.Guess], depth: int, has_called_java: bool
    ) -> Stretch:
        """A frame, and those above the first guess at its caller from which the whole walk succeeds."""
        longest = b""
        mark = self._cache.mark()
        for guess in guesses:
            self._cache.forget_since(mark)
            try:
                caller = guess()
                if not self._is_return_address(caller.address):
                    continue
                if caller.address in self._library and not has_called_java:
                    return Stretch(own, caller)
                above = self._of_callers(stack, caller) if has_called_java else self._walk(stack, caller, depth + 1)
            except (Unreadable, LookupError):
                continue
            if above.caller:
                return Stretch(own + above.functions, above.caller)
            if len(above.functions) >= WORD * _FRAMES_THAT_CONFIRM:
                longest = longest or above.functions
        if not longest:
            self._cache.forget_since(mark)
        return Stretch(own + longest, None)

    def _of_callers(self, stack: StackCopy, place: Place) -> Stretch:
        functions: list[PackedStack] = []
        caller = None
        with contextlib.suppress(Unreadable, IndexError):
            caller = self._callers(stack, place, functions)
        return Stretch(b"".join(functions), caller)

    def _from_interpreter(self, stack: StackCopy, place: Place, depth: int) -> Stretch:
        before, code, is_entry = self._interpreter.around(place.address)
        top, frame_pointer = place.stack_pointer, place.frame_pointer
        own = packed(Frame("Interpreter", LIBRARY))
        if leaves.is_before_frame(before, is_entry):
            with contextlib.suppress(Unreadable):
                own = self._method_frame(stack, stack.register("bx"), 0) if place.is_interrupted else own
            guesses = list(leaves.before_interpreted_frame(stack, place, before))
        elif not place.is_interrupted:
            return self._of_callers(stack, place)
        elif not (guesses := leaves.after_interpreted_frame(stack, place, before, code)):
            if top > frame_pointer + END_OF_FIXED_PART:
                # The frame is being filled in. The method is still in rbx, and at first the caller's top in r13.
                callers_top = stack.word(frame_pointer - WORD) if top < frame_pointer else stack.register("r13")
                own = self._method_frame(stack, stack.register("bx"), 0) if is_entry else own
            else:
                # The frame has the bytecode of its latest call, and r13 that of now.
                callers_top = stack.word(frame_pointer + CALLERS_STACK_POINTER)
                own = self._method_frame(stack, stack.word(frame_pointer + METHOD), stack.register("r13"))
            guesses = [lambda: Place(stack.word(frame_pointer + WORD), callers_top, stack.word(frame_pointer))]
        return self._first_that_leads_on(stack, own, guesses, depth, has_called_java=True)

    def _walk(self, stack: StackCopy, place: Place, depth: int) -> Stretch:
        """From the innermost frame of generated code, or from one that has called a stub. `depth` counts the stubs."""
        if place.address in self._interpreter.addresses:
            return self._from_interpreter(stack, place, depth)
        if place.address == self._from_native:
            return self._of_callers(stack, place)
        site = self._cache.site(place.address, place.is_interrupted)
        if stack.time < site.holds_since:
            raise InDoubt
        if site.is_described and not place.is_interrupted:
            return self._of_callers(stack, place)
        if depth > _FRAMES_THAT_CONFIRM:
            raise Unreadable
        code = self._memory.read(place.address, _CODE_BYTES)
        if site.blob.is_method:
            guesses = leaves.of_compiled_method(stack, place, site.blob, code)
            return self._first_that_leads_on(stack, site.functions, guesses, depth, has_called_java=True)
        if site.blob.name == _POLL_HANDLER and not place.is_interrupted:
            polled = leaves.above_frame(stack, place.stack_pointer + site.frame_size)._replace(is_interrupted=True)
            above = self._walk(stack, polled, depth + 1)
            return Stretch(site.functions + above.functions, above.caller)
        guesses = leaves.of_stub(stack, place, site.blob, code, self._has_interpreted_frame(stack, place))
        return self._first_that_leads_on(stack, site.functions, guesses, depth, has_called_java=False)

    def _has_interpreted_frame(self, stack: StackCopy, place: Place) -> bool:
        """Whether the frame pointer is that of an interpreted method, and so no stub's own."""
        mark = self._cache.mark()
        with contextlib.suppress(Unreadable, IndexError):
            self._cache.method(stack.word(place.frame_pointer + METHOD))
            self._cache.forget_since(mark)
            return True
        return False

    def walk(self, stack: StackCopy, place: Place) -> Stretch:
        """Raises Unreadable or IndexError too, if not even the first frame can be named."""
        return self._walk(stack, place, 0)
