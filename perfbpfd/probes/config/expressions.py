"""The parser of expressions and of filters, whose language is perf's.

filter      = clause {"," clause}
clause      = comparison {"||" comparison}
comparison  = expression OPERATOR (constant | expression) | expression "&" product
expression  = sum ["if" comparison "else" expression]
sum         = product {("+" | "-" | "&" | "|" | "^" | "<<" | ">>") product}
product     = postfix {("*" | "/" | "%") postfix}
postfix     = primary {"." NAME | "[" NUMBER "]" | ".as(" TYPE ")"} | "-" postfix
primary     = NUMBER | CONSTANT | STRING | TERM | "args." NAME | "global(" NAME ")"
            | (DECODER | "entry" | "exit") "(" expression ")" | "str(" expression "," expression ")"
            | "(" expression ")"
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from perfbpfd.base import quantities
from perfbpfd.base.errors import Problem, suggest
from perfbpfd.base.shapes import UnexpectedValue
from perfbpfd.probes.config.terms import KNOWN_TERMS
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.language import syntax as ast
from perfbpfd.probes.sources.terms import OWNERS

MAX_LENGTH = 8192
MAX_PARTS = 32
MAX_STRING = 1000
# The longest suffix or part of a string that a pattern can look for.
MAX_NEEDLE = 127

_SMALLEST_NUMBER = -(1 << 63)
_LARGEST_INDEX = 1 << 20
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# With the path that C++, Rust or Go put before it.
_VARIABLE = r"[A-Za-z_](?:[A-Za-z0-9_./-]|::){0,500}"
# Up to three words and three stars, as in "unsigned long long *". The last word may have scopes.
_TYPE_NAME = rf"(?:{_NAME} +){{0,2}}{_VARIABLE}(?: *\*){{0,3}}"
_NUMBER = r"-?[0-9][A-Za-z0-9_]*"
_LOOSE_OPERATORS = r"\+|-(?!>)|<<|>>|\^|&(?!&)|\|(?!\|)"
_PRECEDENCE_IN_C = {"|": 1, "^": 2, "&": 3, "<<": 4, ">>": 4, "+": 5, "-": 5}
_COMPARISON = r"==|!=|>=|<=|>(?!>)|<(?!<)|~|!~"
_END_OF_COMPARISON = r"(?=\s*(?:,|\|\||&&|\Z)|\s+else\b)"
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
_UNQUOTED = r"""[^\s,|&()"'=<>]+"""
# The terms that print as names, so that a word beside them is a name too.
_NAMING_TERMS = ("comm", *OWNERS, "function")
_NAME_OF_A_TASK = re.compile(r"(task(\.\w+)*\.)?comm")


class _NeedsBrackets(Problem):
    """An expression means one thing from left to right, and another in C."""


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
        raise Problem(f"unknown decoder {name}()", suggest(name, [*decoders(), "global", ast.ENTRY, ast.EXIT]))


def _term(name: str) -> ast.Term:
    if name in KNOWN_TERMS:
        return ast.Term(name)
    if name == "id":
        raise Problem("id names one of perf's events, and a probe has only one", "use function to tell sites apart")
    raise Problem(f'unknown term "{name:.60}"', suggest(name, KNOWN_TERMS), f"an argument is written args.{name:.60}")


def _is_name_of_constant(name: str) -> bool:
    """The kernel writes its constants in capitals. PID is more likely a term in the wrong case."""
    has_prefix_in_capitals = re.match(r"[A-Z]+_", name) is not None
    return (name.isupper() or has_prefix_in_capitals) and name.lower() not in KNOWN_TERMS


def _compared_with_word(left: ast.Expr, operator: str, word: ast.Constant) -> ast.Comparison:
    """A comparison whose right side is one unquoted word. `arg0 == pid` has two terms, but `comm == time` only one."""
    try:
        right = parse_expression(word.text)
    except _NeedsBrackets:
        raise
    except Problem:
        right = word
    if isinstance(right, ast.Constant):
        return ast.Comparison(left, operator, word)
    as_expression = ast.Comparison(left, operator, right)
    if operator not in ("==", "!=") or _NAME_OF_A_TASK.fullmatch(word.text):
        return as_expression
    match left.base if isinstance(left, ast.Timed) else left:
        case ast.Decode(name=name) if name == word.text:
            return as_expression
        case ast.Decode(name=name):
            return ast.Comparison(left, operator, word) if decoders()[name].prints_names else as_expression
        case ast.Term(name):
            return ast.Comparison(left, operator, word) if name in _NAMING_TERMS else as_expression
        case ast.Counted():
            return ast.Comparison(left, operator, word)
        case ast.Binary():
            return as_expression
    return replace(as_expression, word=word)


def _grouped_as_in_c(operands: list[ast.Expr], operators: list[str]) -> ast.Expr:
    """The tree that C makes of operands with these operators between them. Its root is the last of the loosest."""
    if not operators:
        return operands[0]
    root = min(reversed(range(len(operators))), key=lambda position: _PRECEDENCE_IN_C[operators[position]])
    left = _grouped_as_in_c(operands[: root + 1], operators[:root])
    return ast.Binary(left, operators[root], _grouped_as_in_c(operands[root + 1 :], operators[root + 1 :]))


@functools.cache
def _token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*({pattern})")


class _Parser:
    """A recursive-descent parser, with one method per rule of the grammar."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise Problem(f"it is longer than {MAX_LENGTH} characters")
        self._text = text
        self._position = 0
        self._parts = 0

    def sees(self, pattern: str) -> str | None:
        """The next token if it matches the pattern, without consuming it."""
        found = _token(pattern).match(self._text, self._position)
        return found[1] if found else None

    def take(self, pattern: str) -> str | None:
        """Consume and return the next token if it matches the pattern."""
        found = _token(pattern).match(self._text, self._position)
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
        if_true = self._sum()
        if not self.take(r"if\b"):
            return if_true
        self._count_part()
        condition = self._comparison()
        self.need(r"else\b", '"else"', "a conditional is: A if COMPARISON else B")
        return ast.Conditional(if_true, condition, self.expression())

    def _sum(self) -> ast.Expr:
        """These operators apply from left to right. Where C would group them otherwise, brackets must decide."""
        start, expr = self._position, self._product()
        operands, operators = [expr], []
        while operator := self.take(_LOOSE_OPERATORS):
            self._count_part()
            right = self._mask() if operator == "&" else self._product()
            if operator in ("<<", ">>") and isinstance(right, ast.Constant) and right.number is not None:
                if not 0 <= right.number < 64:
                    raise Problem(f"{right} will not do as a shift", "write a whole number from 0 to 63")
                right = constant(str(right.number))
            expr = ast.Binary(expr, operator, right)
            operands.append(right)
            operators.append(operator)
        if (in_c := _grouped_as_in_c(operands, operators)) != expr:
            raise _NeedsBrackets(
                f'"{self._text[start : self._position].strip()}" needs brackets, since C would group it otherwise',
                f"to go from left to right, write {str(expr)[1:-1]}",
                f"to group it as C does, write {str(in_c)[1:-1]}",
            )
        return expr

    def _mask(self) -> ast.Expr:
        """After `&`, any name that is not the language's own is a constant, even in lower case."""
        before = self._position
        name = self.take(rf"{_NAME}\b(?!\s*[(.*/%])")
        if name and name not in KNOWN_TERMS:
            return constant(name)
        self._position = before
        return self._product()

    def _product(self) -> ast.Expr:
        expr = self._postfix()
        while operator := self.take(r"[*/%]"):
            self._count_part()
            expr = ast.Binary(expr, operator, self._postfix())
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
        if self.take(r"-(?!>)"):
            return ast.Binary(constant("0"), "-", self._postfix())
        if quoted := self.take(_QUOTED):
            return ast.Quoted(_sized_constant(_unquote(quoted)).text)
        name = self.need(_NAME, "a term such as pid, or args.NAME")
        if name == "args":
            self.need(r"\.", '"." and an argument\'s name')
            return ast.Argument(self.need(_NAME, "an argument's name"))
        if self.take(r"\("):
            expr = self._call(name)
            self.need(r"\)", '")"', f"{name}() takes one argument")
            return expr
        return constant(name) if _is_name_of_constant(name) else _term(name)

    def _call(self, name: str) -> ast.Expr:
        if name == "global":
            return ast.Global(self.need(_VARIABLE, "a variable's name"))
        if name in (ast.ENTRY, ast.EXIT):
            return ast.Timed(self.expression(), name)
        check_decoder(name)
        argument = self.expression()
        if name == "str" and self.take(","):
            return ast.Counted(argument, self.expression())
        return ast.Decode(argument, name)

    def _constant(self) -> ast.Constant:
        if quoted := self.take(_QUOTED):
            return _sized_constant(_unquote(quoted))
        return constant(self.need(_UNQUOTED, "a value"))

    def _pattern(self, operator: str) -> ast.Constant:
        pattern = self._constant()
        if pattern.text.startswith("args."):
            raise Problem(f"the right side of {operator} must be a constant, and {pattern} is not")
        core = pattern.text.removesuffix("*").removeprefix("*")
        if re.search(r"[*?\[]", core):
            hint = "put * only at the start, at the end or at both"
            raise Problem(f'{operator} matches a prefix, a suffix or a part, and "{pattern}" is another glob', hint)
        if pattern.text.startswith("*") and len(core.encode(errors="replace")) > MAX_NEEDLE:
            raise Problem(f"after a leading *, a pattern may have at most {MAX_NEEDLE} bytes", "look for less of it")
        return pattern

    def _compared_with(self, left: ast.Expr, operator: str) -> ast.Comparison:
        """Parse a right side, which may be a constant or an expression."""
        if operator in ("~", "!~"):
            return ast.Comparison(left, operator, self._pattern(operator))
        if self.sees(_QUOTED + _END_OF_COMPARISON):
            return ast.Comparison(left, operator, self._constant())
        if not self.sees(r"args\.") and (word := self.take(_UNQUOTED + _END_OF_COMPARISON)):
            return _compared_with_word(left, operator, constant(word))
        first = self.sees(rf"{_NAME}\b(?!\s*\()")
        if first and first != "args" and first not in KNOWN_TERMS and not _is_name_of_constant(first):
            # It is a string with a space or an operator in it, and the caller will ask for quotes.
            return ast.Comparison(left, operator, self._constant())
        return ast.Comparison(left, operator, self.expression())

    def _comparison(self) -> ast.Comparison:
        left = self.expression()
        operator = self.take(_COMPARISON)
        if operator is None and isinstance(left, ast.Binary) and left.operator == "&":
            # `flags & MASK` by itself is a test for any bit in common, which was just read as arithmetic.
            if isinstance(left.right, ast.Constant):
                return ast.Comparison(left.base, "&", left.right)
            return ast.Comparison(left, "!=", constant("0"))
        return self._compared_with(left, operator or self.need(_COMPARISON, "one of == != > >= < <= & ~ !~"))

    def _whole_comparison(self) -> ast.Comparison:
        self._parts = 0
        return self._comparison()

    def filter(self) -> ast.Filter:
        clauses = []
        while True:
            clause = [self._whole_comparison()]
            while self.take(r"\|\|"):
                clause.append(self._whole_comparison())
            clauses.append(tuple(clause))
            if not self.take(","):
                return tuple(clauses)


def parse_expression(text: str) -> ast.Expr:
    """Parse a whole text as one expression, or raise a Problem."""
    parser = _Parser(text)
    expr = parser.expression()
    parser.need(r"\Z", "the end", "the operators are . [N] .as(TYPE) * / % + - & | ^ << >> and if-else")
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
