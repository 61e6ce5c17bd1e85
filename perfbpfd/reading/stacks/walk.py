"""From a record to its functions: the native ones, from a program's own walk or from a copy, and an interpreter's."""

from __future__ import annotations

import itertools
import time

from perfbpfd.base.quantities import U64
from perfbpfd.reading.stacks.copies import ADDRESS_MASK, quick_walk, thorough_walk
from perfbpfd.reading.stacks.descriptions import Descriptions
from perfbpfd.reading.stacks.frames import ENDS_EARLY
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import IN_INTERPRETER, RuleTable, checksum_term, pack_rule
from perfbpfd.reading.stacks.runtimes.base import NativeStack
from perfbpfd.reading.stacks.sample import BASE, FAMILY, FUNCTION, INTERPRETED, STOPPED_AT, TIME
from perfbpfd.reading.stacks.space import Space

_MOST_WALKS_KEPT = 1 << 14
_MOST_WORDS_KEPT = 1 << 15
# Where a frame's size is, among the 16-bit quarters of the word that a program sends for it.
_SIZES = slice(3, None, 4)


def _rule_for_programs(space: Space, after: int) -> int:
    """The packed rule for the code before an address, or 0 if they cannot follow it."""
    if space.generated and after - 1 in space.generated.addresses:
        return 0
    rule = pack_rule(*space.named_rule(after - 1)[1:])
    return rule | IN_INTERPRETER if rule and after in space.learned.in_interpreter else rule


def _teach(space: Space, table: RuleTable, words: memoryview, addresses: list[int]) -> None:
    """Let the program follow these rules itself. The one at which it stopped may have been pushed out of the table."""
    family = words[FAMILY]
    taught = space.learned.taught.setdefault((table, family), set())
    taught.discard(words[STOPPED_AT])
    for after in set(addresses) - taught:
        if rule := _rule_for_programs(space, after):
            taught.add(after)
            table.put(family, after, rule)


def _walked_by_program(space: Space, table: RuleTable, words: memoryview, stack_at: int) -> NativeStack | None:
    """None if the program went by a wrong rule. The table is put right then."""
    learned, sent = space.learned, words[stack_at + 1 :].tolist()
    try:
        functions, checksum = list(map(learned.functions.__getitem__, sent)), sum(map(learned.terms.__getitem__, sent))
    except KeyError:
        functions, checksum = [], 0
        for word in sent:
            if (term := learned.terms.get(word)) is None:
                if len(learned.terms) >= _MOST_WORDS_KEPT:
                    learned.clear()
                after = word & ADDRESS_MASK
                term = checksum_term(after, _rule_for_programs(space, after))
                learned.functions[word], learned.terms[word] = space.named_rule(after - 1)[0], term
            functions.append(learned.functions[word])
            checksum += term
    if checksum & U64 != words[stack_at]:
        for word in sent:
            table.put(words[FAMILY], word & ADDRESS_MASK, _rule_for_programs(space, word & ADDRESS_MASK))
            # Code may have come to an address that had none.
            learned.terms.pop(word, None)
        return None
    ends = list(itertools.accumulate(words[stack_at + 1 :].cast("B").cast("H")[_SIZES]))
    return NativeStack(functions, ends, sent, is_whole=True)


def _native_stack(space: Space, table: RuleTable, words: memoryview, stack_at: int) -> NativeStack | None:
    if not words[STOPPED_AT]:
        return _walked_by_program(space, table, words, stack_at)
    if native := quick_walk(space, words, stack_at):
        _teach(space, table, words, native.addresses)
    return native or thorough_walk(space, words, stack_at)


def _joined(stack: NativeStack) -> PackedStack:
    functions = b"".join(stack.functions)
    return functions if stack.is_whole else functions + ENDS_EARLY


def _whole_stack(
    space: Space, table: RuleTable, descriptions: Descriptions, words: memoryview, stack_at: int
) -> PackedStack | None:
    interpreted_at = len(words) - words[INTERPRETED]
    stack = _native_stack(space, table, words[:interpreted_at], stack_at)
    if stack is None:
        return None
    if interpreter := space.learned.interpreter:
        addresses, in_interpreter = stack.addresses, space.learned.in_interpreter

        def evaluators() -> list[int]:
            return [position for position, word in enumerate(addresses) if in_interpreter.get(word & ADDRESS_MASK)]

        described = descriptions.of(words[FAMILY], table)
        described.used_at = time.monotonic()
        stack = interpreter.with_own_frames(stack, evaluators, words[interpreted_at:], described)
    return _joined(stack)


def walk(
    space: Space, table: RuleTable, descriptions: Descriptions, words: memoryview, stack_at: int
) -> PackedStack | None:
    """The functions of a record whose stack begins at word `stack_at`. None if the record is of no use."""
    if not words[BASE]:
        return b""
    space.move_to(words[TIME])
    # Copies and interpreters' frames seldom recur exactly.
    sent = b"" if words[STOPPED_AT] or words[INTERPRETED] else words[stack_at:].tobytes()
    if (stack := space.learned.walks.get(sent)) is None:
        stack = _whole_stack(space, table, descriptions, words, stack_at)
        if stack and sent:
            if len(space.learned.walks) >= _MOST_WALKS_KEPT:
                space.learned.walks.clear()
            space.learned.walks[sent] = stack
    return space.named_rule(words[FUNCTION])[0] + stack if stack and words[FUNCTION] else stack


def walk_copy(space: Space, words: memoryview, stack_at: int) -> PackedStack:
    """The functions of a record that the daemon has made itself. It has a copy, and no interpreter's frames."""
    space.move_to(words[TIME])
    return _joined(quick_walk(space, words, stack_at) or thorough_walk(space, words, stack_at))
