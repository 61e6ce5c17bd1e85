"""Numbers for the frames and the texts that an encoded profile spells out only once."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


class Numbering(dict[T, int]):
    """Looking up a new key gives it the next number. So the keys are in the order of their numbers."""

    def __init__(self, first: int = 0) -> None:
        super().__init__()
        self._first = first

    def __missing__(self, key: T) -> int:
        number = self[key] = self._first + len(self)
        return number
