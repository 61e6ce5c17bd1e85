"""The parser of expressions and of filters, whose language is perf's.

filter      = clause {"," clause}
clause      = comparison {"||" comparison}
comparison  = expression OPERATOR constant | expression "&" MASK
expression  = postfix {"+" postfix | ">>" NUMBER | "&" MASK}
postfix     = primary {"." NAME | "[" NUMBER "]" | ".as(" TYPE ")"}
primary     = NUMBER | TERM | "args." NAME | DECODER "(" expression ")" | "(" expression ")"
"""

from __future__ import annotations

import re

from perfbpfd.base import quantities
from perfbpfd.base.errors import Problem, suggest
from perfbpfd.base.shapes import UnexpectedValue
from perfbpfd.config.terms import KNOWN_TERMS
from perfbpfd.decoders import decoders
from perfbpfd.language import syntax as ast

__all__ = ["KNOWN_TERMS", "check_decoder", "constant", "parse_expression", "parse_filter"]

MAX_LENGTH = 8192
MAX_PARTS = 32
MAX_STRING = 1000

_SMALLEST_NUMBER = -(1 << 63)
_LARGEST_INDEX = 1 << 20
# The terms of perf's own filters that come from hardware sampling.
_HARDWARE_TERMS = re.compile(r"weight[123]?|ins_lat|p_stage_cyc|retire_lat|mem_\w+|phys_addr|txn|(code|data)_pgsz")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# Up to three words and three stars, as in "unsigned long long *".
_TYPE_NAME = rf"{_NAME}(?: +{_NAME}){{0,2}}(?: *\*){{0,3}}"
_NUMBER = r"-?[0-9][A-Za-z0-9_]*"
_ARITHMETIC = r"\+|>>|&(?!&)"
_COMPARISON = r"==|!=|>=|<=|>(?!>)|<|~"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_UNQUOTED = r"""[^\s,|&()"'=<>]+"""


def constant(text: str) -> ast.Constant:
    """Parse an unquoted constant: a number, a duration (as nanoseconds), or a word."""
    number = quantities.integer(text)
    seconds = quantities.duration(text)
    if number is None and seconds is not None:
        number = int(seconds / quantities.NANOSECOND)
    if number is not None and not _SMALLEST_NUMBER <= number <= quantities.U64:
        raise Problem(f"{text} does not fit in 64 bits")
    return _sized_constant(text, number)


def _sized_constant(text: str, number: int | None = None) -> ast.Constant:
    """A constant whose text is within the limit for strings."""
    if len(text.encode(errors="replace")) > MAX_STRING:
        raise Problem(f"a string may have at most {MAX_STRING} bytes", "compare a prefix, with ~")
    return ast.Constant(text, number)


def _unquote(quoted: str) -> str:
    """The text between the quotes. Only in double quotes does a backslash escape a quote or a backslash."""
    inside = quoted[1:-1]
    return re.sub(r'\\(["\\])', r"\1", inside) if quoted.startswith('"') else inside


def check_decoder(name: str) -> None:
    """Raise a Problem unless there is a decoder of this name."""
    if name not in decoders():
        raise Problem(f"unknown decoder {name}()", suggest(name, decoders()))


def _term(name: str) -> ast.Term:
    if name in KNOWN_TERMS:
        return ast.Term(name)
    if _HARDWARE_TERMS.fullmatch(name):
        message = f"{name} needs hardware sampling data, which the kernel does not show to probes"
        raise Problem(message, "use perf record")
    if name == "id":
        raise Problem("id names one of perf's events, and a probe has only one", "use function to tell sites apart")
    raise Problem(f'unknown term "{name:.60}"', suggest(name, KNOWN_TERMS), f"an argument is written args.{name:.60}")


