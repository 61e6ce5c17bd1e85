"""Structs of 64-bit words as version 1 built them, with the text by which they went into a stored name."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfbpfd.base.frozen import frozen
from perfbpfd.running.state.v1.names import object_text

WORD = 8
_CACHE_LINE = 64


def round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


@frozen
class Field:
    """A word or an `inner` struct; with a `count`, an array of them. `offset` and `size` are in bytes."""

    offset: int
    size: int
    count: int | None
    inner: Struct | None


@dataclass
class Struct:
    """A struct that grows field by field."""

    name: str
    fields: dict[str, Field] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, count: int | None = None, inner: Struct | None = None) -> None:
        item_size = inner.size if inner else WORD
        size = item_size if count is None else item_size * count
        self.fields[name] = Field(self.size, size, count, inner)
        self.size += size

    def add_numbered(self, size: int | None = None) -> int:
        """Append a field that is named after its position: a word, or `size` bytes. Returns that position."""
        position = len(self.fields)
        self.add(f"f{position}", None if size is None else size // WORD)
        return position

    def align(self) -> None:
        """Pad the struct to a whole number of cache lines."""
        if padding := round_up(self.size, _CACHE_LINE) - self.size:
            self.add(f"pad{self.size}", padding // WORD)

    @property
    def words(self) -> int:
        return self.size // WORD

    def word(self, name: str) -> int:
        """Where a field begins, in words."""
        return self.fields[name].offset // WORD

    @property
    def format(self) -> str:
        """The format for the struct module, of a struct that has no other inside."""
        return "=" + "".join("Q" if each.count is None else f"{each.size}s" for each in self.fields.values())

    @property
    def text(self) -> str:
        """What `repr` gave for it in that release."""
        entries = []
        for name, each in self.fields.items():
            inner = each.inner.text if each.inner else None
            text = object_text(
                "Field", name=repr(name), offset=each.offset, size=each.size, count=each.count, inner=inner
            )
            entries.append(f"{name!r}: {text}")
        return object_text("Layout", name=repr(self.name), fields="{" + ", ".join(entries) + "}", size=self.size)
