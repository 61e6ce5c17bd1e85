"""The grammar of expressions and of perf's filter language."""

from __future__ import annotations

import re

from perfbpfd.base import quantities
from perfbpfd.base.errors import Problem, suggest
from perfbpfd.decoders import decoders
from perfbpfd.language import syntax as ast
from perfbpfd.sources.terms import EVENT_TERMS, TERMS

MAX_LENGTH = 8192
MAX_STEPS = 32
MAX_STRING = 1000
POSITIONAL = tuple(f"arg{n}" for n in range(6))
KNOWN_TERMS = (*TERMS, *EVENT_TERMS, *POSITIONAL, *ast.LATE_TERMS, "ip", "period", "addr", "function")

_SAMPLED = re.compile(r"weight[123]?|ins_lat|p_stage_cyc|retire_lat|mem_\w+|phys_addr|txn|(code|data)_pgsz")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_NUMBER = r"-?[0-9][A-Za-z0-9_]*"
_COMPARISON = r"==|!=|>=|<=|>(?!>)|<|~"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""


def constant(text: str) -> ast.Constant:
    """An unquoted constant: a number, a duration (as nanoseconds), or a word."""
    number = quantities.integer(text)
    seconds = quantities.duration(text)
    if number is None and seconds is not None:
        number = int(seconds / quantities.NANOSECOND)
    if number is not None and not -(1 << 63) <= number <= quantities.U64:
        raise Problem(f"{text} does not fit in 64 bits")
    return _word(text, number)


def _word(text: str, number: int | None = None) -> ast.Constant:
    if len(text.encode(errors="replace")) > MAX_STRING:
        raise Problem(f"a string may have at most {MAX_STRING} bytes", "compare a prefix, with ~")
    return ast.Constant(text, number)


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise Problem(f"it is longer than {MAX_LENGTH} characters")
        self._text = text
        self._at = 0
        self._steps = 0

    def take(self, pattern: str) -> str | None:
        found = re.compile(rf"\s*({pattern})").match(self._text, self._at)
        if not found:
            return None
        self._at = found.end()
        return found[1]

    def need(self, pattern: str, what: str, *hints: str) -> str:
        found = self.take(pattern)
        if found is not None:
            return found
        rest = self._text[self._at :].strip()
        if rest.startswith("&&"):
            raise Problem("&& is not part of the filter language", "write a comma for AND; it binds looser than ||")
        if rest.startswith("->"):
            hints = ("write . where C has ->",)
        where = f'at "{rest:.24}"' if rest else "at the end"
        raise Problem(f'expected {what} {where} of "{self._text:.80}"', *hints)

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise Problem(f"an expression may have at most {MAX_STEPS} parts")

    def _number(self, what: str, low: int, high: int) -> int:
        text = self.need(_NUMBER, what)
        number = constant(text).number
        if number is None or not low <= number <= high:
            raise Problem(f"{text} will not do as {what}", f"write a whole number from {low} to {high}")
        return number

    def expression(self) -> ast.Expr:
        """Operators apply from left to right."""
        expr = self._postfix()
        while operator := self.take(r"\+|>>|&(?!&)"):
            self._step()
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
            self._step()
            if self.take(r"\.as\s*\("):
                name = self.need(rf"{_NAME}(?: +{_NAME}){{0,2}}(?: *\*){{0,3}}", "a type's name")
                expr = ast.Cast(expr, " ".join(name.split()))
                self.need(r"\)", '")"')
            elif self.take(r"\."):
                expr = ast.Member(expr, self.need(_NAME, "a field's name"))
            elif self.take(r"\["):
                expr = ast.Index(expr, self._number("an index", 0, 1 << 20))
                self.need(r"\]", '"]"')
            else:
                self._steps -= 1
                return expr

    def _primary(self) -> ast.Expr:
        self._step()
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
            if name not in decoders():
                raise Problem(f"unknown decoder {name}()", suggest(name, decoders()))
            expr = ast.Decode(self.expression(), name)
            self.need(r"\)", '")"', "a decoder takes one argument")
            return expr
        if _SAMPLED.fullmatch(name):
            raise Problem(
                f"{name} needs hardware sampling data, which the kernel does not show to probes",
                "use perf record",
            )
        if name == "id":
            raise Problem("id names one of perf's events, and a probe has only one", "use function to tell sites apart")
        if name not in KNOWN_TERMS:
            hint = suggest(name, KNOWN_TERMS)
            raise Problem(f'unknown term "{name:.60}"', hint, f"an argument is written args.{name:.60}")
        return ast.Term(name)

    def _comparison(self) -> ast.Comparison:
        self._steps = 0
        left = self.expression()
        operator = self.take(_COMPARISON)
        if operator is None and isinstance(left, ast.Binary) and left.operator == "&":
            assert isinstance(left.right, ast.Constant)
            return ast.Comparison(left.base, "&", left.right)
        operator = operator or self.need(_COMPARISON, "one of == != > >= < <= & ~")
        if quoted := self.take(_QUOTED):
            right = _word(re.sub(r'\\(["\\])', r"\1", quoted[1:-1]) if quoted[0] == '"' else quoted[1:-1])
        else:
            right = constant(self.need(r"""[^\s,|&()"'=<>]+""", "a value"))
            if right.text.startswith("args."):
                raise Problem(f"the right side of {operator} must be a constant, and {right} is not")
        if operator == "~" and re.search(r"[*?\[]", right.text.removesuffix("*")):
            raise Problem(f'~ matches only a prefix, and "{right}" is another kind of glob', "put one * at the end")
        if isinstance(left, ast.Term) and left.name == "cgroup" and right.number is None and operator != "~":
            right = ast.Constant("/" + right.text.removeprefix("/sys/fs/cgroup").strip("/"))
        return ast.Comparison(left, operator, right)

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
    parser = _Parser(text)
    expr = parser.expression()
    parser.need(r"\Z", "the end", "the operators are . [N] .as(TYPE) & >> +")
    return expr


def parse_filter(text: str) -> ast.Filter:
    parser = _Parser(text)
    clauses = parser.filter()
    parser.need(r"\Z", '"," or "||"', "quote a string that holds spaces")
    entries = ast.table_entries(clauses)
    if entries > ast.MAX_FILTER_ENTRIES:
        raise Problem(
            f"the filter needs {entries} entries; the limit is {ast.MAX_FILTER_ENTRIES}",
            "a comparison takes one entry, and each group of || two more",
        )
    return clauses
