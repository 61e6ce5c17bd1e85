"""The code of a binary that has no unwind rules, divided into functions as far as that is possible."""

from __future__ import annotations

import array
import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from perfbpfd.host.elf.image import STUBS, Image
from perfbpfd.host.elf.layouts.layout import OUTERMOST, Layout
from perfbpfd.host.elf.layouts.tracing import BUILTIN_ALIGNMENT, MACHINES, BuiltinTracer, Machine, Span, Tracer
from perfbpfd.host.elf.symbols import Symbols

_LONGEST_FUNCTION = 128 << 10
_MOST_SPANS_KEPT = 1 << 15
# Between two functions with rules, less than this is only padding.
_LEAST_GAP = 16
_V8_NAMESPACE, _LEAST_BYTES_OF_BUILTINS = "_ZN2v8", 256 << 10
_PADDING_OF_BUILTIN = re.compile(rb"\xcc+")


def _gaps(image: Image, described: Iterable[tuple[int, int]]) -> Iterator[range]:
    """The addresses of code that lie in none of these starts and sizes."""
    covered = sorted(described)
    for name, span in image.code_sections.items():
        if name not in STUBS:
            first, last = (bisect.bisect_left(covered, (at,)) for at in (span.start, span.stop))
            end = span.start
            for start, size in (*covered[first:last], (span.stop, 0)):
                if start - end >= _LEAST_GAP or end < start == span.stop:
                    yield range(end, start)
                end = max(end, start + size)


def _starts_of_builtins(start: int, code: bytes) -> list[int]:
    """Each follows padding, at a multiple of 32, or in later releases of 64."""
    ends = [start + padding.end() for padding in _PADDING_OF_BUILTIN.finditer(code)]
    narrow, wide = ([end for end in ends if end % size == 0] for size in (BUILTIN_ALIGNMENT, 2 * BUILTIN_ALIGNMENT))
    return wide if len(wide) > len(narrow) * 3 // 4 else narrow


