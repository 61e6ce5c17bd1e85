"""The tables of a journal, and changes to them. Nothing here touches a file."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

# A key is a string, a number, or a tuple of strings.
Key = str | int | tuple[str, ...]
Tables = dict[str, dict[Any, Any]]

_SET, _ADD, _DROP = "set", "add", "drop"
# Encoding holds the interpreter's lock, so whole tables are written in pieces of this many entries.
_ENTRIES_PER_PIECE = 1000


class Changes:
    """Changes that are waiting to be written together, so that a crash leaves all of them or none.

    If `is_wanted` is false there is no journal to take them, and they are not collected.
    """

    def __init__(self, is_wanted: bool = True) -> None:
        self.is_wanted = is_wanted
        self._waiting: list[tuple[Any, ...]] = []

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def set(self, table: str, key: Key, value: Any) -> None:
        """Give a key a value, which is any JSON. None removes the key."""
        if self.is_wanted:
            self._waiting.append((_SET, table, key, value))

    def add(self, table: str, key: Key, numbers: Sequence[int]) -> None:
        """Add to each of the numbers that a key has. A new key begins with zeros."""
        if self.is_wanted:
            self._waiting.append((_ADD, table, key, numbers))

    def drop(self, table: str) -> None:
        if self.is_wanted:
            self._waiting.append((_DROP, table, None, None))

    def encode(self) -> bytes:
        return json.dumps(self._waiting, separators=(",", ":")).encode()

    def clear(self) -> None:
        self._waiting.clear()


def replay(encoded: bytes, tables: Tables) -> None:
    """Apply encoded changes to the tables. Raises ValueError or TypeError if they are no such thing."""
    for operation, name, stored_key, value in json.loads(encoded):
        table = tables.setdefault(name, {})
        key = tuple(stored_key) if isinstance(stored_key, list) else stored_key
        if operation == _DROP:
            del tables[name]
        elif operation == _ADD and key in table:
            table[key] = list(map(operator.add, table[key], value))
        elif value is None:
            table.pop(key, None)
        else:
            table[key] = value


def encode_tables(tables: Tables) -> Iterator[bytes]:
    """Encoded changes that, replayed in order from nothing, give these tables."""
    for name, table in tables.items():
        entries = list(table.items())
        for first in range(0, len(entries), _ENTRIES_PER_PIECE):
            changes = Changes()
            for key, value in entries[first : first + _ENTRIES_PER_PIECE]:
                changes.set(name, key, value)
            yield changes.encode()
