"""Expressions, typed at one hook."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import field, replace

from perfbpfd.base.errors import UnknownName, mismatch, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.arithmetic import calculated
from perfbpfd.compiling.compiler.check.conditional import check_conditional
from perfbpfd.compiling.compiler.check.constants import STRING_SIZE, Use, number_of, string_room
from perfbpfd.compiling.compiler.check.stacks import user_stack
from perfbpfd.compiling.compiler.sites import Placement
from perfbpfd.compiling.compiler.tree import has_any_length
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.ksym import profile_stack
from perfbpfd.probes.decoders.plain import Named, by_type
from perfbpfd.probes.decoders.string import STRING_TYPE, Text, address_to_fold, counted_string, is_string
from perfbpfd.probes.decoders.usym import UserStack
from perfbpfd.probes.language import access, nodes, syntax
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.nodes import Builtin, Fact
from perfbpfd.probes.language.routes import segments_of
from perfbpfd.probes.language.types import (
    BUILTIN_INTS,
    INT64,
    REGISTER,
    RESULT_REGISTER,
    UINT64,
    Array,
    Int,
    Pointer,
    Struct,
    StructInPieces,
    Variable,
    pointer_to,
)
from perfbpfd.probes.language.values import Printer, Value
from perfbpfd.probes.sources.interrupts import bystander_test, in_interrupt
from perfbpfd.probes.sources.terms import EVENT_TERMS, TASK_TERMS, TERMS, outside_interrupts
from perfbpfd.probes.sources.variables import variable

# A program looks at each element before the one that it wants.
_LONGEST_VECTOR = 1024


@frozen
class ProbeContext:
    """What all the scopes of one probe share."""

    facts: Facts
    # The printer of the `function` term.
    functions: Printer
    decoders: Mapping[str, Decoder] = field(default_factory=decoders)
    # Whether every `~` gets the code to search, so that its pattern can change to any other with no new program.
    all_search: bool = False
    # The room for a label's string, unless the label has a `size`.
    label_size: int = STRING_SIZE
    # The types of its sites differ, so their numbers must all be kept and printed in one way.
    has_mixed_types: bool = False


def _number(number: int) -> Value:
    return Value(INT64 if number < 0 else UINT64, nodes.Literal(number))


def _next_word(expr: syntax.Expr) -> syntax.Expr | None:
    """The argument or result after this one. Go passes a string's length there."""
    match expr:
        case syntax.Term(name) if positional := re.fullmatch(r"arg(\d+)", name):
            return syntax.Term(f"arg{int(positional[1]) + 1}")
        case syntax.Term("retval"):
            return syntax.Index(expr, 1)
        case syntax.Index(syntax.Term("retval"), position):
            return syntax.Index(expr.base, position + 1)
    return None


