"""The text of one program's body, as it is being written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from perfbpfd.base.quantities import U64
from perfbpfd.probes.language.layout import Layout

_LARGEST_DECIMAL = 0xFFFF


def literal(number: int) -> str:
    """A number in C. A negative one wraps around to 64 bits."""
    return str(number) if 0 <= number <= _LARGEST_DECIMAL else f"{number & U64:#x}ULL"


def c_type(signed: bool) -> str:
    return "s64" if signed else "u64"


def declarations(*structs: Layout) -> list[str]:
    """C for these structs and those inside them: each once, and the inner ones first."""
    lines = []
    for struct in structs:
        members = []
        for field in struct.fields.values():
            if field.inner:
                lines += declarations(field.inner)
            kind = f"struct {field.inner.name}" if field.inner else "u64"
            count = "" if field.count is None else f"[{field.count}]"
            members.append(f"{kind} {field.name}{count};")
        lines.append(f"struct {struct.name} {{ {' '.join(members)} }};")
    return list(dict.fromkeys(lines))


class Writer:
    """Collects statements, indents them, and makes up the names of variables and labels."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._hoisted: dict[str, str] = {}
        self.labels: list[str] = []
        self._depth = 0
        self._names = 0

    def add(self, *lines: str) -> None:
        self._lines.extend("    " * self._depth + line for line in lines)

    @property
    def is_in_block(self) -> bool:
        return self._depth > 0

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        """Put braces around what is added inside."""
        self.add(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def new_name(self, stem: str = "v") -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def new_label(self, stem: str) -> str:
        self.labels.append(self.new_name(stem))
        return self.labels[-1]

    def variable(self, expression: str) -> str:
        """Evaluate an expression here, into a new variable. Returns its name."""
        name = self.new_name()
        self.add(f"u64 {name} = {expression};")
        return name

    def hoisted(self, name: str, expression: str) -> str:
        """A variable that is set once, before all statements, however often it is asked for. Returns its name."""
        self._hoisted[name] = expression
        return name

    def lines(self) -> list[str]:
        return [*(f"u64 {name} = {expression};" for name, expression in self._hoisted.items()), *self._lines]