class _Parser:
    """A recursive-descent parser, with one method per rule of the grammar."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise Problem(f"it is longer than {MAX_LENGTH} characters")
        self._text = text
        self._position = 0
        self._parts = 0

    def take(self, pattern: str) -> str | None:
        """Consume and return the next token if it matches the pattern."""
        found = re.compile(rf"\s*({pattern})").match(self._text, self._position)
        if not found:
            return None
        self._position = found.end()
        return found[1]

    def need(self, pattern: str, what: str, *hints: str) -> str:
        """Like `take`, but raise a Problem that says `what` was expected if the token is not there."""
        found = self.take(pattern)
        if found is not None:
            return found
        rest = self._text[self._position :].strip()
        if rest.startswith("&&"):
            raise Problem("&& is not part of the filter language", "write a comma for AND; it binds looser than ||")
        if rest.startswith("->"):
            hints = ("write . where C has ->",)
        where = f'at "{rest:.24}"' if rest else "at the end"
        raise UnexpectedValue(f'expected {what} {where} of "{self._text:.80}"', *hints, redacted=f"expected {what}")

    def _count_part(self) -> None:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise Problem(f"an expression may have at most {MAX_PARTS} parts")

    def _number(self, what: str, low: int, high: int) -> int:
        text = self.need(_NUMBER, what)
        number = constant(text).number
        if number is None or not low <= number <= high:
            raise Problem(f"{text} will not do as {what}", f"write a whole number from {low} to {high}")
        return number

    def expression(self) -> ast.Expr:
        """Parse arithmetic. All operators have the same precedence, and apply from left to right."""
        expr = self._postfix()
        while operator := self.take(_ARITHMETIC):
            self._count_part()
            right: ast.Expr
            if operator == "+":
                right = self._postfix()
            elif operator == ">>":
                right = constant(str(self._number("a shift", 0, 63)))
            else:
                right = constant(self.need(f"{_NUMBER}|{_NAME}", "a mask"))
            expr = ast.Binary(expr, operator, right)
        return expr

    def _postfix(self) -> ast.Expr:
        expr = self._primary()
        while True:
            if self.take(r"\.as\s*\("):
                type_name = self.need(_TYPE_NAME, "a type's name")
                expr = ast.Cast(expr, " ".join(type_name.split()))
                self.need(r"\)", '")"')
            elif self.take(r"\."):
                expr = ast.Member(expr, self.need(_NAME, "a field's name"))
            elif self.take(r"\["):
                expr = ast.Index(expr, self._number("an index", 0, _LARGEST_INDEX))
                self.need(r"\]", '"]"')
            else:
                return expr
            self._count_part()

    def _primary(self) -> ast.Expr:
        self._count_part()
        if self.take(r"\("):
            expr = self.expression()
            self.need(r"\)", '")"', "brackets group only arithmetic; in a filter, || binds tighter than the comma")
            return expr
        if text := self.take(_NUMBER):
            if constant(text).number is None:
                raise Problem(f"{text} is not a number")
            return constant(text)
        name = self.need(_NAME, "a term such as pid, or args.NAME")
        if name == "args":
            self.need(r"\.", '"." and an argument\'s name')
            return ast.Argument(self.need(_NAME, "an argument's name"))
        if self.take(r"\("):
            check_decoder(name)
            expr = ast.Decode(self.expression(), name)
            self.need(r"\)", '")"', "a decoder takes one argument")
            return expr
        return _term(name)

    def _right_side(self, operator: str) -> ast.Constant:
        if quoted := self.take(_QUOTED):
            right = _sized_constant(_unquote(quoted))
        else:
            right = constant(self.need(_UNQUOTED, "a value"))
            if right.text.startswith("args."):
                raise Problem(f"the right side of {operator} must be a constant, and {right} is not")
        if operator == "~" and re.search(r"[*?\[]", right.text.removesuffix("*")):
            raise Problem(f'~ matches only a prefix, and "{right}" is another kind of glob', "put one * at the end")
        return right

    def _comparison(self) -> ast.Comparison:
        self._parts = 0
        left = self.expression()
        operator = self.take(_COMPARISON)
        if operator is None and isinstance(left, ast.Binary) and left.operator == "&":
            # `flags & MASK` by itself is a test for any bit in common, which was just read as arithmetic.
            assert isinstance(left.right, ast.Constant)
            return ast.Comparison(left.base, "&", left.right)
        operator = operator or self.need(_COMPARISON, "one of == != > >= < <= & ~")
        return ast.Comparison(left, operator, self._right_side(operator))

    def filter(self) -> ast.Filter:
        clauses = []
        while True:
            clause = [self._comparison()]
            while self.take(r"\|\|"):
                clause.append(self._comparison())
            clauses.append(tuple(clause))
            if not self.take(","):
                return tuple(clauses)


def parse_expression(text: str) -> ast.Expr:
    """Parse a whole text as one expression, or raise a Problem."""
    parser = _Parser(text)
    expr = parser.expression()
    parser.need(r"\Z", "the end", "the operators are . [N] .as(TYPE) & >> +")
    return expr


def parse_filter(text: str) -> ast.Filter:
    """Parse a whole text as a filter, or raise a Problem."""
    parser = _Parser(text)
    clauses = parser.filter()
    parser.need(r"\Z", '"," or "||"', "quote a string that holds spaces")
    return within_limit(clauses)


def within_limit(clauses: ast.Filter) -> ast.Filter:
    """The filter, if it fits the filter's table. Otherwise this raises a Problem."""
    entries = ast.table_entries(clauses)
    if entries > ast.MAX_FILTER_ENTRIES:
        raise Problem(
            f"the filter needs {entries} entries; the limit is {ast.MAX_FILTER_ENTRIES}",
            "a comparison takes one entry, and each group of || two more",
        )
    return clauses
