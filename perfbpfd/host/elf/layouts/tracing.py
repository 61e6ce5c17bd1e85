"""The layout of the frame at each instruction of some code, found by following every path through it.

A path begins with a guess: that a function begins there, or that a switch leads there. The guess is dropped if the
code contradicts it, as by returning with something left on the stack. It is kept only if a symbol or the code
confirms it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbpfd.host.elf.layouts import arm64, x86
from perfbpfd.host.elf.layouts.layout import AT_ENTRY, UNKNOWN, WITH_FRAME_POINTER, Layout
from perfbpfd.host.elf.layouts.steps import Effect, Flow, Step

_STACK_ALIGNMENT, BUILTIN_ALIGNMENT = 16, 32
_ENDS_OF_PATH = (Flow.JUMP, Flow.RETURN, Flow.TRAP)
_MOST_SWITCH_LAYOUTS = 4
# Guesses that fail may each cover the same code again. This bounds the work, for each instruction.
_MOST_VISITS = 16


class Machine(NamedTuple):
    decode: Callable[[bytes, int], Step | None]
    references: Callable[[bytes], Iterator[int]]
    branches_past_calls: Callable[[bytes], Iterable[tuple[int, int]]]
    at_entry: Layout


MACHINES = {
    "x86_64": Machine(x86.decode, x86.references, x86.branches_past_calls, AT_ENTRY["x86_64"]),
    # Its branches are too short for compilers to put a function's rare paths elsewhere.
    "aarch64": Machine(arm64.decode, arm64.references, lambda code: (), AT_ENTRY["aarch64"]),
}


class Span(NamedTuple):
    """The positions in the code at which a layout holds."""

    start: int
    end: int
    layout: Layout


class _Contradiction(Exception):
    """The code cannot run with the layout that was guessed."""


@dataclass
class _Guess:
    """What follows from one guess."""

    layouts: dict[int, Layout] = field(default_factory=dict)
    # A path returns with the stack as it was at the entry, or meets known code with the same layout.
    is_proven: bool = False
    # For each call, whether the frame is as the calling convention demands there.
    calls_fit: set[bool] = field(default_factory=set)
    # It may branch to before the code's start, as if that were in the middle of a function.
    branches_back: bool = False

    @property
    def is_doubtful(self) -> bool:
        """Either sign alone occurs in real functions: compilers do not align the stack for a callee that they know."""
        return self.branches_back and False in self.calls_fit

    @property
    def is_likely(self) -> bool:
        """This is all that can be known of a function that never returns."""
        return self.is_proven or self.calls_fit == {True}


class Tracer:
    """Traces one function of compiled code, or several in a row that have no symbols."""

    def __init__(self, machine: Machine, code: bytes, is_one_function: bool) -> None:
        self._machine = machine
        self._code = code
        self._is_one_function = is_one_function
        self._steps: dict[int, Step] = {}
        at = 0
        while at < len(code):
            step = self._step(at)
            at += step.size if step else 1
        self._branch_targets = self._targets(Flow.BRANCH)
        self._labels = self._branch_targets | self._targets(Flow.JUMP)
        self._after_calls = {at + step.size for at, step in self._steps.items() if step.flow is Flow.CALL}
        self._layouts: dict[int, Layout] = {}
        self._at_switches: set[Layout] = set()
        self._visits_left = _MOST_VISITS * len(self._steps)

    def _step(self, at: int) -> Step | None:
        if at not in self._steps and (step := self._machine.decode(self._code, at)):
            self._steps[at] = step
        return self._steps.get(at)

    def _targets(self, flow: Flow) -> set[int]:
        return {at + step.distance for at, step in self._steps.items() if step.flow is flow and step.distance}

    def _after(self, layout: Layout, step: Step) -> Layout:
        """The layout once an instruction has run. Raises _Contradiction."""
        for effect, number in step.effects:
            if effect is Effect.SP_FROM_FP and layout.has_callers_fp:
                raise _Contradiction
            layout = layout.after(effect, number)
        self._check(layout)
        return layout

    def _check(self, layout: Layout) -> None:
        """No function gives up more of the stack than it has taken."""
        if (layout.sp or 0) > 0 or (layout.sp == 0 and self._machine.at_entry.sp):
            raise _Contradiction

    def _merged(self, one: Layout, other: Layout) -> Layout:
        """The layout where two paths meet. Raises _Contradiction."""
        shared = one.shared_with(other)
        if one.leads_to_caller and other.leads_to_caller and not shared.leads_to_caller:
            raise _Contradiction
        return shared

    def _allows_call(self, layout: Layout) -> bool:
        return layout.sp is not None and layout.sp % _STACK_ALIGNMENT == 0 and layout.return_at is not None

    def _note(self, guess: _Guess, at: int, layout: Layout) -> None:
        """Take in what an instruction tells of a guess. Raises _Contradiction."""
        step = self._steps[at]
        if step.flow is Flow.RETURN and (layout.sp is not None or layout.is_outermost):
            if layout != self._machine.at_entry:
                raise _Contradiction
            guess.is_proven = True
        elif step.flow is Flow.CALL and layout.sp is not None:
            guess.calls_fit.add(self._allows_call(layout))
        elif step.flow is Flow.BRANCH:
            guess.branches_back |= at + (step.distance or 0) < 0

    def _past_padding(self, at: int) -> int:
        while at not in self._labels and (step := self._steps.get(at)) and step.flow is Flow.PADDING:
            at += step.size
        return at

    def _is_passed(self, at: int, step: Step) -> bool:
        """Whether the next instruction follows, as it does after the trap of an assertion that holds."""
        is_assertion = step.flow is Flow.TRAP and at + step.size in self._branch_targets
        return is_assertion or step.flow in (Flow.PLAIN, Flow.PADDING, Flow.BRANCH)

    def _may_begin_function(self, at: int) -> bool:
        """Whether the code after a call makes sense as a function's first, up to its own first call, jump or return."""
        layout = self._machine.at_entry
        while (step := self._steps.get(at)) and self._is_passed(at, step):
            for effect, number in step.effects:
                layout = layout.after(effect, number)
            at += step.size
        if step and step.flow is Flow.CALL:
            return self._allows_call(layout)
        if step and step.flow is Flow.JUMP and (step.distance is None or at + step.distance in self._steps):
            return False
        return layout == self._machine.at_entry

    def _runs_on_after_call(self, at: int) -> bool:
        """A call that never returns may be the last instruction of its function, and padding or the next may follow."""
        if self._is_one_function:
            return True
        following = self._past_padding(at)
        return (following == at or following in self._labels) and not self._may_begin_function(following)

    def _follow(self, guess: _Guess, paths: list[tuple[int, Layout]]) -> list[tuple[int, Layout]]:
        """Follow paths to their ends. Returns those that go on from a call to a label, if the call returns at all."""
        doubtful: list[tuple[int, Layout]] = []
        while paths:
            at, layout = paths.pop()
            if not 0 <= at < len(self._code):
                continue
            if known := self._layouts.get(at):
                if known != layout and self._merged(known, layout) != known:
                    raise _Contradiction
                guess.is_proven |= known.leads_to_caller
                continue
            if earlier := guess.layouts.get(at):
                layout = layout if layout == earlier else self._merged(earlier, layout)
            if layout == earlier:
                continue
            self._visits_left -= 1
            if (step := self._step(at)) is None or self._visits_left < 0:
                raise _Contradiction
            guess.layouts[at] = layout
            self._note(guess, at, layout)
            following, layout = at + step.size, self._after(layout, step)
            if step.flow in (Flow.JUMP, Flow.BRANCH) and step.distance is not None:
                paths.append((at + step.distance, layout))
            if step.flow is Flow.CALL:
                if self._runs_on_after_call(following):
                    (doubtful if self._past_padding(following) in self._labels else paths).append((following, layout))
            elif step.flow not in _ENDS_OF_PATH:
                paths.append((following, layout))
        return doubtful

    def _guess(self, start: int, layout: Layout) -> _Guess | None:
        """None if the code contradicts it."""
        guess = _Guess()
        try:
            doubtful = self._follow(guess, [(start, layout)])
            while doubtful:
                at, layout = doubtful.pop(0)
                label = self._past_padding(at)
                known = guess.layouts.get(label) or self._layouts.get(label)
                does_not_return = known and known.leads_to_caller and not known.shared_with(layout).leads_to_caller
                if not does_not_return:
                    doubtful += self._follow(guess, [(at, layout)])
        except _Contradiction:
            return None
        return guess

    def _keep(self, guess: _Guess) -> None:
        self._layouts |= guess.layouts
        for at, layout in guess.layouts.items():
            is_switch = self._steps[at].flow is Flow.JUMP and self._steps[at].distance is None
            if is_switch and layout.leads_to_caller and len(self._at_switches) < _MOST_SWITCH_LAYOUTS:
                self._at_switches.add(layout)

    def _unreached(self) -> Iterator[int]:
        """The instructions that no known path leads to, and that the one before does not run on into."""
        may_begin = True
        for at, step in sorted(self._steps.items()):
            if step.flow is not Flow.PADDING:
                if may_begin and at not in self._layouts and step.flow is not Flow.TRAP:
                    yield at
                is_last_call = step.flow is Flow.CALL and not self._runs_on_after_call(at + step.size)
                may_begin = step.flow in _ENDS_OF_PATH or is_last_call

    def _trace_unreached(self, at: int) -> None:
        if at in self._branch_targets and not self._at_switches:
            return
        fitting = []
        for layout in {self._machine.at_entry, *self._at_switches}:
            # Among several functions, a switch may be another's.
            needs_proof = not self._is_one_function and layout != self._machine.at_entry
            needs_proof |= at in self._branch_targets or at in self._after_calls
            guess = self._guess(at, layout)
            if guess and not guess.is_doubtful and (guess.is_proven if needs_proof else guess.is_likely):
                fitting.append(guess)
        if len(fitting) == 1:
            self._keep(fitting[0])

    def _spans(self) -> Iterator[Span]:
        for at, layout in sorted(self._layouts.items()):
            if layout.leads_to_caller or layout.is_outermost:
                yield Span(at, at + self._steps[at].size, layout)

    def trace(self, first: Layout | None) -> list[Span]:
        """The layouts that can be known, in order. `first` is that of the first instruction, if a symbol tells."""
        if first and (guess := self._guess(0, first)):
            self._keep(guess)
        for at in self._unreached():
            self._trace_unreached(at)
        joined: list[Span] = []
        for span in self._spans():
            if joined and (joined[-1].end, joined[-1].layout) == (span.start, span.layout):
                joined[-1] = joined[-1]._replace(end=span.end)
            else:
                joined.append(span)
        return joined


