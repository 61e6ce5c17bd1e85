"""Expressions, typed at one hook. This also decides which of two hooks reads each value."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from perfbpfd.base.errors import mismatch, suggest
from perfbpfd.compiler.check.constants import number_of, string_room
from perfbpfd.compiler.sites import Placement
from perfbpfd.compiler.tree import Saved, has_any_length
from perfbpfd.decoders import decoders
from perfbpfd.decoders.plain import by_type
from perfbpfd.decoders.string import is_string
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.language import access, nodes, syntax
from perfbpfd.language.nodes import Builtin, Fact, Operator
from perfbpfd.language.types import INT64, UINT64, Array, Int, Pointer, Struct, pointer_to
from perfbpfd.language.values import Printer, Value
from perfbpfd.sources.terms import EVENT_TERMS, TERMS

# For each operator of the language: its operation, and whether the result is signed, given whether each side is.
_OPERATORS: dict[str, tuple[Operator, Callable[[bool, bool], bool]]] = {
    "+": (Operator.ADD, lambda left, right: left or right),
    "&": (Operator.AND, lambda left, right: left and right),
    ">>": (Operator.SHIFT_RIGHT, lambda left, right: left),
}


class Use(enum.Enum):
    """What a value is read for. Some values can be taken in two ways, and this chooses."""

    # A `char *` is a string, and a cgroup is its id, which the daemon prints.
    PRINT = enum.auto()
    # A `char *` is an address.
    NUMBER = enum.auto()
    # To be compared with a word: a cgroup is its name.
    TEXT = enum.auto()


class Scope:
    """The terms and arguments of one hook. Everything is read at that hook."""

    def __init__(self, placement: Placement, facts: Facts, functions: Printer) -> None:
        """`functions` is the printer of the `function` term."""
        self.site = placement.site
        self.at_return = placement.at_return
        self.types = KernelTypes(facts, self.site.module)
        self._functions = functions

    def read(self, expr: syntax.Expr, use: Use, string_size: int, constants: Sequence[syntax.Constant] = ()) -> Value:
        """A value that is ready to store or compare.

        A string of no fixed length gets `string_size` bytes, or more if it needs them to be compared with `constants`.
        """
        value = self.evaluate(expr)
        if use is Use.TEXT and value.as_text:
            value = value.as_text
        if use is Use.NUMBER and value.is_number and isinstance(value.type, Pointer):
            return replace(value, printer=None)
        value = by_type(self.types, value)
        if isinstance(value.node, nodes.Bytes) and has_any_length(value.node):
            assert value.printer
            return replace(value, node=replace(value.node, size=string_room(string_size, constants, value.printer)))
        return value

    def is_read_at_start(self, expr: syntax.Expr) -> bool:
        """Whether an earlier hook reads the expression and saves it for this one."""
        return False

    def evaluate(self, expr: syntax.Expr) -> Value:
        """The value of an expression as its type has it: a `char *`, say, is still only a pointer."""
        match expr:
            case syntax.Constant(text, number):
                if number is None:
                    raise mismatch(f"{text} is not a number")
                return Value(INT64 if number < 0 else UINT64, nodes.Literal(number))
            case syntax.Term(name):
                return self.term(name)
            case syntax.Argument(name):
                return self._argument(name)
            case syntax.Member(base, name):
                return access.member(self.evaluate(base), name)
            case syntax.Index(base, position):
                return self._index(self.evaluate(base), position)
            case syntax.Cast(base, name):
                return self._cast(self.evaluate(base), name)
            case syntax.Decode(base, name):
                return decoders()[name].apply(self.types, self.evaluate(base))
            case syntax.Binary():
                return self._binary(expr)

    def term(self, name: str) -> Value:
        """The value of a term at this hook."""
        site = self.site
        if name == "function":
            return Value(UINT64, Builtin(Fact.SITE_ID), self._functions)
        if name == "latency":
            return Value(UINT64, Builtin(Fact.LATENCY))
        if name == "retval":
            if site.retval is None:
                raise mismatch(f"{site.function} returns nothing that can be read", f"it is: {site.signature}")
            return site.retval(self.types)
        if positional := re.fullmatch(r"arg(\d)", name):
            return self._positional(int(positional[1]))
        operands = {**TERMS, **EVENT_TERMS, **site.terms}
        return operands[name](self.types)

    def _need_arguments(self, what: str) -> None:
        if self.at_return and not self.site.keeps_arguments:
            raise mismatch(f"{what} is gone when {self.site.function} returns", "here only retval can be read")

    def _positional(self, position: int) -> Value:
        site = self.site
        self._need_arguments(f"arg{position}")
        if position >= len(site.positional):
            raise mismatch(f"{site.function} has no arg{position}", f"it is: {site.signature}")
        value = site.positional[position](self.types)
        # It is a number with BTF and without, so that one file means the same everywhere.
        return replace(value, type=UINT64) if is_string(value.type) else value

    def _argument(self, name: str) -> Value:
        site = self.site
        self._need_arguments(f"args.{name}")
        if not site.typed:
            raise mismatch(f"the arguments of {site.function} have no names: {site.signature}", "use arg0 to arg5")
        if name not in site.arguments:
            hint = suggest(name, site.arguments, "args.")
            raise mismatch(f'{site.function} has no argument "{name}"', f"it is: {site.signature}", hint)
        return site.arguments[name](self.types)

    def _index(self, base: Value, position: int) -> Value:
        type_ = base.type
        address = base.node.address if isinstance(base.node, nodes.LoadString) else base.node
        if not isinstance(type_, Array | Pointer) or not isinstance(address, nodes.Word):
            raise mismatch(f"a value of type {type_.spelling} has no elements")
        if isinstance(type_, Array) and 0 < type_.length <= position:
            raise mismatch(f"[{position}] is past the end of {type_.spelling}")
        element = type_.element if isinstance(type_, Array) else type_.target
        return access.load(nodes.plus(address, position * element.size), element)

    def _cast(self, base: Value, name: str) -> Value:
        target = self.types.named(name.rstrip(" *"))
        if target is None:
            raise mismatch(
                f'this kernel has no type "{name}"', "use a struct's name, or one of u8 to u64 and s8 to s64"
            )
        if base.is_bytes:
            raise mismatch(f"a value of type {base.type.spelling} cannot be cast")
        for _ in range(name.count("*")):
            target = pointer_to(target)
        if isinstance(target, Struct):
            target = pointer_to(target)
        if isinstance(target, Pointer):
            return Value(target, base.word)
        if isinstance(base.type, Array | Struct) or not isinstance(target, Int):
            return access.load(base.word, target)
        return access.typed(base.word, target)

    def _binary(self, expr: syntax.Binary) -> Value:
        left = access.need_number(self.evaluate(expr.base), expr.operator)
        if isinstance(expr.right, syntax.Constant) and expr.right.number is None:
            right = Value(UINT64, nodes.Literal(number_of(expr.right, left, self.types)))
        else:
            right = access.need_number(self.evaluate(expr.right), expr.operator)
        operator, is_result_signed = _OPERATORS[expr.operator]
        signed = is_result_signed(left.signed, right.signed)
        shifts_sign = signed and operator is Operator.SHIFT_RIGHT
        return Value(INT64 if signed else UINT64, nodes.Operation(operator, left.word, right.word, shifts_sign))


class EndScope(Scope):
    """The second of two hooks. It reads only what needs one of its late terms; the start reads and saves the rest."""

    def __init__(self, placement: Placement, facts: Facts, functions: Printer, start: Scope, is_return: bool) -> None:
        """With `is_return`, this hook is the return of the very call whose entry `start` is."""
        super().__init__(placement, facts, functions)
        self._start = start
        # A start that is itself a return has a `retval` of its own.
        self._late_terms = syntax.LATE_TERMS - {"retval"} if start.at_return else syntax.LATE_TERMS
        # Both hooks are in one thread, so a string whose page was not in memory at the first may be there now.
        self._reads_strings_again = is_return and start.site.keeps_memory
        self.saved: list[Saved] = []

    def is_late(self, expr: syntax.Expr) -> bool:
        """Whether the expression uses a term that only this hook has."""
        return not self._late_terms.isdisjoint(syntax.terms(expr))

    def is_read_at_start(self, expr: syntax.Expr) -> bool:
        return not isinstance(expr, syntax.Constant) and not self.is_late(expr)

    def read(self, expr: syntax.Expr, use: Use, string_size: int, constants: Sequence[syntax.Constant] = ()) -> Value:
        if self.is_read_at_start(expr):
            return self.save(self._start.read(expr, use, string_size, constants))
        return super().read(expr, use, string_size, constants)

    def evaluate(self, expr: syntax.Expr) -> Value:
        # Only a side of a sum can be early while the whole is late.
        if self.is_read_at_start(expr):
            return self.save(access.need_number(self._start.evaluate(expr), "+"))
        return super().evaluate(expr)

    def save(self, value: Value) -> Value:
        """Have the start save a value, once however often it is used. Returns the value as this hook finds it."""
        node = value.node
        saved = Saved(node, is_read_again=self._reads_strings_again and isinstance(node, nodes.LoadString))
        if saved not in self.saved:
            self.saved.append(saved)
        position = self.saved.index(saved)
        if isinstance(node, nodes.Bytes):
            node = nodes.SavedBytes(node.size, position, node.can_fail, saved.is_read_again)
        else:
            node = nodes.SavedWord(position, node.can_fail)
        return Value(value.type, node, value.printer)
