"""Reading the three maps of `outstanding`, and sweeping them through the keeper of compiler/prelude/items.h."""

from __future__ import annotations

import struct
import threading
from collections.abc import Container, Iterable, Mapping
from typing import Any

from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.layout.items import ITEM, KEYS_PER_RUN, TABLES, KeeperCommand
from perfbpfd.compiling.compiler.plan import ItemsPlan
from perfbpfd.host import quiet_maps
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle

# An entry of a map, unpacked.
Row = tuple[Any, ...]
# Both kinds of holder begin with these three.
COUNT, SUM, ID = range(3)
_ITEM = struct.Struct(ITEM.format)
_OWNER = ("leader", "pid", "started", "execs")
# A command and its arguments. The most that any takes are the fields of an owner.
_KEEPER_ARGUMENTS = struct.Struct("=5Q")
# A walk may miss an item whose neighbour has just ended.
_MOST_WALKS_TO_MOVE = 3
# The count of a holder that has been closed is at least this.
_CLOSED = 1 << 63


class TableLocks:
    """A lock for each map. A walk may miss entries if the daemon removes their neighbours meanwhile."""

    def __init__(self) -> None:
        self.of = {table: threading.Lock() for table in TABLES}


class ItemTables:
    """Any thread may read through it. After `close` it finds nothing. `words` are the arena."""

    def __init__(
        self, plan: ItemsPlan, maps: Mapping[int, bpf.Map], keeper: Handle, words: memoryview, locks: TableLocks
    ) -> None:
        self.layout = plan.layout
        self.is_closed = False
        self._maps, self._keeper, self._words, self._locks = maps, keeper, words, locks
        self._given_keys = plan.given_keys

    def _run(self, command: KeeperCommand, *arguments: int) -> int:
        unused = [0] * (len(_OWNER) - len(arguments))
        return bpf.run_once(self._keeper, _KEEPER_ARGUMENTS.pack(command, *arguments, *unused))

    def _entries(self, table: MapId) -> Iterable[tuple[bytes, bytes]]:
        """The caller must have the map's lock."""
        return quiet_maps.most_items(self._maps[table]) if table in self._maps and not self.is_closed else ()

    def _holders(self, table: MapId, format_: str) -> dict[int, Row]:
        rows = (struct.unpack(format_, value) for _, value in self._entries(table))
        return {row[ID]: row for row in rows if row[COUNT] < _CLOSED}

    def accounts_by_life(self) -> tuple[dict[int, Row], dict[int, Row]]:
        """The accounts whose owners live, and those whose owners have ended or run another program. Both by id."""
        account = self.layout.account.struct
        owner_at = slice(account.position(_OWNER[0]), account.position(_OWNER[-1]) + 1)
        with self._locks.of[MapId.ACCOUNTS]:
            accounts = self._holders(MapId.ACCOUNTS, account.format)
            owners = {row[owner_at] for row in accounts.values()} if self.layout.has_owners else ()
            gone = {owner for owner in owners if self._run(KeeperCommand.IS_GONE, *owner)}
        living = {account_id: row for account_id, row in accounts.items() if row[owner_at] not in gone}
        return living, {account_id: row for account_id, row in accounts.items() if account_id not in living}

    def accounts(self) -> dict[int, Row]:
        """Those whose owners live, by their ids."""
        return self.accounts_by_life()[0]

    def account_ids(self) -> set[int]:
        """Those of all accounts."""
        with self._locks.of[MapId.ACCOUNTS]:
            return set(self._holders(MapId.ACCOUNTS, self.layout.account.struct.format))

    def groups(self) -> dict[int, Row]:
        """All of them, by their ids."""
        with self._locks.of[MapId.GROUPS]:
            return self._holders(MapId.GROUPS, self.layout.group.struct.format)

    def weights_before(self, time: int) -> dict[int, int]:
        """By holder, the weight of the items that began before a monotonic time. This looks at every item."""
        weights: dict[int, int] = {}
        with self._locks.of[MapId.ITEMS]:
            for _, value in self._entries(MapId.ITEMS):
                since, holder, weight = _ITEM.unpack(value)
                if 0 < since <= time:
                    weights[holder] = weights.get(holder, 0) + weight
        return weights

    def remove(self, table: MapId, holders: Iterable[int], if_empty: bool = False) -> None:
        """Remove accounts or groups. With `if_empty`, one stays if an item has joined it meanwhile."""
        command = KeeperCommand.REMOVE_ACCOUNT if table is MapId.ACCOUNTS else KeeperCommand.REMOVE_GROUP
        for holder in holders:
            with self._locks.of[table]:
                self._run(command, holder, if_empty)

    def remove_orphans(self, holders: Container[int]) -> None:
        """Remove the items whose holders have gone. The keeper checks each item whose holder is none of these."""
        with self._locks.of[MapId.ITEMS]:
            keys = (key for key, value in self._entries(MapId.ITEMS) if _ITEM.unpack(value)[1] not in holders)
            self._run_on_keys(KeeperCommand.REMOVE_ORPHANS, keys)

    def move_items(self, earlier: bpf.Map) -> int:
        """Move the items of the map that the keeper knows as the earlier one. Returns how many found no room."""
        dropped = 0
        with self._locks.of[MapId.ITEMS]:
            for _ in range(_MOST_WALKS_TO_MOVE):
                dropped += self._run_on_keys(
                    KeeperCommand.MOVE_ITEMS, (key for key, _ in quiet_maps.most_items(earlier))
                )
        return dropped

    def _run_on_keys(self, command: KeeperCommand, keys: Iterable[bytes]) -> int:
        """The sum of the keeper's results. All keys are read first, since a walk must not lose entries under it."""
        joined = bytearray()
        for key in keys:
            joined += key
        words, per_key = memoryview(joined).cast("Q"), self.layout.key.words
        total = 0
        for first in range(0, len(words), KEYS_PER_RUN * per_key):
            batch = words[first : first + KEYS_PER_RUN * per_key]
            self._words[self._given_keys : self._given_keys + len(batch)] = batch
            total += self._run(command, len(batch) // per_key)
        return total

    def close(self) -> None:
        """Wait for the walks that are under way."""
        self.is_closed = True
        for lock in self._locks.of.values():
            with lock:
                pass
