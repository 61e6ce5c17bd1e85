"""Choosing where to see a function's calls begin, so that each call passes exactly one breakpoint, once.

That is mostly its first instruction. But the kernel may be unable to probe that one, a loop may lead back to it, or the
function may pass some calls on to another body that is probed too. Then it is the first instructions past all that.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from perfbpfd.host.elf.code import Disassembly, Undecodable, Unsafe
from perfbpfd.host.elf.flow import Flow
from perfbpfd.host.elf.instructions import Kind
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.kernel.registers import CONVENTIONS

# Go calls this when a function's stack is too small, and then begins the function again.
_GROWS_STACK = re.compile(r"runtime\.morestack\w*(\.abi0)?")
# The instructions that only mark where an indirect call may land. What follows one is often cheaper to probe.
_LANDING_MARKS = ("endbr64", "bti")


class Entry(NamedTuple):
    """A place for a breakpoint, and what may have happened in a call before it gets there."""

    address: int
    changed_registers: frozenset[str] = frozenset()
    # A loop or a call, so a time that begins here would be too short.
    has_taken_time: bool = False


class EntryFinder:
    """Finds the entries of the functions of one binary. Its methods raise Unsafe."""

    def __init__(self, code: Disassembly, symbols: Symbols, machine: str) -> None:
        self._code = code
        self._symbols = symbols
        self._all_but_stack = frozenset(CONVENTIONS[machine].offsets) - {"sp", "x30"}

    def entries(self, start: int, handed_to: Collection[int] = ()) -> list[Entry]:
        """Those of the function at `start`, but for the calls that it passes on to the bodies at `handed_to`."""
        if why := self._code.hazard_at(start):
            raise Unsafe(why)
        try:
            first = self._code.after_stack_check(start) if self._symbols.is_go_function(start) else start
            piece = self._code.piece_around(start)
            if handed_to or first in piece.labels or not self._code.takes_breakpoint(first):
                return self._later_entries(Flow(self._code, start), first, handed_to)
        except Undecodable as error:
            if handed_to or not self._code.takes_breakpoint(start) or self._code.may_jump_back_to(start):
                raise Unsafe(str(error)) from None
            return [Entry(start)]
        second = piece.instructions[first].end
        is_as_good = second in piece.instructions and second not in piece.labels and self._code.takes_breakpoint(second)
        return [Entry(second if piece.instructions[first].mnemonic in _LANDING_MARKS and is_as_good else first)]

    def _grows_stack(self, flow: Flow, call: int) -> bool:
        target = flow.calls[call]
        names = self._symbols.at_address.get(target, ()) if isinstance(target, int) else ()
        return any(_GROWS_STACK.fullmatch(symbol.name) for symbol in names)

    def _calls_itself_last(self, flow: Flow, first: int) -> bool:
        """Whether each way back to the first instruction makes a frame and gives it up. No loop does that."""
        loop = flow.leading_to([first]) & flow.reached_from([first])
        moving_stack = {at for at in loop if flow.kinds[at] is Kind.PLAIN and "sp" in self._code.written_by(at)}
        return bool(moving_stack) and (first in moving_stack or first not in flow.after([first], moving_stack))

    def _later_entries(self, flow: Flow, first: int, handed_to: Collection[int]) -> list[Entry]:
        tail_calls = {jump.address: jump.target for piece in flow.pieces for jump in piece.jumps}
        handovers = {at for at, target in (flow.calls | tail_calls).items() if target in handed_to}
        if not handovers and self._code.takes_breakpoint(first) and self._calls_itself_last(flow, first):
            return [Entry(first)]
        # A conditional jump to the other body hands over only the calls that take it.
        last_steps = {at for at in handovers if flow.kinds[at] is not Kind.BRANCH}
        too_early = set(handovers)
        while True:
            before = flow.leading_to(too_early)
            passed = flow.reached_from([first], last_steps | (flow.kinds.keys() - before)) & before
            places = {each for at in passed - last_steps for each in flow.successors[at]} - before
            places = places if passed else {first}
            passed_twice = flow.after(places | last_steps)
            unfit = {at for at in places if at in passed_twice or not self._code.takes_breakpoint(at)}
            if not unfit:
                break
            too_early |= unfit
        calls = {at for at in passed - handovers if at in flow.calls and not self._grows_stack(flow, at)}
        if (passed - handovers) & flow.ways_out or not (places or handovers) or (calls and not handovers):
            raise Unsafe(self._why_none(flow, first, bool(handovers)))
        if handovers and self._symbols.is_go_function(flow.pieces[0].start):
            # Go's wrappers answer no call themselves, except by a panic.
            places &= flow.leading_to(flow.ways_out)
        return [self._entry(flow, place, passed - last_steps) for place in sorted(places)]

    def _why_none(self, flow: Flow, first: int, is_wrapper: bool) -> str:
        if is_wrapper:
            return "one of its bodies passes only some calls on to another, and those cannot be told from the rest"
        cause = "it begins with a loop" if first in flow.labels else "the kernel cannot probe its first instruction"
        return f"{cause}, and no later instruction runs once in each call"

    def _entry(self, flow: Flow, place: int, passed: set[int]) -> Entry:
        earlier = flow.leading_to([place]) & passed
        changed = frozenset(name for at in earlier for name in self._code.written_by(at))
        has_called = not earlier.isdisjoint(flow.calls)
        if has_called or any(self._code.machine.may_store(flow.instructions[at]) for at in earlier):
            # What the arguments point to may have changed.
            changed |= self._all_but_stack
        has_looped = any(at in flow.after([at]) for at in earlier & flow.labels)
        return Entry(place, changed, has_called or has_looped)
