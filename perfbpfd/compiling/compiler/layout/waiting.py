"""The labels of a call that is still under way, as far as its start has saved them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import signed
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.layout.records import CallLayout
from perfbpfd.probes.decoders.string import MarkedText
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Corrected, SavedBytes, SavedWord
from perfbpfd.probes.language.values import Names

# The status of a read that has failed is negative.
_SIGN_BIT = 63


def _fits(raw: Any, rule: tree.NumberRule | tree.BytesRule) -> bool:
    if isinstance(rule, tree.NumberRule):
        return bool(rule.low <= (signed(raw) if rule.signed else raw) <= rule.high)
    content = raw if isinstance(raw, bytes) else raw.to_bytes(WORD, "little")
    bytewise = zip(content, rule.pattern.content, rule.pattern.mask, strict=False)
    return all((byte ^ wanted) & mask == 0 for byte, wanted, mask in bytewise)


def _show(column: CapturedColumn, fold: tree.Fold | None, row: Sequence[Any], names: Names) -> str:
    """The text of a label in a saved start. Only the end applies a label's `map`, so here the daemon does."""
    shown = column.show(row, names)
    if shown is None:
        return ""
    if fold is None:
        return str(shown)
    # The texts are numbered from 1, and 0 leaves the value as it is.
    number = next((rule.text for rule in fold.rules if _fits(row[column.position], rule)), fold.default)
    return fold.texts[number - 1] if number else str(shown)


@frozen
class WaitingLabels:
    """The format of a saved start for the struct module, and the labels in it, each with its `map`."""

    format: str
    columns: tuple[tuple[CapturedColumn, tree.Fold | None], ...]
    # Its calls are those of the threads that began them. Otherwise a key may pair them with any thread's ends.
    is_in_thread: bool

    def of(self, saved: bytes, names: Names) -> dict[str, str]:
        row = struct.unpack_from(self.format, saved)
        return {column.name: _show(column, fold, row, names) for column, fold in self.columns}


def waiting_labels(hook: tree.RecordingHook, calls: CallLayout, is_in_thread: bool) -> WaitingLabels:
    """Those of a probe's labels that need nothing of the end."""
    columns = []
    for label in (*hook.labels, *(label for metric in hook.metrics for label in metric.own_labels)):
        node = label.node.if_false if isinstance(label.node, Corrected) else label.node
        if isinstance(node, SavedWord | SavedBytes):
            fields = calls.saved[node.position]
            printer = MarkedText() if tree.may_be_cut(label.node) else label.printer
            fault = (calls.call.position(fields.fault), _SIGN_BIT) if fields.fault else None
            column = CapturedColumn(label.name, printer, calls.call.position(fields.value), fault=fault)
            columns.append((column, label.fold))
    return WaitingLabels(calls.call.format, tuple(columns), is_in_thread)
