"""Expressions, turned into C at one hook."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field, replace

from perfbpfd.base.errors import mismatch, suggest
from perfbpfd.decoders import decoders
from perfbpfd.decoders.base import need_number
from perfbpfd.decoders.plain import by_type
from perfbpfd.decoders.string import STRING_TYPE, is_string
from perfbpfd.language import syntax as ast
from perfbpfd.language.code import Code, literal, narrow
from perfbpfd.language.layout import WORD, Layout
from perfbpfd.language.types import INT64, UINT64, Array, Int, Pointer, Struct, pointer_to
from perfbpfd.language.values import Printer, Value, any_fault
from perfbpfd.sources.base import Site
from perfbpfd.sources.terms import EVENT_TERMS, TERMS


class Want(enum.Enum):
    """Which face of a value is wanted, where it has two."""

    PRINTED = enum.auto()
    NUMBER = enum.auto()  # a `char *` as an address
    WORD = enum.auto()  # a cgroup as its name


@dataclass
class Scope:
    code: Code
    site: Site
    functions: Printer
    # The program is on the site's return, where registers no longer hold the arguments.
    at_return: bool = False

    def read(self, expr: ast.Expr, want: Want, size: int) -> Value:
        """A value ready to store or compare. `size` is the room for a string of no fixed length."""
        value = self.evaluate(expr)
        if want is Want.WORD and value.as_text:
            value = value.as_text()
        if want is Want.NUMBER and isinstance(value.type, Pointer) and not value.copy:
            return replace(value, printer=None)
        value = by_type(self.code, value)
        return replace(value, size=value.size or size) if value.copy else value

    def evaluate(self, expr: ast.Expr) -> Value:
        code = self.code
        match expr:
            case ast.Constant(_, int(number)):
                return Value(INT64 if number < 0 else UINT64, literal(number))
            case ast.Constant(text):
                raise mismatch(f"{text} is not a number")
            case ast.Term(name):
                return self.term(name)
            case ast.Argument(name):
                return self._argument(name)
            case ast.Member(base, name):
                return code.member(self.evaluate(base), name)
            case ast.Index(base, position):
                return self._index(self.evaluate(base), position)
            case ast.Cast(base, name):
                return self._cast(self.evaluate(base), name)
            case ast.Decode(base, name):
                return decoders()[name].apply(code, self.evaluate(base))
            case ast.Binary():
                return self._binary(expr)

    def term(self, name: str) -> Value:
        site = self.site
        if name == "function":
            return Value(UINT64, self.code.let("SITE"), printer=self.functions)
        if name == "retval":
            if site.retval is None:
                raise mismatch(f"{site.function} returns nothing that can be read", f"it is: {site.signature}")
            return site.retval(self.code)
        if re.fullmatch(r"arg\d", name):
            return self._positional(int(name[3]))
        return {**TERMS, **EVENT_TERMS, **site.terms}[name](self.code)

    def _need_entry(self, what: str) -> None:
        if self.at_return and not self.site.keeps_arguments:
            raise mismatch(f"{what} is gone when {self.site.function} returns", "here only retval can be read")

    def _positional(self, position: int) -> Value:
        site = self.site
        self._need_entry(f"arg{position}")
        if position >= len(site.positional):
            raise mismatch(f"{site.function} has no arg{position}", f"it is: {site.signature}")
        value = site.positional[position](self.code)
        # A number with BTF and without, so that one file means the same everywhere.
        return replace(value, type=UINT64) if is_string(value.type) else value

    def _argument(self, name: str) -> Value:
        site = self.site
        self._need_entry(f"args.{name}")
        if not site.typed:
            raise mismatch(f"the arguments of {site.function} have no names: {site.signature}", "use arg0 to arg5")
        if name not in site.arguments:
            hint = suggest(name, site.arguments, "args.")
            raise mismatch(f'{site.function} has no argument "{name}"', f"it is: {site.signature}", hint)
        return site.arguments[name](self.code)

    def _index(self, base: Value, position: int) -> Value:
        type_ = base.type
        if not isinstance(type_, Array | Pointer) or not base.code:
            raise mismatch(f"a value of type {type_.spelling} has no elements")
        if isinstance(type_, Array) and 0 < type_.length <= position:
            raise mismatch(f"[{position}] is past the end of {type_.spelling}")
        element = type_.element if isinstance(type_, Array) else type_.target
        return self.code.load(f"{base.code} + {literal(position * element.size)}", element, base.fault)

    def _cast(self, base: Value, name: str) -> Value:
        target = self.code.types.named(name.rstrip(" *"))
        if target is None:
            raise mismatch(
                f'this kernel has no type "{name}"', "use a struct's name, or one of u8 to u64 and s8 to s64"
            )
        if base.copy:
            raise mismatch(f"a value of type {base.type.spelling} cannot be cast")
        for _ in range(name.count("*") or isinstance(target, Struct)):
            target = pointer_to(target)
        if isinstance(target, Pointer):
            return Value(target, base.code, base.fault)
        if isinstance(base.type, Array | Struct) or not isinstance(target, Int):
            return self.code.load(base.code, target, base.fault)
        return Value(target, self.code.let(narrow(base.code, target)), base.fault)

    def _binary(self, expr: ast.Binary) -> Value:
        left = need_number(self.evaluate(expr.base), expr.operator)
        if isinstance(expr.right, ast.Constant) and expr.right.number is None:
            right = Value(UINT64, literal(self.number(left, expr.right)))
        else:
            right = need_number(self.evaluate(expr.right), expr.operator)
        fault = any_fault(left.fault, right.fault)
        if expr.operator == ">>":
            shifted = f"({'s64' if left.signed else 'u64'}){left.code} >> {right.code}"
            return Value(INT64 if left.signed else UINT64, self.code.let(shifted), fault)
        signed = (left.signed or right.signed) if expr.operator == "+" else (left.signed and right.signed)
        result = self.code.let(f"(u64){left.code} {expr.operator} {right.code}")
        return Value(INT64 if signed else UINT64, result, fault)

    def number(self, value: Value, constant: ast.Constant) -> int:
        """What a constant means beside this value."""
        if constant.number is not None:
            return constant.number
        printer = by_type(self.code, replace(value, type=UINT64) if is_string(value.type) else value).printer
        assert printer
        found = printer.constant(constant.text)
        known = [name for name, _ in printer.constants()]
        if found is None and not known and re.fullmatch(r"[A-Za-z_]\w*", constant.text, re.ASCII):
            found = self.code.types.enumerator(constant.text)
        if found is None:
            raise mismatch(
                f'"{constant.text}" is no value of {value.type.spelling}',
                suggest(constant.text, known)
                or "write a number, or the name of a constant of one of the kernel's enums",
            )
        return found


@dataclass
class EndScope(Scope):
    """The second of two hooks. What it cannot supply itself is read at the first and carried over in `call`."""

    start: Scope | None = None
    call: Layout = field(default_factory=lambda: Layout("call"))
    # The terms that make an expression this hook's own.
    late: frozenset[str] = ast.LATE_TERMS
    # Both hooks are in one thread, so a string whose page was not in memory at the first may be now.
    rereads: bool = False

    def own(self) -> EndScope:
        """For what is written inside `until`: all of it is read here."""
        return replace(self, start=None)

    def is_late(self, expr: ast.Expr) -> bool:
        return self.start is None or isinstance(expr, ast.Constant) or bool(ast.terms(expr) & self.late)

    def term(self, name: str) -> Value:
        return Value(UINT64, "latency") if name == "latency" else super().term(name)

    def read(self, expr: ast.Expr, want: Want, size: int) -> Value:
        if self.start is None or self.is_late(expr):
            return super().read(expr, want, size)
        return self._carry(self.start.code, self.start.read(expr, want, size))

    def evaluate(self, expr: ast.Expr) -> Value:
        if self.start is None or self.is_late(expr):
            return super().evaluate(expr)
        return self._carry(self.start.code, need_number(self.start.evaluate(expr), "+"))

    def _save(self, first: Code, content: str) -> str:
        place = "F->call." + self.call.add(f"f{len(self.call.fields)}")
        first.emit(f"{place} = {content};")
        return place

    def _carry(self, first: Code, value: Value) -> Value:
        if not value.copy:
            fault = self._save(first, value.fault) if value.fault else ""
            return replace(value, code=self._save(first, value.code), fault=fault, as_text=None)
        place = "F->call." + self.call.add(f"f{len(self.call.fields)}", value.size // WORD)
        fault = value.copy(place, value.size)
        fault = self._save(first, fault) if fault else ""
        if self.rereads and value.type == STRING_TYPE:
            address = self._save(first, value.code)
            with self.code.block(f"if (FAILED({fault}) && !FAILED({address}))"):
                self.code.emit(f"{fault} = read_user_string({place}, {value.size}, {address});")

        def copy(destination: str, size: int) -> str:
            self.code.emit(f"COPY({destination}, {place}, {size});")
            return fault

        return replace(value, code="", copy=copy)
