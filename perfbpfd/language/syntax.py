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
class Binary:
    """`BASE OPERATOR RIGHT`"""

    base: Expr
    operator: str
    right: Expr

    def __str__(self) -> str:
        return f"({self.base} {self.operator} {self.right})"


Expr = Constant | Term | Argument | Member | Index | Cast | Decode | Binary


def walk(expr: Expr) -> Iterator[Expr]:
    """The expression and every part of it."""
    yield expr
    if not isinstance(expr, Constant | Term | Argument):
        yield from walk(expr.base)
    if isinstance(expr, Binary):
        yield from walk(expr.right)


def terms(expr: Expr) -> set[str]:
    """The names of the terms that an expression uses."""
    return {part.name for part in walk(expr) if isinstance(part, Term)}


def is_late(expr: Expr) -> bool:
    """Whether an expression can be read only when the call has ended."""
    return bool(terms(expr) & LATE_TERMS)


@frozen
class Comparison:
    """One test of a filter."""

    left: Expr
    operator: str
    right: Constant


# A clause holds when any of its comparisons does; a filter, when all of its clauses do.
Clause = tuple[Comparison, ...]
Filter = tuple[Clause, ...]


def table_entries(clauses: Filter) -> int:
    """The entries of perf's table, without DONE: an OR group adds its two brackets."""
    return sum(1 if len(clause) == 1 else len(clause) + 2 for clause in clauses)
