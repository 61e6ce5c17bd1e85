"""The descriptions of interpreted functions that programs send when they first meet one.

So a function has a name even if its process has ended before the unwinder looks. Only its runtime can read one.
"""

from __future__ import annotations

import struct
import time
import weakref
from collections.abc import Iterable

from perfbpfd.reading.stacks import record
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.rule_table import RuleTable

_FAMILY, _IDENTITY = map(record.DESCRIPTION.word, ("family", "identity"))
_MOST_BYTES = 48 << 20
_IDLE_SECONDS = 30


class Described:
    """The functions of one family of processes."""

    def __init__(self, tables: Iterable[RuleTable]) -> None:
        self._tables = tables
        self.by_identity: dict[int, bytes] = {}
        # What its runtime has made of each word that programs have sent for a frame.
        self.frames: dict[int, PackedStack] = {}
        self.size = 0
        self.used_at = time.monotonic()

    def ask_again(self, identity: int) -> None:
        """Have programs describe a function when they next meet it."""
        for table in self._tables:
            table.forget_described(identity)


class Descriptions:
    """Those of all families. If they take too much memory, the idle families lose theirs, and then the largest."""

    def __init__(self) -> None:
        self._tables: weakref.WeakSet[RuleTable] = weakref.WeakSet()
        self._families: dict[int, Described] = {}
        self._size = 0

    def of(self, family: int, table: RuleTable) -> Described:
        if family not in self._families:
            self._families[family] = Described(self._tables)
        self._tables.add(table)
        return self._families[family]

    def add(self, sent: bytes, table: RuleTable) -> None:
        """Take in a record that came from the probe with this table."""
        words, content = struct.unpack_from(record.DESCRIPTION.format, sent), sent[record.DESCRIPTION.size :]
        described = self.of(words[_FAMILY], table)
        growth = len(content) - len(described.by_identity.get(words[_IDENTITY], b""))
        described.by_identity[words[_IDENTITY]] = content
        described.size, self._size = described.size + growth, self._size + growth

    def make_room(self) -> None:
        idle_since = time.monotonic() - _IDLE_SECONDS
        families = self._families
        for family in [family for family, each in families.items() if not each.size]:
            del families[family]
        if self._size <= _MOST_BYTES:
            return
        for family in sorted(families, key=lambda each: (families[each].used_at > idle_since, -families[each].size)):
            dropped = families.pop(family)
            for identity in dropped.by_identity:
                dropped.ask_again(identity)
            self._size -= dropped.size
            if self._size <= _MOST_BYTES // 2:
                return

    def forget_frames(self) -> None:
        for described in self._families.values():
            described.frames.clear()
