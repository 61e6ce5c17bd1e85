"""Expressions at the second of two hooks. This decides which of the two reads each value."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.constants import Use
from perfbpfd.compiling.compiler.check.scope import ProbeContext, Scope
from perfbpfd.compiling.compiler.sites import Placement
from perfbpfd.probes.decoders.string import is_string
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.access import referred_to, refers_to_number
from perfbpfd.probes.language.types import UINT64, Pointer, StructInPieces
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.terms import EVENT_TERMS, TERMS


class EndScope(Scope):
    """The second of two hooks. What it does not read itself, the start reads and saves for it."""

    def __init__(
        self,
        placement: Placement,
        context: ProbeContext,
        start: Scope,
        is_return: bool,
        follows_pointers: bool,
        may_be_elsewhere: bool = False,
    ) -> None:
        """With `is_return`, this hook is the return of the very call whose entry `start` is.

        With `follows_pointers`, it reads all memory itself, through the arguments that the start saved.
        With `may_be_elsewhere` it may run in another thread, so the user stack is the start's.
        """
        super().__init__(placement, context)
        self._start = start
        # A start that is itself a return has a `retval` of its own.
        self._late_terms = syntax.LATE_TERMS - {"retval"} if start.at_return else syntax.LATE_TERMS
        self._is_return = is_return
        self._follows_pointers = follows_pointers
        self._may_be_elsewhere = may_be_elsewhere
        self._is_inside_exit = False
        # Both hooks are in one thread, so a string whose page was not in memory at the first may be there now.
        self._reads_strings_again = is_return and start.site.keeps_memory
        self.saved: list[tree.Saved] = []

    def on_trial(self) -> Scope:
        trial = copy.copy(self)
        trial.saved = list(self.saved)
        return trial

    def _inside_exit(self) -> EndScope:
        inside = copy.copy(self)
        inside._is_inside_exit = inside._follows_pointers = True
        return inside

    def is_late(self, expr: syntax.Expr) -> bool:
        """Whether this hook has to read any part of the expression."""
        match expr:
            case syntax.Constant() | syntax.Quoted():
                return False
            case syntax.Timed(moment=moment):
                return moment == syntax.EXIT
            case syntax.Argument(name) if name in self.site.late_arguments:
                return True
            case syntax.Term(name):
                # A stack is too large to save, and only the calls that pass the filter should pay for one.
                return name in (*self._late_terms, "ustack") or (
                    self._is_inside_exit and name in (*TERMS, *EVENT_TERMS)
                )
        return (self._follows_pointers and self._reads_memory(expr)) or any(map(self.is_late, syntax.operands(expr)))

    def _reads_memory(self, expr: syntax.Expr) -> bool:
        """Whether the outermost step of an expression may read memory."""
        match expr:
            case syntax.Argument():
                type_ = self._start.argument(expr.name).type
                return refers_to_number(type_) or (isinstance(type_, Pointer) and is_string(type_))
            case syntax.Cast(name=name):
                return name.endswith("*")
            case syntax.Member(syntax.Argument() as base):
                return not isinstance(self._start.evaluate(base).type, StructInPieces)
        return isinstance(
            expr, syntax.Member | syntax.Index | syntax.Decode | syntax.Counted | syntax.Routed | syntax.Global
        )

    def is_read_at_start(self, expr: syntax.Expr) -> bool:
        is_constant = all(isinstance(part, syntax.Constant | syntax.Quoted) for part in _leaves(expr))
        return not is_constant and not self.is_late(expr)

    def read(self, expr: syntax.Expr, use: Use, string_size: int, constants: Sequence[syntax.Constant] = ()) -> Value:
        if self.is_read_at_start(expr):
            # Whoever asks for the entry must not get what the function has written since.
            may_read_again = syntax.ENTRY not in syntax.moments(expr)
            return self._corrected(expr, self.save(self._start.read(expr, use, string_size, constants), may_read_again))
        if isinstance(expr, syntax.Timed):
            return self._inside_exit().read(expr.base, use, string_size, constants)
        return super().read(expr, use, string_size, constants)

    def _corrected(self, expr: syntax.Expr, saved: Value) -> Value:
        """An argument that the start has saved, or the text that stands for it where the end shows it to be wrong."""
        if not isinstance(expr, syntax.Argument) or expr.name not in self.site.corrections:
            return saved
        assert isinstance(saved.node, nodes.Bytes)
        (flag, text), size = self.site.corrections[expr.name], saved.node.size
        instead = nodes.bytes_from(text.encode().ljust(size, b"\0"))
        return replace(
            saved, node=nodes.Corrected(size, self.evaluate(syntax.Argument(flag)).word, instead, saved.node)
        )

    def evaluate(self, expr: syntax.Expr) -> Value:
        if isinstance(expr, syntax.Argument) and expr.name in self.site.late_arguments:
            return self.site.late_arguments[expr.name](self.types)
        if isinstance(expr, syntax.Argument) and not self.is_read_at_start(expr):
            return referred_to(self.save(self._start.argument(expr.name)))
        if self.is_read_at_start(expr):
            value = self._start.evaluate(expr)
            if not value.is_number:
                hint = "only a number or a pointer can be kept for it; read all of the expression at one moment"
                raise mismatch(f"{expr} is a {value.type.spelling}, which is gone at the end", hint)
            return self.save(value)
        if isinstance(expr, syntax.Timed):
            return self._inside_exit().evaluate(expr.base)
        return super().evaluate(expr)

    def _address_of_site(self) -> Value:
        return self.evaluate(syntax.Term("ip"))

    def _returned_from(self) -> nodes.Word | None:
        unknown = super()._returned_from()
        return self._address_of_site().word if unknown and self._is_return else unknown

    def user_stack(self) -> nodes.UserStack:
        if self._may_be_elsewhere:
            kept = self.save(Value(UINT64, nodes.KeptStack(self._start.user_stack())))
            return nodes.UserStack((), (), None, kept_as=kept.word)
        if self._is_return and self.site.entry.copy:
            # All sites and exits must save the same, whichever of them need it.
            self._address_of_site()
        return super().user_stack()

    def profile_stack(self, at_start: bool) -> tuple[Value, Value]:
        if not at_start:
            return super().profile_stack(at_start)
        function, stack = self._start.profile_stack(at_start)
        return self.save(function), self.save(stack)

    def save(self, value: Value, may_read_again: bool = True) -> Value:
        """Have the start save a value, once however often it is used. Returns the value as this hook finds it."""
        node = value.node
        is_read_again = may_read_again and self._reads_strings_again and isinstance(node, nodes.LoadString)
        saved = tree.Saved(node, is_read_again)
        if saved not in self.saved:
            self.saved.append(saved)
        position = self.saved.index(saved)
        if isinstance(node, nodes.Bytes):
            node = nodes.SavedBytes(node.size, position, node.can_fail, is_read_again, tree.may_be_cut(node))
        else:
            # With `until`, the end must be the same for all starts, of which only some may know this.
            is_mapped = self._is_return and _is_mapped(node)
            node = nodes.SavedWord(position, node.can_fail, is_mapped)
        return replace(value, node=node, as_text=None)


def _is_mapped(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Mapped) or (isinstance(node, nodes.FailUnlessZero) and _is_mapped(node.value))


def _leaves(expr: syntax.Expr) -> list[syntax.Expr]:
    return [part for part in syntax.walk(expr) if not syntax.operands(part)]
