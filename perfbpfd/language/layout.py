"""Memory that a program writes and the daemon reads, described once for both."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

WORD = 8
CACHE_LINE = 64


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    size: int
    # None for one word; else how many words, or how many of `inner`.
    count: int | None
    inner: Layout | None


@dataclass
class Layout:
    """A C struct made of whole 64-bit words, so that it has no holes on any architecture."""

    name: str
    fields: dict[str, Field] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, count: int | None = None, inner: Layout | None = None) -> str:
        size = (inner.size if inner else WORD) * (1 if count is None else count)
        self.fields[name] = Field(name, self.size, size, count, inner)
        self.size += size
        return name

    def align(self, step: int = CACHE_LINE) -> None:
        if self.size % step:
            self.add(f"pad{self.size}", -self.size % step // WORD)

    @property
    def words(self) -> int:
        return self.size // WORD

    def word(self, name: str) -> int:
        """Where a field begins, in words."""
        return self.fields[name].offset // WORD

    def declarations(self) -> dict[str, str]:
        """C for this struct, after the structs inside it."""
        found: dict[str, str] = {}
        members = []
        for member in self.fields.values():
            if member.inner:
                found.update(member.inner.declarations())
            kind = f"struct {member.inner.name}" if member.inner else "u64"
            members.append(f"{kind} {member.name}{'' if member.count is None else f'[{member.count}]'};")
        return {**found, self.name: f"struct {self.name} {{ {' '.join(members)} }};"}

    def unpacker(self) -> struct.Struct:
        """Yields a number for each single word and bytes for anything else."""
        codes = (
            "Q" if member.count is None and not member.inner else f"{member.size}s" for member in self.fields.values()
        )
        return struct.Struct("=" + "".join(codes))
