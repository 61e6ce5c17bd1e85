"""How version 1 laid out the values that a probe reads: its key, event, saved call, match and filter table.

Today's check pass is asked only what a single expression is. Where each value went is stated here.
"""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.constants import Use
from perfbpfd.compiling.compiler.check.end_scope import EndScope
from perfbpfd.compiling.compiler.check.scope import ProbeContext, Scope
from perfbpfd.compiling.compiler.description import RecordFormat
from perfbpfd.compiling.compiler.sites import Placement
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.spec import Column, ProbeSpec
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.inet import Inet, plain_address
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.values import Printer, Value
from perfbpfd.running.state.v1.structs import WORD, Struct, round_up

_STRING_SIZE = 64
_EVENT_STRING_SIZE = 256
# It took anything of 4 or 16 bytes for an address, even a sockaddr.
_INET = Decoder("inet", Inet(), lambda types, value: plain_address(value))


@frozen
class Record:
    """A key or an event's record."""

    struct: Struct
    format: RecordFormat


def _size(value: Value) -> int | None:
    """How many bytes a value has, or None if it is a word."""
    return value.node.size if isinstance(value.node, nodes.Bytes) else None


def _room(texts: Sequence[str], least: int) -> int:
    """The room for a string that is compared with these texts."""
    needed = max(len(text.encode(errors="replace")) for text in texts) + 2
    return least if needed <= least else round_up(needed, _STRING_SIZE)


def _filter_text(comparison: syntax.Comparison) -> str:
    """A filter's constant, as that release's parser left it."""
    assert comparison.constant
    text = comparison.constant.text
    if comparison.left == syntax.Term("cgroup") and comparison.constant.number is None and comparison.operator != "~":
        return "/" + text.removeprefix("/sys/fs/cgroup").strip("/")
    return text


