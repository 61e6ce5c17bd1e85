"""What is outstanding: the maps of a probe's items and their holders, which outlast its arena and its programs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import Gap
from perfbpfd.compiling.compiler.description import Book, MapId
from perfbpfd.compiling.compiler.layout.items import MOST_ACCOUNTS, TABLES
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.host import privileges, quiet_maps
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import ON_REQUEST
from perfbpfd.reading.readers.item_gauges import ItemGauges
from perfbpfd.reading.readers.item_profile import ItemsReading, StackNames
from perfbpfd.reading.readers.item_tables import COUNT, ItemTables, Row, TableLocks
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.parts.base import Cost, Part, bytes_beyond_one_entry

# Looking at every item is worth its time once one in so many has lost its owner.
_ITEMS_PER_ORPHAN = 16


def _opened_anew(table: bpf.Map) -> bpf.Map:
    """The same map with a file of its own. systemd would take a copy of the descriptor for one that it has stored."""
    return bpf.Map(table.spec, bpf.by_id("map", table.id), cpus=1)


def _empty(holders: Mapping[int, Row]) -> list[int]:
    return [holder for holder, row in holders.items() if not row[COUNT]]


class _InCharge:
    """Several generations of a probe may have the same maps. This is the part whose hooks are the ones that are on."""

    part: Items | None = None


class Items(Part):
    """The maps of a probe's outstanding items. `shapes` are those of its gauges; `code` has its keeper."""

    def __init__(self, plan: Plan, code: Mapping[str, Bytecode], shapes: Sequence[MetricShape]) -> None:
        assert plan.items and plan.spec.release
        self.maps = {table: plan.maps[table] for table in TABLES if table in plan.maps}
        self.shapes = shapes
        records = plan.items.layout.account, plan.items.layout.group
        self.topics = {column.printer.topic for record in records for column in record.format.columns}
        self._plan, self._spec = plan.items, plan.spec
        self._keeper = code.get(plan.items.keeper)
        is_in_user_code = all(sources()[each.source].is_in_user_code for each in plan.spec.release.all_targets)
        self._ends_need_own_hooks = plan.spec.only is not None and is_in_user_code

    def cost(self, facts: Facts) -> Cost:
        return Cost(descriptors=1 + len(self.maps) * quiet_maps.DESCRIPTORS)

    def savings(self, facts: Facts) -> Counter[str]:
        return Counter(max_pending=bytes_beyond_one_entry(self.maps[MapId.ITEMS], facts))

    def take_over_maps(self, running: Mapping[int, bpf.Map], undo: contextlib.ExitStack) -> dict[int, bpf.Map] | None:
        """They fit if their specs are equal. Only the map of items may have another size; it is then made anew."""
        specs = {table: running[table].spec for table in self.maps if table in running}
        is_alike = specs.keys() == self.maps.keys() and all(
            replace(specs[table], entries=spec.entries) == spec for table, spec in self.maps.items()
        )
        if not (is_alike and "CAP_SYS_ADMIN" in privileges.capabilities()):
            return None
        maps = {}
        for table, spec in self.maps.items():
            is_resized = table is MapId.ITEMS and specs[table] != spec
            maps[int(table)] = bpf.Map.create(spec, cpus=1) if is_resized else _opened_anew(running[table])
            undo.enter_context(maps[table].handle)
        return maps

    def open(self) -> None:
        around, totals = self.around, self.around.totals
        self._words = around.words(MapId.ARENA)
        self._note_earlier_maps()
        assert self._keeper
        keeper = self.resources.enter_context(self._keeper.load(ON_REQUEST, "pb_keeper", around.descriptors))
        self._tables = ItemTables(self._plan, around.maps, keeper, self._words, totals.kept(TableLocks))
        self.resources.callback(self._tables.close)
        self._gauges = ItemGauges(self._tables, [totals.metric(shape) for shape in self.shapes])
        around.readers.append(self._gauges)
        # How many items have lost their accounts and are still there. Maps that it has taken over may have any number.
        self._orphans = self.maps[MapId.ITEMS].entries
        self._items_at_sweep = 0

    def _note_earlier_maps(self) -> None:
        around, running = self.around, self.around.running_maps
        is_kept = {table: table in running and running[table].id == around.maps[table].id for table in self.maps}
        # What the running hooks have counted is in maps that it could not take over.
        self._has_lost_items = MapId.ITEMS in running and not is_kept[MapId.ACCOUNTS]
        around.other_maps[MapId.EARLIER_ITEMS] = around.maps[MapId.ITEMS]
        if is_kept[MapId.ACCOUNTS] and not is_kept[MapId.ITEMS]:
            earlier = around.other_maps[MapId.EARLIER_ITEMS] = _opened_anew(running[MapId.ITEMS])
            self.resources.enter_context(earlier.handle)
            self._words[self._plan.are_items_moving] = 1

    def tune(self, newer: Items) -> None:
        self._spec, self._tables.layout = newer._spec, newer._plan.layout
        self.around.totals.kept(_InCharge).part = self

    @property
    def _is_in_charge(self) -> bool:
        """After a restart, that is the part on the maps which the last daemon left."""
        part = self.around.totals.kept(_InCharge).part
        return part is self or (part is None and bool(self.around.stored))

    def hooks_turned_on(self) -> None:
        """No hook adds to the earlier map of items any more, so they can move."""
        around, has_lost_items = self.around, self._has_lost_items
        earlier, own = around.other_maps[MapId.EARLIER_ITEMS], around.maps[MapId.ITEMS]
        if earlier is not own:
            has_lost_items = self._tables.move_items(earlier) > 0
            self._words[self._plan.are_items_moving] = 0
            around.other_maps[MapId.EARLIER_ITEMS] = own
            earlier.handle.close()
        if has_lost_items:
            around.totals.gaps.count(Gap.RELOAD)
        self._has_lost_items = False

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        return {"replaced": counted.get(Book.REPLACED, 0)}

    def growth(self) -> object:
        return self._items_at_sweep

    def profile_reading(self) -> ItemsReading | None:
        totals = self.around.totals
        reading = self._spec, self._tables, self._gauges.labels, totals.kept(StackNames), totals.began or totals.opened
        return ItemsReading(*reading) if self._is_in_charge else None

    def sweep(self) -> None:
        """Remove what processes held when they ended, and the holders that hold nothing."""
        if not self._is_in_charge:
            return
        living, gone = self._tables.accounts_by_life()
        if len(living) > min(self._spec.max_series, MOST_ACCOUNTS // 2):
            self._tables.remove(MapId.ACCOUNTS, _empty(living), if_empty=True)
        self._items_at_sweep = items = sum(row[COUNT] for row in living.values())
        groups = self._remove_accounts(gone)
        needs_room = items + self._orphans > self.maps[MapId.ITEMS].entries // 2
        if self._orphans and (needs_room or self._orphans * _ITEMS_PER_ORPHAN >= items):
            self._remove_orphans({*living, *groups})

    def _remove_accounts(self, accounts: Mapping[int, Row]) -> Collection[int]:
        """Remove these accounts with their groups, and all empty groups. Returns the groups that are left.

        Programs then send each stack once more, so a name is needed only for those groups and for what came lately.
        """
        self._tables.remove(MapId.ACCOUNTS, accounts)
        self._orphans += sum(row[COUNT] for row in accounts.values())
        stacks = self.around.totals.kept(StackNames)
        recent = stacks.take_recent()
        if sent := self._plan.sent_stacks:
            self._words[sent.words()] = memoryview(bytes(WORD * sent.count)).cast("Q")
        account_at, stack_at = map(self._plan.layout.group.struct.position, ("account", "stack"))
        # The groups are read first, so that each one's account is seen if it is there.
        groups, left = self._tables.groups(), self._tables.account_ids()
        self._tables.remove(MapId.GROUPS, [group for group, row in groups.items() if row[account_at] not in left])
        groups = {group: row for group, row in groups.items() if row[account_at] in left}
        self._tables.remove(MapId.GROUPS, _empty(groups), if_empty=True)
        stacks.keep_only(recent.union(row[stack_at] for row in groups.values()))
        return groups.keys()

    def _remove_orphans(self, holders: Container[int]) -> None:
        self._tables.remove_orphans(holders)
        self._orphans = 0

    def follow_processes(self, hooked: Collection[int]) -> None:
        if self._ends_need_own_hooks and self._plan.layout.has_owners:
            self._forget_all_but(hooked)

    def hooks_gone(self) -> None:
        self._forget_all_but(())

    def _forget_all_but(self, pids: Collection[int]) -> None:
        """Remove what other processes hold. Its ends would pass unseen, and it would look like a leak."""
        if not self._is_in_charge:
            return
        living, pid_at = self._tables.accounts(), self._plan.layout.account.struct.position("pid")
        if unseen := {account: row for account, row in living.items() if row[pid_at] not in pids}:
            # Their items go at once, since an account may be made again with the same id.
            groups_left, accounts_left = self._remove_accounts(unseen), living.keys() - unseen.keys()
            self._remove_orphans({*groups_left, *accounts_left})
