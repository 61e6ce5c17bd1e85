"""A filter's table. As in perf, the constants are data, so that new ones need no new program.

An entry is a word for its operation, followed by its constant:

- A number is one word, or two for a value with two numberings.
- A pattern for a value of fixed size is a pair of words for each word of the value: what it must hold, in which bits.
- A pattern for a string of any length is cut into chunks, each with pairs as above. Before them is the number of
  chunks that follow the first. There is always room for the longest pattern, so the table's shape never changes.
- A test that can search has the prelude's struct needle after its pattern.

After the filter's entries come those of the conditions in expressions, and the numbers of Datum nodes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.constants import STRING_SIZE
from perfbpfd.probes.config.expressions import MAX_STRING
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.nodes import Datum, Node
from perfbpfd.probes.language.syntax import MAX_FILTER_ENTRIES
from perfbpfd.probes.language.values import Pattern

# perf's numbers for its operations, and ours for patterns.
OPERATIONS = {"==": 0, "!=": 1, ">": 2, ">=": 3, "<": 4, "<=": 5, "&": 6, "~": 10, "!~": 11}
GROUP_BEGIN, GROUP_END, DONE = 7, 8, 9
# Set in the operation's word if the test makes sense only for signed numbers.
ASKS_FOR_SIGN = 1 << 63

# Reading a string always ends it with a NUL, so a chunk has one byte fewer than its room.
CHUNK_ROOM = STRING_SIZE
CHUNK_LENGTH = CHUNK_ROOM - 1
# A pattern is a constant, with a NUL after it and at most one byte that its printer adds.
MOST_CHUNKS = round_up(MAX_STRING + 2, CHUNK_LENGTH) // CHUNK_LENGTH


@frozen
class FilterTable:
    """The table's words, and where entries begin: those of each filter's tests, and those of nodes that have one."""

    words: tuple[int, ...]
    start_entries: tuple[int, ...]
    when_entries: tuple[int, ...]
    recording_entries: tuple[int, ...]
    # The nodes differ between sites that share the table.
    node_entries: Mapping[Node, int] = field(compare=False)


def masked_words(pattern: Pattern, size: int) -> list[tuple[int, int]]:
    """For each word of a value of `size` bytes that begins with the pattern: what it holds, and in which bits."""
    contents, masks = (memoryview(part.ljust(size, b"\0")).cast("Q") for part in (pattern.content, pattern.mask))
    return list(zip(contents, masks, strict=True))


def _pairs(pattern: Pattern, size: int) -> list[int]:
    return [word for pair in masked_words(pattern, size) for word in pair]


def _chunks(content: bytes) -> list[int]:
    chunks = [content[number * CHUNK_LENGTH : (number + 1) * CHUNK_LENGTH] for number in range(MOST_CHUNKS)]
    words = [sum(1 for chunk in chunks[1:] if chunk)]
    for chunk in chunks:
        words += _pairs(Pattern.exactly(chunk), CHUNK_ROOM)
    return words


def _pattern(node: Node, pattern: Pattern) -> list[int]:
    return _chunks(pattern.content) if tree.has_any_length(node) else _pairs(pattern, tree.size_of(node) or WORD)


def pattern_words(node: Node) -> int:
    """How many words a pattern for this value takes."""
    return len(_pattern(node, Pattern.exactly(b"")))


def _needle(needle: bytes | None) -> list[int]:
    places = [0] * 256
    for position, byte in enumerate(needle or b""):
        places[byte] |= 1 << position
    last = 1 << (len(needle) - 1) if needle else 0
    return [needle is not None, *(word for bits in (last, *places) for word in (bits & U64, bits >> 64))]


def _entry(node: Node, test: tree.Test) -> list[int]:
    operation = OPERATIONS[test.operator]
    if isinstance(test, tree.BytesTest):
        return [operation, *_pattern(node, test.pattern), *(_needle(test.needle) if test.can_search else ())]
    if test.constant < 0 or (test.operator, test.constant) == (">=", 0):
        operation |= ASKS_FOR_SIGN
    return [operation, *(number & U64 for number in (test.constant, test.second) if number is not None)]


def _add_clauses(entries: list[list[int]], clauses: Sequence[tree.Clause]) -> tuple[int, ...]:
    """Append the entries of some clauses. Returns the word at which each test's entry begins."""
    positions = []
    for clause in clauses:
        tests = [_entry(subject.node, test) for subject in clause for test in subject.tests]
        is_group = len(tests) > 1
        if is_group:
            entries.append([GROUP_BEGIN])
        for entry in tests:
            positions.append(sum(map(len, entries)))
            entries.append(entry)
        if is_group:
            entries.append([GROUP_END])
    return tuple(positions)


def lay_out_filter(probe: tree.CheckedProbe) -> FilterTable:
    entries: list[list[int]] = []
    start_entries = _add_clauses(entries, probe.start.filter if probe.start else ())
    when_entries = _add_clauses(entries, probe.when)
    recording_entries = _add_clauses(entries, probe.recording.filter)
    if len(entries) < MAX_FILTER_ENTRIES:
        entries.append([DONE])
    node_entries: dict[Node, int] = {}
    for node in probe.parts():
        if isinstance(node, tree.Holds | Datum) and node not in node_entries:
            node_entries[node] = sum(map(len, entries))
            entries.append([node.number] if isinstance(node, Datum) else _entry(node.subject, node.test))
    words = tuple(word for entry in entries for word in entry)
    return FilterTable(words, start_entries, when_entries, recording_entries, node_entries)