class Scope:
    """The terms and arguments of one hook. Everything is read at that hook."""

    def __init__(self, placement: Placement, context: ProbeContext) -> None:
        self.site = placement.site
        self.at_return = placement.at_return
        self.exit = placement.exit
        self.types: access.Types = KernelTypes(context.facts, self.site.module)
        self.context = context

    def on_trial(self) -> Scope:
        """A scope in which to find out what an expression is, without that having it read."""
        return self

    def with_any_task(self) -> Scope:
        """A scope whose terms are the running task's even in an interrupt. That is enough to pair two hits."""
        scope = copy.copy(self)
        scope.site = replace(self.site, may_interrupt=False)
        return scope

    def read(self, expr: syntax.Expr, use: Use, string_size: int, constants: Sequence[syntax.Constant] = ()) -> Value:
        """A value that is ready to store or compare.

        A string of no fixed length gets `string_size` bytes, or more if it needs them to be compared with `constants`.
        """
        if isinstance(expr, syntax.Conditional):
            return check_conditional(self, expr, use, string_size, constants)
        if isinstance(expr, syntax.Timed):
            return self.read(expr.base, use, string_size, constants)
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
            case syntax.Constant():
                return _number(number_of(expr, _number(0), self.types))
            case syntax.Quoted(text):
                content = Text().encode(text)
                return Value(STRING_TYPE, nodes.bytes_from(content.ljust(round_up(len(content), WORD), b"\0")), Text())
            case syntax.Global(name):
                return self._variable(name, is_cast=False)
            case syntax.Cast(syntax.Global(name) as base, type_name) if not self.is_read_at_start(base):
                return self._cast(self._variable(name, is_cast=True), type_name)
            case syntax.Magnitude(base):
                value = self.evaluate(base)
                is_checked = value.is_untyped or (self.context.has_mixed_types and value.is_number)
                return replace(value, node=nodes.Unambiguous(value.word, value.is_untyped)) if is_checked else value
            case syntax.Timed(base):
                return self.evaluate(base)
            case syntax.Conditional():
                return self.read(expr, Use.NUMBER, STRING_SIZE)
            case syntax.Term(name):
                return access.referred_to(self.term(name))
            case syntax.Argument(name):
                return access.referred_to(self.argument(name))
            case syntax.Member(base, name):
                return access.referred_to(access.member(self.evaluate(base), name))
            case syntax.Index(syntax.Term("retval"), position) if self.site.result_words:
                return self._result(position)
            case syntax.Index(base, position):
                return self._index(self.evaluate(base), position)
            case syntax.Cast(base, name):
                return self._cast(self.evaluate(base), name)
            case syntax.Decode(base, "str") if (length := _next_word(base)) and self._is_go_word(base):
                return self.evaluate(syntax.Counted(base, length))
            case syntax.Decode(base, name):
                return self._decoded(name, base)
            case syntax.Counted(base, length):
                return counted_string(self.evaluate(base), self.evaluate(length))
            case syntax.Routed():
                return self._routed(expr)
            case syntax.Binary():
                return self._binary(expr)

    def _routed(self, expr: syntax.Routed) -> Value:
        path = address_to_fold(self.types, self.evaluate(expr.base), "`routes`")
        texts = tuple((text, number) for number, text in enumerate((expr.default, *expr.routes)))
        return Value(UINT64, nodes.RouteNumber(path, tuple(map(segments_of, expr.routes))), Named(texts))

    def _is_go_word(self, expr: syntax.Expr) -> bool:
        return self.site.is_go and self.on_trial().evaluate(expr).is_number

    def _variable(self, name: str, is_cast: bool) -> Value:
        return variable(name, self.site, self.context.facts, self._address_of_site, is_cast)

    def _of_call(self, value: Value) -> Value:
        """An argument or a result, as all of the probe's sites can have it."""
        value = replace(value, is_untyped=value.type in (REGISTER, RESULT_REGISTER))
        if not (self.context.has_mixed_types and value.is_number):
            return value
        is_plain = isinstance(value.type, Int) and not value.type.enumerators
        node = value.word if value.word.can_fail else nodes.FailUnlessZero(nodes.Literal(0), value.word)
        return replace(value, type=INT64 if is_plain else value.type, node=node)

    def _address_of_site(self) -> Value:
        if self.at_return:
            hint = "read it where the probe starts, or at the end of a probe that has seen the entry"
            raise mismatch("a binary's variable cannot be found from a return alone", hint)
        return self.term("ip")

    def _result(self, position: int) -> Value:
        """`retval[N]` of a user function: one of the registers that hold its result."""
        if position >= len(self.site.result_words):
            raise mismatch(f"{self.site.function} returns at most {len(self.site.result_words)} words in registers")
        return self._of_call(self.site.result_words[position](self.types))

    def _decoded(self, name: str, argument: syntax.Expr) -> Value:
        return self.context.decoders[name].apply(self.types, self.evaluate(argument))

    def term(self, name: str) -> Value:
        """The value of a term at this hook."""
        site = self.site
        if name == "function":
            return Value(UINT64, Builtin(Fact.SITE_ID), self.context.functions)
        if name == "latency":
            return Value(UINT64, Builtin(Fact.LATENCY))
        if name == "ustack":
            return Value(UINT64, self.user_stack(), UserStack())
        if name == "retval":
            if site.retval is None:
                raise mismatch(f"{site.function} returns nothing that can be read", f"it is: {site.signature}")
            return replace(self._of_call(site.retval(self.types)), is_kernel_result=site.is_kernel_function)
        if positional := re.fullmatch(r"arg(\d+)", name):
            return self._positional(int(positional[1]))
        if name in TASK_TERMS and (test := bystander_test(site, self.context.facts)):
            return outside_interrupts(name, test, self.types)
        if name == "in_interrupt" and (test := in_interrupt(site, self.context.facts)):
            return Value(UINT64, nodes.equals(nodes.equals(test, 0), 0))
        operands = {**TERMS, **EVENT_TERMS, **site.terms, **(self.exit.terms if self.exit else {})}
        if name not in operands:
            raise mismatch(f"{site.function} cannot supply {name}")
        return operands[name](self.types)

    @property
    def has_returned(self) -> bool:
        return self.exit is not None and self.exit.has_returned

    def _returned_from(self) -> nodes.Word | None:
        """As in nodes.UserStack."""
        return nodes.Literal(0) if self.has_returned and not self.site.is_kernel_function else None

    def user_stack(self) -> nodes.UserStack:
        stack = user_stack(self.types, self.context.facts.machine, self._returned_from())
        in_interrupt = bystander_test(self.site, self.context.facts)
        # Each process of Node's loses its hits until a program has been loaded for it.
        return replace(stack, in_interrupt=in_interrupt, may_be_interpreted=not self.site.entry.waits_for_start)

    def profile_stack(self, at_start: bool) -> tuple[Value, Value]:
        """For a profile: the kernel's function that the walk may miss, or empty text; and the kernel's stack."""
        stack = profile_stack(self.term("stack"), has_machinery=self.site.entry.sampled_cpu is None)
        if self.site.is_kernel_function and self.site.entry.btf_id:
            # Whether a trampoline leaves its function on the stack depends on the kernel.
            return self.context.decoders["ksym"].apply(self.types, self.term("ip")), stack
        if self.site.is_kernel_function and self.has_returned:
            return self.term("function"), stack
        return Value(UINT64, nodes.Literal(0), Named((("", 0),))), stack

    def _need_arguments(self, what: str) -> None:
        if self.at_return and not self.site.keeps_arguments:
            raise mismatch(f"{what} is gone when {self.site.function} returns", "here only retval can be read")

    def _positional(self, position: int) -> Value:
        site = self.site
        self._need_arguments(f"arg{position}")
        if position >= len(site.positional):
            raise mismatch(f"{site.function} has no arg{position}", f"it is: {site.signature}")
        value = self._of_call(site.positional[position](self.types))
        # It is a number with BTF and without, so that one file means the same everywhere.
        return replace(value, type=UINT64) if is_string(value.type) else value

    def argument(self, name: str) -> Value:
        """`args.NAME`, as it is passed."""
        site = self.site
        self._need_arguments(f"args.{name}")
        if not site.typed:
            raise mismatch(f"the arguments of {site.function} have no names: {site.signature}", "use arg0 to arg5")
        if name not in site.arguments:
            hint = suggest(name, site.arguments, "args.")
            what = "a request" if site.late_arguments else site.function
            raise UnknownName(name, f'{what} has no argument "{name}"', f"it is: {site.signature}", hint)
        return self._of_call(site.arguments[name](self.types))

    def _index(self, base: Value, position: int) -> Value:
        type_ = base.type
        address = base.node.address if isinstance(base.node, nodes.LoadString) else base.node
        if not isinstance(type_, Array | Pointer) or not isinstance(address, nodes.Word):
            raise mismatch(f"a value of type {type_.spelling} has no elements")
        if isinstance(type_, Variable):
            raise mismatch(f"{type_.spelling} has no elements", "say what it is first, as in .as(u64 *)")
        if isinstance(type_, Array) and 0 < type_.length <= position:
            raise mismatch(f"[{position}] is past the end of {type_.spelling}")
        element = type_.element if isinstance(type_, Array) else type_.target
        if position and not element.size and isinstance(element, Struct):
            raise mismatch(
                f"the size of {element.spelling} is not known here", "cast it to its type, as in .as(TYPE *)"
            )
        if position and isinstance(type_, Pointer) and isinstance(element, Pointer) and is_string(element):
            # What follows the NULL of a program's arguments is its environment.
            if position > _LONGEST_VECTOR:
                raise mismatch(f"[{position}] is too far into a vector of strings; the limit is {_LONGEST_VECTOR}")
            return Value(element, nodes.InVector(address, position))
        return access.load(nodes.plus(address, position * element.size), element)

    def _cast(self, base: Value, name: str) -> Value:
        plain, program = name.rstrip(" *"), self.site.program_types
        own = program.named(plain) if program and plain not in BUILTIN_INTS else None
        target = own or self.types.named(plain)
        if target is None:
            lacking = (
                "neither the program's debug information nor this kernel has a" if program else "this kernel has no"
            )
            raise mismatch(f'{lacking} type "{name}"', "use a struct's name, or one of u8 to u64 and s8 to s64")
        if base.is_bytes or isinstance(base.type, StructInPieces):
            raise mismatch(f"a value of type {base.type.spelling} cannot be cast")
        for _ in range(name.count("*")):
            target = pointer_to(target)
        if isinstance(base.type, Variable):
            return access.load(base.word, target)
        if isinstance(target, Struct):
            target = pointer_to(target)
        if isinstance(target, Pointer):
            return Value(target, base.word)
        if isinstance(base.type, Array | Struct) or not isinstance(target, Int):
            return access.load(base.word, target)
        return replace(access.typed(base.word, target), is_kernel_result=base.is_kernel_result)

    def _operand(self, expr: syntax.Expr, other: syntax.Expr, operator: str) -> Value:
        """One side of an operator. A name means what it would in a comparison with the other side."""
        if isinstance(expr, syntax.Constant) and expr.number is None and not isinstance(other, syntax.Constant):
            beside = access.need_number(self.on_trial().evaluate(other), operator)
            return _number(number_of(expr, beside, self.types))
        return access.need_number(self.evaluate(expr), operator)

    def _binary(self, expr: syntax.Binary) -> Value:
        left = self._operand(expr.base, expr.right, expr.operator)
        return calculated(left, expr.operator, self._operand(expr.right, expr.base, expr.operator))
