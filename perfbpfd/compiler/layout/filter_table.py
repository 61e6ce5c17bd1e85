"""A filter's table. As in perf, the constants are data, so that new ones need no new program.

An entry is a word for its operation, followed by its constant:

- A number is one word.
- A pattern for a value of fixed size is a pair of words for each word of the value: what it must hold, in which bits.
- A pattern for a string of any length is cut into chunks, each with pairs as above. Before them is the number of
  chunks that follow the first. There is always room for the longest pattern, so the table's shape never changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.compiler import tree
from perfbpfd.compiler.check.constants import STRING_SIZE
from perfbpfd.config.expressions import MAX_STRING
from perfbpfd.language.layout import round_up
from perfbpfd.language.syntax import MAX_FILTER_ENTRIES

# perf's numbers for its operations, and ours for a prefix.
OPERATIONS = {"==": 0, "!=": 1, ">": 2, ">=": 3, "<": 4, "<=": 5, "&": 6, "~": 10}
GROUP_BEGIN, GROUP_END, DONE = 7, 8, 9
# Set in the operation's word if the constant is a negative number.
NEGATIVE_CONSTANT = 1 << 63

# Reading a string always ends it with a NUL, so a chunk has one byte fewer than its room.
CHUNK_ROOM = STRING_SIZE
CHUNK_LENGTH = CHUNK_ROOM - 1
# A pattern is a constant, with a NUL after it and at most one byte that its printer adds.
MOST_CHUNKS = round_up(MAX_STRING + 2, CHUNK_LENGTH) // CHUNK_LENGTH


@frozen
class FilterTable:
    """The table's words, and where the entry of each test begins: for the start's tests, then for the others."""

    words: tuple[int, ...]
    start_entries: tuple[int, ...]
    recording_entries: tuple[int, ...]


def masked_words(pattern: bytes, size: int) -> list[tuple[int, int]]:
    """For each word of a value of `size` bytes that begins with the pattern: what it holds, and in which bits."""
    contents = memoryview(pattern.ljust(size, b"\0")).cast("Q")
    masks = memoryview((b"\xff" * len(pattern)).ljust(size, b"\0")).cast("Q")
    return list(zip(contents, masks, strict=True))


def _pairs(pattern: bytes, size: int) -> list[int]:
    return [word for pair in masked_words(pattern, size) for word in pair]


def _chunks(pattern: bytes) -> list[int]:
    chunks = [pattern[number * CHUNK_LENGTH : (number + 1) * CHUNK_LENGTH] for number in range(MOST_CHUNKS)]
    words = [sum(1 for chunk in chunks[1:] if chunk)]
    for chunk in chunks:
        words += _pairs(chunk, CHUNK_ROOM)
    return words


def _entry(subject: tree.Subject, test: tree.NumberTest | tree.BytesTest) -> list[int]:
    operation = OPERATIONS[test.operator]
    if isinstance(test, tree.NumberTest):
        if test.constant < 0:
            operation |= NEGATIVE_CONSTANT
        return [operation, test.constant & U64]
    if tree.has_any_length(subject.node):
        return [operation, *_chunks(test.pattern)]
    return [operation, *_pairs(test.pattern, tree.size_of(subject.node) or 0)]


def _add_clauses(entries: list[list[int]], clauses: Sequence[tree.Clause]) -> tuple[int, ...]:
    """Append the entries of some clauses. Returns the word at which each test's entry begins."""
    positions = []
    for clause in clauses:
        tests = [_entry(subject, test) for subject in clause for test in subject.tests]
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
    recording_entries = _add_clauses(entries, probe.recording.filter)
    if len(entries) < MAX_FILTER_ENTRIES:
        entries.append([DONE])
    return FilterTable(tuple(word for entry in entries for word in entry), start_entries, recording_entries)
