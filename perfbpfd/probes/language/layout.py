"""Memory that a program writes and the daemon reads, described once for both."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfbpfd.base.frozen import frozen

WORD = 8
CACHE_LINE = 64


def round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


def is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def power_of_two(least: int) -> int:
    """The smallest power of two that is not below `least`."""
    return 1 << max(least - 1, 0).bit_length()


@frozen
class Field:
    """A word or an `inner` struct; with a `count`, an array of them. `offset` and `size` are in bytes."""

    name: str
    offset: int
    size: int
    count: int | None
    inner: Layout | None


@dataclass
class Layout:
    """A C struct made of whole 64-bit words, so that it has no holes on any architecture."""

    name: str
    fields: dict[str, Field] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, count: int | None = None, inner: Layout | None = None) -> str:
        """Append a field, and return its name."""
        item_size = inner.size if inner else WORD
        size = item_size if count is None else item_size * count
        self.fields[name] = Field(name, self.size, size, count, inner)
        self.size += size
        return name

    def align(self) -> None:
        """Pad the struct to a whole number of cache lines."""
        if padding := round_up(self.size, CACHE_LINE) - self.size:
            self.add(f"pad{self.size}", padding // WORD)

    @property
    def words(self) -> int:
        return self.size // WORD

    def word(self, name: str) -> int:
        """Where a field begins, in words."""
        return self.fields[name].offset // WORD

    def position(self, name: str) -> int:
        """Where a field is in the tuple that `format` unpacks to."""
        return list(self.fields).index(name)

    @property
    def format(self) -> str:
        """The format for the struct module. It gives a number for each single word, and bytes for anything else."""
        codes = ["="]
        for member in self.fields.values():
            is_one_word = member.count is None and member.inner is None
            codes.append("Q" if is_one_word else f"{member.size}s")
        return "".join(codes)