class Records:
    """The structs of one probe at one site, or at one pair of sites. Making them may raise ProbeError."""

    def __init__(
        self, spec: ProbeSpec, facts: Facts, functions: Printer, first: Placement, second: Placement | None
    ) -> None:
        self.match: Struct | None = None
        self.call: Struct | None = None
        # The entries and the words of the filter's table, without its DONE, and the longest string that it compared.
        self.table_entries = 0
        self.table_words = 0
        self.text_size = 0
        self.names_cgroups = False

        context = ProbeContext(facts, functions, {**decoders(), "inet": _INET})
        self._start = Scope(first, context)
        self._late_terms = {"latency"} if first.at_return else {"latency", "retval"}
        self._reads_strings_again = spec.until is None and first.site.keeps_memory
        body, until = spec.hooks[0], spec.until
        # Where what stands inside `until` is read, and where all the rest is.
        until_scope = scope = self._start
        if second:
            until_scope = Scope(second, context)
            scope = EndScope(second, context, start=self._start, is_return=until is None, follows_pointers=False)
            self.call = Struct("call")
            self.call.add("since")
            self.call.add("thread")
            self.match = self._match(spec, until_scope)

        # The order matters, because each value that the start saves takes the next field of the call.
        for clause in body.filter:
            is_late = any(self._is_late(comparison.left) for comparison in clause)
            self._clause(scope if is_late else self._start, clause)
        for clause in until.filter if until else ():
            self._clause(until_scope, clause)
        if amount := spec.metrics[0].measure.value:
            self._read(scope, amount, Use.NUMBER, WORD)
        labels = [(scope, column) for column in body.labels]
        if until:
            labels += [(until_scope, column) for column in until.labels]
        self.key = self._record(Struct("key"), labels, _STRING_SIZE) if labels else None
        self.event = None
        if spec.events:
            event = Struct("event")
            event.add("time")
            self.event = self._record(event, [(scope, column) for column in spec.events], _EVENT_STRING_SIZE)

    def _is_late(self, expr: syntax.Expr) -> bool:
        return not self._late_terms.isdisjoint(syntax.terms(expr))

    def _is_saved(self, expr: syntax.Expr) -> bool:
        return not isinstance(expr, syntax.Constant) and not self._is_late(expr)

    def _read(self, scope: Scope, expr: syntax.Expr, use: Use, string_size: int) -> Value:
        """What an expression is. If it is used at the end, this also adds what the start saves for it to the call."""
        if isinstance(scope, EndScope) and self._is_saved(expr):
            value = self._start.read(expr, use, string_size)
            self._save(value)
        else:
            value = scope.read(expr, use, string_size)
            if isinstance(scope, EndScope):
                self._save_early_parts(expr)
        self.names_cgroups |= value.node.names_cgroups
        return value

    def _save_early_parts(self, expr: syntax.Expr) -> None:
        if self._is_saved(expr):
            self._save(self._start.evaluate(expr))
        else:
            for operand in syntax.operands(expr):
                self._save_early_parts(operand)

    def _save(self, value: Value) -> None:
        """A value took one field, its fault another, and the address of a string that is read again a third."""
        assert self.call
        self.names_cgroups |= value.node.names_cgroups
        self.call.add_numbered(_size(value))
        if value.node.can_fail:
            self.call.add_numbered()
        if self._reads_strings_again and isinstance(value.node, nodes.LoadString):
            self.call.add_numbered()

    def _match(self, spec: ProbeSpec, until_scope: Scope) -> Struct:
        match = Struct("match")
        if spec.until is None:
            match.add("id")
            return match
        for expr in spec.hooks[0].key:
            match.add_numbered(_size(self._read(self._start, expr, Use.NUMBER, _STRING_SIZE)))
        if not match.fields:
            match.add_numbered()
        # The end's key had the same shape, but may be alone in naming a cgroup.
        for expr in spec.until.key:
            self._read(until_scope, expr, Use.NUMBER, _STRING_SIZE)
        return match

    def _clause(self, scope: Scope, clause: syntax.Clause) -> None:
        """A left side was read once for all the words that it is compared with, and once for all the numbers."""
        texts_by_side: dict[tuple[syntax.Expr, Use], list[str]] = {}
        for comparison in clause:
            assert comparison.constant
            use = Use.TEXT if comparison.constant.number is None else Use.NUMBER
            texts_by_side.setdefault((comparison.left, use), []).append(_filter_text(comparison))
        brackets = 2 if len(clause) > 1 else 0
        self.table_entries += len(clause) + brackets
        self.table_words += brackets
        for (left, use), texts in texts_by_side.items():
            size = _size(self._read(scope, left, use, _room(texts, _STRING_SIZE)))
            constant_words = 1 if size is None else 2 * size // WORD
            self.table_words += len(texts) * (1 + constant_words)
            self.text_size = max(self.text_size, size or 0)

    def _column_value(self, scope: Scope, column: Column, string_size: int) -> Value:
        if column.size:
            string_size = round_up(column.size + 1, WORD)
        if any(rule.low.number is None for rule in column.rules):
            room = _room([rule.low.text for rule in column.rules], string_size)
            return self._read(scope, column.value, Use.TEXT, room)
        return self._read(scope, column.value, Use.PRINT, string_size)

    def _record(self, struct: Struct, columns: Sequence[tuple[Scope, Column]], string_size: int) -> Record:
        captured = []
        for bit, (scope, column) in enumerate(columns):
            value = self._column_value(scope, column, string_size)
            assert value.printer
            position = struct.add_numbered(_size(value))
            fold_position = struct.add_numbered() if column.rules else None
            texts = [rule.text for rule in column.rules]
            if column.default is not None:
                texts.append(column.default)
            fault = None
            if value.node.can_fail:
                if "faults" not in struct.fields:
                    struct.add("faults")
                fault = list(struct.fields).index("faults"), bit
            distinct_texts = tuple(dict.fromkeys(texts))
            captured.append(CapturedColumn(column.name, value.printer, position, fold_position, distinct_texts, fault))
        return Record(struct, RecordFormat(struct.format, tuple(captured)))