class BuiltinTracer(Tracer):
    """Traces V8's builtins, which have a convention of their own.

    They move their return address to make room for arguments, and a callee takes its arguments off the stack.
    In return, nearly all set the frame pointer before they call anything.
    """

    def _after(self, layout: Layout, step: Step) -> Layout:
        if step.effects == ((Effect.FP_FROM_SP, 0),) and not layout.leads_to_caller:
            return WITH_FRAME_POINTER
        layout = super()._after(layout, step)
        if step.flow is Flow.CALL and layout.has_frame_pointer:
            layout = layout.after(Effect.CHANGE_SP, 0)
        return layout if layout.leads_to_caller else UNKNOWN

    def _check(self, layout: Layout) -> None:
        pass

    def _allows_call(self, layout: Layout) -> bool:
        return layout.has_frame_pointer

    def _runs_on_after_call(self, at: int) -> bool:
        return True

    def _note(self, guess: _Guess, at: int, layout: Layout) -> None:
        """The rare paths at the end of a builtin can look like another. They jump back into it, or throw."""
        super()._note(guess, at, layout)
        step, following = self._steps[at], self._steps.get(at + self._steps[at].size)
        target = at + (step.distance or 0)
        jumps_back = step.flow is not Flow.CALL and target < 0 and target % BUILTIN_ALIGNMENT
        throws = step.flow is Flow.CALL and following and following.flow is Flow.TRAP
        if not self._is_one_function and (jumps_back or (throws and layout.has_callers_fp)):
            raise _Contradiction

    def _merged(self, one: Layout, other: Layout) -> Layout:
        shared = one.shared_with(other)
        return shared if shared.leads_to_caller else UNKNOWN

    def _spans(self) -> Iterator[Span]:
        """A return address is looked up by the last byte of its call, where no instruction can be interrupted."""
        known = {span.start: span for span in super()._spans()}
        for at, step in sorted(self._steps.items()):
            if at in known:
                yield known[at]
            elif step.flow is Flow.CALL:
                yield Span(at + step.size - 1, at + step.size, WITH_FRAME_POINTER)
