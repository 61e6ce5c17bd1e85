"""The ways through one function: which instruction can follow which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property

from perfbpfd.host.elf.code import Disassembly
from perfbpfd.host.elf.instructions import Kind, Pointer

_GOES_ON = (Kind.PLAIN, Kind.PADDING, Kind.CALL, Kind.BRANCH)


def _closure(first: Iterable[int], neighbours: Mapping[int, Sequence[int]], ends: Container[int]) -> set[int]:
    seen = set(first)
    waiting = list(seen)
    while waiting:
        address = waiting.pop()
        if address not in ends:
            new = [each for each in neighbours.get(address, ()) if each not in seen]
            seen.update(new)
            waiting += new
    return seen


class Flow:
    """A function with its cold parts. Instructions go by their addresses. Making one raises Undecodable."""

    def __init__(self, code: Disassembly, address: int) -> None:
        self.pieces = code.with_own_parts(code.piece_around(address))
        self.instructions = {at: each for piece in self.pieces for at, each in piece.instructions.items()}
        self.kinds = {at: code.machine.kind(each) for at, each in self.instructions.items()}
        self.calls = {at: target for piece in self.pieces for at, target in piece.calls.items()}
        self.successors: dict[int, list[int]] = {
            at: [each.end] if self.kinds[at] in _GOES_ON and each.end in self.instructions else []
            for at, each in self.instructions.items()
        }
        # What the function leaves by: its returns and its tail calls.
        self.ways_out = {at for piece in self.pieces for at in piece.returns}
        # The targets of its own jumps.
        self.labels: set[int] = set()
        through_tables = []
        for jump in (jump for piece in self.pieces for jump in (*piece.inner_jumps, *piece.jumps)):
            if jump.target is Pointer.TABLE:
                through_tables.append(jump.address)
            elif isinstance(jump.target, int) and jump.target in self.instructions:
                self.successors[jump.address].append(jump.target)
                self.labels.add(jump.target)
            else:
                self.ways_out.add(jump.address)
        cases = self._possible_cases() if through_tables else []
        for at in through_tables:
            self.successors[at] = cases

    def _possible_cases(self) -> list[int]:
        """Where a switch's table may lead. Its entries are not read, so this is each place that nothing runs on to."""
        cases, is_cut_off = [], False
        for at, kind in self.kinds.items():
            if is_cut_off and kind is not Kind.PADDING and at not in self.labels:
                cases.append(at)
            is_cut_off = kind not in _GOES_ON or (is_cut_off and kind is Kind.PADDING)
        return cases

    @cached_property
    def predecessors(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for at, successors in self.successors.items():
            for successor in successors:
                found[successor].append(at)
        return dict(found)

    def reached_from(self, first: Iterable[int], ends: Container[int] = ()) -> set[int]:
        """These instructions and all that can come after them. No way goes on past one of `ends`."""
        return _closure(first, self.successors, ends)

    def after(self, first: Iterable[int], ends: Container[int] = ()) -> set[int]:
        """The same without the instructions themselves, unless they can come again."""
        return self.reached_from((successor for at in first for successor in self.successors[at]), ends)

    def leading_to(self, last: Iterable[int]) -> set[int]:
        """These instructions and all that can come before them."""
        return _closure(last, self.predecessors, ())
