"""`@frozen`: a dataclass whose fields never change, and which is quick to define.

`@dataclass(frozen=True)` compiles six methods for each class, which took over a third of the daemon's imports.
This compiles only `__init__`, and leaves it to the type checker to refuse an assignment.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        """Only the type checker reads it, and Python 3.10 lacks it."""
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a dataclass whose instances compare, hash and print by their fields."""
    made: Any = dataclasses.dataclass(cls, repr=False, eq=False)
    fields = dataclasses.fields(made)
    compared = operator.attrgetter("__class__", *(field.name for field in fields if field.compare))

    def is_equal(self: T, other: object) -> bool:
        return type(other) is type(self) and bool(compared(self) == compared(other))

    def as_text(self: T) -> str:
        shown = (f"{field.name}={getattr(self, field.name)!r}" for field in fields if field.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    made.__eq__ = is_equal
    made.__hash__ = lambda self: hash(compared(self))
    made.__repr__ = as_text
    return cls
