"""What walks have found out about the code in one process, so that later ones are quick."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import RuleTable
from perfbpfd.reading.stacks.rules import NamedRule
from perfbpfd.reading.stacks.runtimes.base import Runtime


@dataclass
class Learned:
    """A child shares it until either maps something. Code is known by the next address, as a call by its return's."""

    rules: dict[int, NamedRule] = field(default_factory=dict)
    # The interpreter that they have passed through. And its code, with whether that is of its evaluator.
    interpreter: Runtime | None = None
    in_interpreter: dict[int, bool] = field(default_factory=dict)
    # By the word that a program has sent for a frame of its own walk: its functions, and its part of the checksum.
    functions: dict[int, PackedStack] = field(default_factory=dict)
    terms: dict[int, int] = field(default_factory=dict)
    # By all the words of such a walk.
    walks: dict[bytes, PackedStack] = field(default_factory=dict)
    # By table and family, the addresses whose rules were put there.
    taught: dict[tuple[RuleTable, int], set[int]] = field(default_factory=dict)
    is_shared: bool = False

    def clear(self) -> None:
        for known in (self.rules, self.in_interpreter, self.functions, self.terms, self.walks, self.taught):
            known.clear()
