"""`@frozen`: a dataclass whose fields never change, and which is quick to define.

`@dataclass(frozen=True)` compiles six methods for each class, which took over a third of the daemon's imports.
This compiles only `__init__`, and that only when the first instance is made.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        """Only the type checker reads it, and Python 3.10 lacks it."""
        return lambda decorator: decorator


T = TypeVar("T")


def _refuse_change(record: object, name: str, *_: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"{type(record).__qualname__} is frozen, so {name} cannot change")


def _compile_init(fields: tuple[dataclasses.Field[Any], ...]) -> Any:
    """An `__init__` that takes the fields as a dataclass's does, and stores them past `_refuse_change`."""
    scope = {"_fields": fields, "_store": object.__setattr__, "_MISSING": dataclasses.MISSING}
    parameters, body = ["self"], ["pass"]
    for index, field in enumerate(fields):
        name, has_factory = field.name, field.default_factory is not dataclasses.MISSING
        is_optional = has_factory or field.default is not dataclasses.MISSING
        parameters.append(f"{name}=_fields[{index}].default" if is_optional else name)
        value = f"_fields[{index}].default_factory() if {name} is _MISSING else {name}" if has_factory else name
        body.append(f"_store(self, {name!r}, {value})")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(body)}", scope)
    return scope["__init__"]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a dataclass whose instances compare, hash and print by their fields, and refuse any change."""
    # Without a docstring, dataclass would take long to make one up.
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = dataclasses.dataclass(cls, init=False, repr=False, eq=False)
    fields = dataclasses.fields(made)
    compared = operator.attrgetter("__class__", *(field.name for field in fields if field.compare))

    def is_equal(self: T, other: object) -> bool:
        return type(other) is type(self) and bool(compared(self) == compared(other))

    def as_text(self: T) -> str:
        shown = (f"{field.name}={getattr(self, field.name)!r}" for field in fields if field.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def init_first(self: T, *arguments: object, **named: object) -> None:
        made.__init__ = _compile_init(fields)
        made.__init__(self, *arguments, **named)

    made.__init__ = init_first
    made.__setattr__ = made.__delattr__ = _refuse_change
    made.__eq__ = is_equal
    made.__hash__ = lambda self: hash(compared(self))
    made.__repr__ = as_text
    return cls
