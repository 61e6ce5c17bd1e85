"""What the unwinder asks of a language's runtime. A runtime overrides what it needs."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.host.maps import Mapping
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks.descriptions import Described
from perfbpfd.reading.stacks.frames import GENERATED
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.sample import Place, StackCopy


class NativeStack(NamedTuple):
    """The machine's own frames, from the leaf. A frame has several functions if some are inlined."""

    functions: list[PackedStack]
    # Where each frame ends, in words above the hit's stack pointer. The root may have none.
    ends: list[int]
    # The address after each frame's instruction, in the low bits.
    addresses: list[int]
    is_whole: bool


class Stretch(NamedTuple):
    """Frames of generated code that follow one another, and where their caller is, unless the stack ends early."""

    functions: PackedStack
    caller: Place | None


class GeneratedCode(abc.ABC):
    """The code that a runtime has generated in one process, as the runtime's own tables describe it."""

    # Where the code is. It is empty until the runtime has started, and stays so if its tables cannot be read.
    addresses = range(0)
    # When it last met code that was new to it, in monotonic nanoseconds. Such code must be read while the process runs.
    learned_at = 0

    @property
    @abc.abstractmethod
    def unnamed(self) -> PackedStack:
        """The frame for generated code that is not in `addresses`, and that no perf map names."""

    @abc.abstractmethod
    def look(self) -> None:
        """Find out whether any code has been freed. The more often, the fewer hits are in doubt."""

    @abc.abstractmethod
    def forget_frames(self) -> None:
        """Let go of every PackedStack, since their frames are about to be forgotten."""

    @abc.abstractmethod
    def walk(self, stack: StackCopy, place: Place) -> Stretch:
        """Go up from a place in `addresses`, until the stack leaves those."""


class Runtime:
    """A runtime, as one executable or library has it."""

    # Whether its functions' frames are not on the stack, so that programs must fetch them at the hit.
    is_interpreter = False

    def is_evaluator(self, offset: int) -> bool:
        """Whether the code at an offset in the file is of the function that runs interpreted ones."""
        return False

    def with_own_frames(
        self, native: NativeStack, evaluators: Callable[[], list[int]], sent: memoryview, described: Described
    ) -> NativeStack:
        """A stack with the frames for which a program has `sent` words. `evaluators` gives positions in the stack."""
        return native

    def unnamed_code(self, has_perf_map: bool) -> PackedStack:
        """The frame for generated code that has no name."""
        return GENERATED

    def generated_code(self, mapping: Mapping, open_memory: Callable[[], Handle | None]) -> GeneratedCode | None:
        """That of the process which has this mapping of the file, if it can be read without a perf map."""
        return None
