"""Messages as plain data. A message is a dataclass or a NamedTuple, whose annotations say what it may hold.

It travels as JSON, followed by the content of its `bytes`. Decoding makes only the types that the receiver expects.
"""

from __future__ import annotations

import enum
import functools
import io
import json
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Descriptor(int):
    """A file descriptor in a message. The receiver gets a copy of its own, and must close it."""


class Attachments(NamedTuple):
    """What travels beside the JSON, in the order in which that mentions it."""

    content: io.BytesIO
    descriptors: list[int]


class _Coder(NamedTuple):
    """Turns the values of one type into what JSON can hold, and back."""

    encode: Callable[[Any, Attachments], Any]
    decode: Callable[[Any, Attachments], Any]


def _checked(plain: Any, kind: type) -> Any:
    if type(plain) is not kind:
        raise ValueError(f"{type(plain).__name__} in place of {kind.__name__}")
    return plain


def _read_bytes(size: Any, attached: Attachments) -> bytes:
    content = attached.content.read(_checked(size, int))
    if len(content) != size:
        raise ValueError("bytes are missing")
    return content


# JSON holds these as they are.
_SCALARS = (bool, int, float, str)
_SIMPLE_CODERS = {
    bytes: _Coder(lambda value, attached: attached.content.write(value), _read_bytes),
    Descriptor: _Coder(
        lambda value, attached: attached.descriptors.append(value),
        lambda _, attached: Descriptor(attached.descriptors.pop(0)),
    ),
    type(None): _Coder(lambda value, _: None, lambda plain, _: _checked(plain, type(None))),
}


def _collection(make: Callable[[Iterable[Any]], Any], item: _Coder) -> _Coder:
    encode, decode = item
    return _Coder(
        lambda values, attached: [encode(value, attached) for value in values],
        lambda plain, attached: make([decode(each, attached) for each in _checked(plain, list)]),
    )


def _collection_of_scalars(make: Callable[[Iterable[Any]], Any], kind: type) -> _Coder:
    """Like `_collection`, but with no call of a coder for each item."""

    def decode(plain: Any, _: Attachments) -> Any:
        if others := set(map(type, _checked(plain, list))) - {kind}:
            raise ValueError(f"{others.pop().__name__} in place of {kind.__name__}")
        return make(plain)

    return _Coder(lambda values, _: list(map(kind, values)), decode)


def _row_of_scalars(kinds: tuple[type, ...]) -> _Coder:
    """Like `_row`, but with no call of a coder for each value."""

    def decode(plain: Any, _: Attachments) -> Any:
        if tuple(map(type, _checked(plain, list))) != kinds:
            raise ValueError(f"other values in place of {', '.join(kind.__name__ for kind in kinds)}")
        return tuple(plain)

    return _Coder(lambda values, _: [kind(value) for kind, value in zip(kinds, values, strict=True)], decode)


def _row(kinds: tuple[Any, ...]) -> _Coder:
    """The coder of a fixed number of values, each with a type of its own."""
    if all(kind in _SCALARS for kind in kinds):
        return _row_of_scalars(kinds)
    coders = [_coder(kind) for kind in kinds]
    return _Coder(
        lambda values, attached: [coder.encode(value, attached) for coder, value in zip(coders, values, strict=True)],
        lambda plain, attached: tuple(
            [coder.decode(each, attached) for coder, each in zip(coders, _checked(plain, list), strict=True)]
        ),
    )


def _mapping(key: Any, value: Any) -> _Coder:
    columns = _row((list[key], list[value]))
    return _Coder(
        lambda mapping, attached: columns.encode((mapping, mapping.values()), attached),
        lambda plain, attached: dict(zip(*columns.decode(plain, attached), strict=True)),
    )


def _record(kind: type) -> _Coder:
    annotations = typing.get_type_hints(kind)
    # Made on first use, since a record may hold another of its own type.
    fields = functools.cache(lambda: _row(tuple(annotations.values())))
    return _Coder(
        lambda record, attached: fields().encode([getattr(record, name) for name in annotations], attached),
        lambda plain, attached: kind(*fields().decode(plain, attached)),
    )


@functools.cache
def _choice(*kinds: Any) -> _Coder:
    """The coder of a union. Each value goes with the name of its class."""
    coders = {(typing.get_origin(kind) or kind).__name__: _coder(kind) for kind in kinds}

    def encode(value: Any, attached: Attachments) -> Any:
        name = type(value).__name__
        return [name, coders[name].encode(value, attached)]

    def decode(plain: Any, attached: Attachments) -> Any:
        name, value = _checked(plain, list)
        return coders[name].decode(value, attached)

    return _Coder(encode, decode)


@functools.cache
def _coder(kind: Any) -> _Coder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _SIMPLE_CODERS:
        return _SIMPLE_CODERS[kind]
    if kind in _SCALARS:
        return _Coder(lambda value, _: kind(value), lambda plain, _: _checked(plain, kind))
    if origin in (types.UnionType, typing.Union):
        return _choice(*arguments)
    if origin is dict:
        return _mapping(*arguments)
    if origin is tuple and ... not in arguments:
        return _row(arguments)
    if origin in (tuple, list, set, frozenset):
        item = arguments[0]
        return _collection_of_scalars(origin, item) if item in _SCALARS else _collection(origin, _coder(item))
    if issubclass(kind, enum.Enum):
        return _Coder(lambda member, _: member.name, lambda name, _: kind[name])
    return _record(kind)


def encode(message: object) -> tuple[bytes, bytes, list[int]]:
    """A message's JSON, the content of its `bytes`, and its descriptors."""
    attached = Attachments(io.BytesIO(), [])
    kind: Any = type(message)
    text = json.dumps(_choice(kind).encode(message, attached), separators=(",", ":"))
    return text.encode(), attached.content.getvalue(), attached.descriptors


def decode(kind: Any, text: bytes, content: bytes, descriptors: Iterable[int] = ()) -> Any:
    """The message that `encode` was given. Raises ValueError unless it is of this class, or of this union."""
    coder = _choice(*typing.get_args(kind) or [kind])
    try:
        return coder.decode(json.loads(text), Attachments(io.BytesIO(content), list(descriptors)))
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"unexpected data ({type(error).__name__})") from None