class UndescribedCode:
    """It keeps that code in memory, and traces a function when an address in it is first asked for."""

    def __init__(
        self, image: Image, symbols: Symbols, described: dict[int, int], reserve: Callable[[int], bool]
    ) -> None:
        """`described` has the sizes of the code that needs no tracing. `reserve` tells if more bytes may be kept."""
        self._machine: Machine = MACHINES[image.machine]
        gaps = (gap for gap in _gaps(image, described.items()) if reserve(gap.stop - gap.start))
        self._code = {gap.start: image.read(gap.start, len(gap)) for gap in gaps}
        self._gap_starts = sorted(self._code)
        self._entry = image.file.header().e_entry
        named = {start: symbols.at_address[start] for start in self._in_gaps(symbols.at_address)}
        sizes = sorted((start, max(each.size for each in aliases)) for start, aliases in named.items())
        self._named_starts = array.array("Q", (start for start, _ in sizes))
        self._named_sizes = array.array("Q", (size for _, size in sizes))
        # A compiler puts the rare paths of a function under such a name. They run in that function's frame.
        self._cold = {start for start, aliases in named.items() if any(".cold" in each.name for each in aliases)}
        self._builtins = self._find_builtins(symbols, described)
        self._spans: dict[int, list[Span]] = {}
        self._span_count = 0

    def _find_builtins(self, symbols: Symbols, described: dict[int, int]) -> range:
        """In a file with V8, its builtins are the one long run of code without rules."""
        start, code = max(self._code.items(), key=lambda gap: len(gap[1]), default=(0, b""))
        is_long_exception = _LEAST_BYTES_OF_BUILTINS <= len(code) < sum(described.values())
        has_v8 = is_long_exception and any(each.name.startswith(_V8_NAMESPACE) for each in symbols.functions)
        return range(start, start + len(code) if has_v8 else start)

    def _gap_around(self, address: int) -> range:
        position = bisect.bisect(self._gap_starts, address)
        start = self._gap_starts[position - 1] if position else 0
        gap = range(start, start + len(self._code.get(start, b"")))
        return gap if address in gap else range(0)

    def _in_gaps(self, addresses: Iterable[int]) -> Iterator[int]:
        """Those at which it has code, in order."""
        ordered = sorted(addresses)
        for start in self._gap_starts:
            first, end = (bisect.bisect_left(ordered, at) for at in (start, start + len(self._code[start])))
            yield from ordered[first:end]

    def find(self, instructions: bytes) -> Iterator[int]:
        """The first address in each run of code at which these bytes lie."""
        return (start + at for start, code in self._code.items() if (at := code.find(instructions)) >= 0)

    def _symbol_before(self, address: int) -> tuple[int, int]:
        """The start and the size of the last function with a symbol that begins no later than an address."""
        position = bisect.bisect(self._named_starts, address) - 1
        return (self._named_starts[position], self._named_sizes[position]) if position >= 0 else (0, 0)

    @cached_property
    def _likely_starts(self) -> array.array[int]:
        """In order: where symbols begin and end, and where else a function is likely to begin."""
        starts = {self._entry, *self._named_starts}
        starts.update(start + size for start, size in zip(self._named_starts, self._named_sizes, strict=True))
        for start, code in self._code.items():
            if start in self._builtins:
                starts.update(_starts_of_builtins(start, code))
            else:
                starts.update(start + position for position in self._machine.references(code))
        ordered = list(self._in_gaps(starts))
        return array.array("Q", sorted({*ordered, *self._rare_paths(ordered)}))

    def _rare_paths(self, starts: list[int]) -> Iterator[int]:
        """Where a branch from another function leads. Such paths lie in a row, and mostly end in a call of abort()."""
        for start, code in self._code.items():
            for source, target in () if start in self._builtins else self._machine.branches_past_calls(code):
                if bisect.bisect(starts, start + source) != bisect.bisect(starts, start + target):
                    yield start + target

    def _piece_around(self, address: int, gap: range) -> range:
        start, size = self._symbol_before(address)
        if start in gap and address < start + size:
            return range(start, min(start + size, gap.stop))
        position = bisect.bisect(self._likely_starts, address)
        start = max([gap.start, *self._likely_starts[max(position - 1, 0) : position]])
        return range(start, min([gap.stop, *self._likely_starts[position : position + 1]]))

    def _trace(self, piece: range, gap: range) -> list[Span]:
        named_start, size = self._symbol_before(piece.start)
        is_named, is_entry = named_start == piece.start, piece.start == self._entry
        is_builtin = piece.start in self._builtins and piece.start % BUILTIN_ALIGNMENT == 0
        first = self._machine.at_entry if is_builtin or (is_named and piece.start not in self._cold) else None
        code = self._code[gap.start][piece.start - gap.start : piece.stop - gap.start]
        tracer = BuiltinTracer if piece.start in self._builtins else Tracer
        return tracer(self._machine, code, is_one_function=is_named and size > 0).trace(
            OUTERMOST if is_entry else first
        )

    def layout_at(self, address: int, may_trace: bool = True) -> Layout | None:
        """The layout of the frame before the instruction around an address runs, or None if it is not known."""
        gap = self._gap_around(address)
        if not gap or len(piece := self._piece_around(address, gap)) > _LONGEST_FUNCTION:
            return None
        if piece.start not in self._spans:
            if not may_trace:
                return None
            if self._span_count > _MOST_SPANS_KEPT:
                self._spans, self._span_count = {}, 0
            self._spans[piece.start] = self._trace(piece, gap)
            self._span_count += 1 + len(self._spans[piece.start])
        spans, at = self._spans[piece.start], address - piece.start
        position = bisect.bisect(spans, at, key=lambda span: span.start) - 1
        return spans[position].layout if position >= 0 and at < spans[position].end else None
