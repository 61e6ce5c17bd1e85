"""The tables of `outstanding`: its items, and the accounts and groups that add them up. prelude/items.h uses them."""

from __future__ import annotations

import enum

from perfbpfd.base.digest import digest
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.layout.records import RecordLayout, add_columns, lay_out_parts
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.layout import WORD, Layout

# The flags in the id of an item's holder: it is a group; and no other item can have the stack of that.
HOLDER_IS_GROUP, STACK_IS_UNIQUE = 1, 2
# The daemon hands the keeper the keys of so many items at a time.
KEYS_PER_RUN = 32
# Programs remember so many of the stacks that they have sent to be named.
SENT_STACKS = 4096
TABLES = (MapId.ITEMS, MapId.ACCOUNTS, MapId.GROUPS)
# These sizes follow no option, so that the maps can outlast a change of `max_series` or `max_stacks`.
MOST_ACCOUNTS = 1 << 16
_MOST_GROUPS, _MOST_GROUPS_WITH_KERNEL_STACKS = 1 << 17, 1 << 15


class KeeperCommand(enum.IntEnum):
    """What the daemon asks of the keeper, the program that tends the maps."""

    # Takes an account's four fields from `leader` on, and gives 1 if its owner has gone.
    IS_GONE = 0
    # These two take a holder's id, and whether it must be empty.
    REMOVE_ACCOUNT = 1
    REMOVE_GROUP = 2
    # These two take the number of keys in the arena's `given_keys`. The second gives how many found no room.
    REMOVE_ORPHANS = 3
    MOVE_ITEMS = 4


def _struct(name: str, *fields: str) -> Layout:
    struct = Layout(name)
    for field in fields:
        struct.add(field)
    return struct


ITEM = _struct("item", "since", "holder", "weight")


@frozen
class ItemsLayout:
    """An item's key, and the two holders. An account ends in its labels, and a group in its kernel stack."""

    key: Layout
    account: RecordLayout
    group: RecordLayout
    has_groups: bool
    has_owners: bool

    @property
    def structs(self) -> list[Layout]:
        return [self.key, ITEM, self.account.struct, self.group.struct]

    def _fingerprint(self) -> str:
        """Maps are handed on to other programs if their specs are equal, so their names tell their layouts apart."""
        columns = (*self.account.format.columns, *self.group.format.columns)
        shown = [[column.name, column.printer.kind, column.texts] for column in columns]
        return digest([[list(each.fields), each.format] for each in self.structs] + shown)[:6]

    def maps(self, most_items: int, as_needed: int) -> dict[int, bpf.MapSpec]:
        """`as_needed` is the flag for a map that takes memory as keys come, or 0.

        That can fail a burst with interrupts off, so it is only for what processes hold.
        """
        flags, mark = as_needed if self.has_owners else 0, self._fingerprint()
        shapes = {
            MapId.ITEMS: ("items", self.key.size, ITEM.size, most_items, flags),
            MapId.ACCOUNTS: ("accts", WORD, self.account.struct.size, MOST_ACCOUNTS, as_needed),
        }
        if self.has_groups:
            most = _MOST_GROUPS_WITH_KERNEL_STACKS if self.group.columns else _MOST_GROUPS
            shapes[MapId.GROUPS] = ("group", WORD, self.group.struct.size, most, as_needed)
        return {
            placeholder.value: bpf.MapSpec(f"pb_{name}_{mark}", bpf.MAP_HASH, key_size, value_size, entries, its_flags)
            for placeholder, (name, key_size, value_size, entries, its_flags) in shapes.items()
        }


def lay_out_items(items: tree.Items) -> ItemsLayout:
    """The id of a holder is a hash of all its fields from `leader` or `account` on."""
    account = _struct("account", "count", "sum", "id", "without_stack", "leader", "pid", "started", "execs")
    group = _struct("group", "count", "sum", "id", "since", "account", "stack")
    return ItemsLayout(
        lay_out_parts("item_key", items.key),
        add_columns(account, items.labels),
        add_columns(group, items.kernel_stack),
        items.has_stacks,
        items.owner is not None,
    )
