"""Expressions and filters as they were written, before any type is known."""

from __future__ import annotations

from collections.abc import Iterator

from perfbpfd.base.frozen import frozen

# Terms that only the end of a timed call can supply.
LATE_TERMS = frozenset({"retval", "latency"})
# perf's MAX_FILTERS.
MAX_FILTER_ENTRIES = 64


@frozen
class Constant:
    """A number or a word. What a word means depends on what it is compared with."""

    text: str
    number: int | None = None

    def __str__(self) -> str:
        return self.text


@frozen
class Term:
    """A name that stands alone, such as `pid` or `arg0`."""

    name: str

    def __str__(self) -> str:
        return self.name


@frozen
class Argument:
    """`args.NAME`"""

    name: str

    def __str__(self) -> str:
        return f"args.{self.name}"


@frozen
class Member:
    """`BASE.NAME`"""

    base: Expr
    name: str

    def __str__(self) -> str:
        return f"{self.base}.{self.name}"


@frozen
class Index:
    """`BASE[POSITION]`"""

    base: Expr
    position: int

    def __str__(self) -> str:
        return f"{self.base}[{self.position}]"


@frozen
class Cast:
    """`BASE.as(NAME)`"""

    base: Expr
    name: str

    def __str__(self) -> str:
        return f"{self.base}.as({self.name})"


@frozen
class Decode:
    """`NAME(BASE)`, where the name is that of a decoder."""

    base: Expr
    name: str

    def __str__(self) -> str:
        return f"{self.name}({self.base})"


@frozen
class Counted:
    """`str(BASE, LENGTH)`"""

    base: Expr
    length: Expr

    def __str__(self) -> str:
        return f"str({self.base}, {self.length})"


@frozen
class Routed:
    """A column's value with its options `routes` and `default`."""

    base: Expr
    routes: tuple[str, ...]
    default: str

    def __str__(self) -> str:
        return str(self.base)


@frozen
class Binary:
    """`BASE OPERATOR RIGHT`"""

    base: Expr
    operator: str
    right: Expr

    def __str__(self) -> str:
        return f"({self.base} {self.operator} {self.right})"


@frozen
class Quoted:
    """A string in quotes, as a branch of a conditional."""

    text: str

    def __str__(self) -> str:
        return f'"{self.text}"'


@frozen
class Global:
    """`global(NAME)`"""

    name: str

    def __str__(self) -> str:
        return f"global({self.name})"


ENTRY, EXIT = "entry", "exit"


@frozen
class Timed:
    """`entry(BASE)` or `exit(BASE)`"""

    base: Expr
    moment: str

    def __str__(self) -> str:
        return f"{self.moment}({self.base})"


@frozen
class Magnitude:
    """An argument or a result whose size matters, and not only its bits. The check pass marks those; users do not."""

    base: Expr

    def __str__(self) -> str:
        return str(self.base)


@frozen
class Comparison:
    """One test of a filter, or the condition of a conditional.

    A right side such as `time` is a term beside a number, and a `word` beside a string. Where the left side could be
    either, the comparison has both.
    """

    left: Expr
    operator: str
    right: Expr
    word: Constant | None = None

    @property
    def constant(self) -> Constant | None:
        """The right side, if it is a constant or may be one."""
        return self.right if isinstance(self.right, Constant) else self.word

    @property
    def sides(self) -> tuple[Expr, ...]:
        """The expressions that it may read."""
        return (self.left,) if isinstance(self.right, Constant) else (self.left, self.right)

    def __str__(self) -> str:
        could_pass_for_a_word = isinstance(self.right, Term | Member | Index) and self.word is None
        right = f"({self.right})" if could_pass_for_a_word and "args." not in str(self.right) else self.right
        return f"{self.left} {self.operator} {right}"


@frozen
class Conditional:
    """`IF_TRUE if CONDITION else IF_FALSE`"""

    if_true: Expr
    condition: Comparison
    if_false: Expr

    def __str__(self) -> str:
        return f"({self.if_true} if {self.condition} else {self.if_false})"


Expr = (
    Constant
    | Quoted
    | Term
    | Argument
    | Global
    | Member
    | Index
    | Cast
    | Decode
    | Counted
    | Routed
    | Timed
    | Magnitude
    | Binary
    | Conditional
)


def operands(expr: Expr) -> tuple[Expr, ...]:
    """The expressions directly inside this one."""
    match expr:
        case Binary():
            return expr.base, expr.right
        case Counted():
            return expr.base, expr.length
        case Conditional():
            return expr.if_true, *expr.condition.sides, expr.if_false
        case Member() | Index() | Cast() | Decode() | Routed() | Timed() | Magnitude():
            return (expr.base,)
    return ()


def by_magnitude(expr: Expr) -> Expr:
    """An expression whose size matters, with a mark on each argument and result that this size comes from."""
    match expr:
        case Term(name) | Index(Term("retval" as name)) if name.startswith(("arg", "retval")):
            return Magnitude(expr)
        case Binary(left, "+" | "-" | "*" | "/" | "%" as operator, right):
            return Binary(by_magnitude(left), operator, by_magnitude(right))
        case Conditional(if_true, condition, if_false):
            return Conditional(by_magnitude(if_true), condition, by_magnitude(if_false))
        case Timed(base, moment):
            return Timed(by_magnitude(base), moment)
    return expr


def walk(expr: Expr) -> Iterator[Expr]:
    """The expression and every part of it."""
    yield expr
    for operand in operands(expr):
        yield from walk(operand)


def terms(expr: Expr) -> set[str]:
    """The names of the terms that an expression uses."""
    return {part.name for part in walk(expr) if isinstance(part, Term)}


def moments(expr: Expr) -> set[str]:
    """Which of ENTRY and EXIT an expression asks for."""
    return {part.moment for part in walk(expr) if isinstance(part, Timed)}


def is_late(expr: Expr) -> bool:
    """Whether an expression can be read only when the call has ended."""
    return bool(terms(expr) & LATE_TERMS) or EXIT in moments(expr)


# A clause holds when any of its comparisons does; a filter, when all of its clauses do.
Clause = tuple[Comparison, ...]
Filter = tuple[Clause, ...]


def table_entries(clauses: Filter) -> int:
    """The entries of perf's table, without DONE: an OR group adds its two brackets."""
    return sum(1 if len(clause) == 1 else len(clause) + 2 for clause in clauses)


def sides(clauses: Filter) -> Iterator[Expr]:
    """The expressions that a filter may read."""
    return (side for clause in clauses for comparison in clause for side in comparison.sides)
