"""systemd's descriptor store, which holds maps, journals, hooks and rings from one daemon to the next."""

from __future__ import annotations

import enum
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import field

from perfbpfd.base.frozen import frozen
from perfbpfd.host.systemd import ServiceManager
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.running.state.names import (
    EVENT_ROLE,
    HOOK_ROLES,
    JOURNAL_ROLE,
    RING_ROLE,
    SAMPLING_MARK,
    HookName,
    StoredName,
)

# At `systemctl stop`, systemd before 254 closes stored events one by one in PID 1. The slow ones take about
# 0.1 s each, and only so many of those are stored.
MAX_STORED_HOOKS = 64
# systemd passes all names in one variable, and the kernel starts no program with one above 128 KiB.
_MOST_BYTES_OF_NAMES = 100_000

Handles = Mapping[StoredName, Handle]

log = logging.getLogger(__name__)


@frozen
class Holdings:
    """What one owner wants stored, most important first. Each part is stored whole or not at all."""

    # Maps, and then the journal: where the journal is, the maps that it names are too.
    totals: Handles
    hooks: Handles = field(default_factory=dict)
    rings: Handles = field(default_factory=dict)
    # What is about to be replaced. It stays if it is stored, and does not count against the limit on hooks.
    leaving: Collection[StoredName] = ()


class Kept(enum.Enum):
    """How much of an owner's holdings will outlast a restart."""

    NOTHING = enum.auto()
    TOTALS = enum.auto()
    HOOKS = enum.auto()
    # systemd could not be told, so it may hold an earlier state.
    UNKNOWN = enum.auto()


def _with_role(names: Iterable[StoredName], *prefixes: str) -> set[StoredName]:
    return {name for name in names if name.role.startswith(prefixes)}


def _closes_slowly(name: StoredName, handle: Handle) -> bool:
    """Whether it is a hook that makes whoever closes it wait for the kernel. Samples and raw tracepoints do not."""
    is_hook, is_sample = name.role.startswith(EVENT_ROLE), name.role.startswith(EVENT_ROLE + SAMPLING_MARK)
    return is_hook and not is_sample and not bpf.is_raw_tracepoint_link(handle)


class Store:
    """What systemd holds for this service. Without a `manager`, or outside systemd, nothing is stored.

    What the last daemon left is only lent out, as copies. It stays as it is until its owner calls `keep`
    or is discarded, so an adoption that fails loses nothing. One thread at a time may use this.
    """

    def __init__(self, manager: ServiceManager | None = None) -> None:
        self._manager = manager
        self._size = manager.store_size if manager else 0
        self._inherited: dict[str, dict[StoredName, Handle]] = defaultdict(dict)
        self._stored: dict[str, set[StoredName]] = defaultdict(set)
        # By owner, those of the stored that close slowly.
        self._slow: dict[str, set[StoredName]] = defaultdict(set)
        for text, handle in manager.passed if manager else ():
            owner, _, rest = text.partition(".")
            generation, _, role = rest.partition(".")
            name = StoredName(generation, role)
            self._note_stored(owner, name, _closes_slowly(name, handle))
            if self._inherited[owner].setdefault(name, handle) is not handle:
                handle.close()
        self.has_inherited_any = bool(self._inherited)

    @property
    def is_active(self) -> bool:
        return self._size > 0

    def inherited(self, owner: str) -> list[StoredName]:
        """The names of what the last daemon left for an owner, and nobody has taken up yet."""
        return list(self._inherited.get(owner, ()))

    def inherited_journals(self) -> list[Handle]:
        """Every owner's, for a look. They remain the store's."""
        return [
            handle for each in self._inherited.values() for name, handle in each.items() if name.role == JOURNAL_ROLE
        ]

    def borrow(self, owner: str, name: StoredName) -> Handle | None:
        """A copy of an inherited descriptor, for the caller to close."""
        handle = self._inherited.get(owner, {}).get(name)
        return Handle(os.dup(handle.fd)) if handle else None

    def keep(self, owner: str, holdings: Holdings) -> Kept:
        """Make systemd hold these for the owner, as far as there is room, and nothing else.

        It returns when systemd has let go of the rest, so that the caller's close is the last and really detaches.
        """
        try:
            kept = self._keep(owner, holdings) if self.is_active else Kept.NOTHING
        except OSError as error:
            log.warning('cannot hand the descriptors of "%s" to systemd: %s', owner, describe(error))
            return Kept.UNKNOWN
        for handle in self._inherited.pop(owner, {}).values():
            handle.close()
        return kept

    def _keep(self, owner: str, holdings: Holdings) -> Kept:
        stored = self._stored[owner]
        staying = stored.intersection(holdings.leaving)
        if self._make_room(owner, holdings.totals, spared=staying | set(holdings.hooks), before_hooks=True):
            self._add(owner, holdings.totals)
        else:
            # An old state without its later changes would bring back lower totals.
            self._remove(owner, stored)
            return Kept.NOTHING
        self._remove(owner, stored - staying - {*holdings.totals, *holdings.hooks, *holdings.rings})

        if self._allows_hooks(owner, holdings.hooks) and self._make_room(owner, holdings.hooks, spared=stored):
            self._add(owner, holdings.hooks)
            kept = Kept.HOOKS
        else:
            self._remove(owner, holdings.hooks)
            kept = Kept.TOTALS
        if len(holdings.rings.keys() - stored) <= self._room:
            self._add(owner, holdings.rings)
        return kept

    @property
    def _room(self) -> int:
        return self._size - sum(map(len, self._stored.values()))

    def _allows_hooks(self, owner: str, hooks: Handles) -> bool:
        if hooks.keys() <= self._stored[owner]:
            return True
        if self._manager and self._manager.closes_in_background:
            others = [(each, name) for each, names in self._stored.items() if each != owner for name in names]
            all_names = [*others, *((owner, name) for name in hooks)]
            return sum(len(".".join((each, *name))) + 1 for each, name in all_names) <= _MOST_BYTES_OF_NAMES
        of_others = sum(len(names) for each, names in self._slow.items() if each != owner)
        return of_others + sum(_closes_slowly(name, handle) for name, handle in hooks.items()) <= MAX_STORED_HOOKS

    def _make_room(
        self, owner: str, wanted: Handles, spared: Collection[StoredName], before_hooks: bool = False
    ) -> bool:
        """See that these fit, if need be by removing rings, and then the owner's own outdated descriptors.

        What goes `before_hooks` may also take the room of other owners' hooks.
        """
        stored = self._stored[owner]
        lacking = len(wanted.keys() - stored) - self._room
        if lacking <= 0:
            return True
        removable = [(each, _with_role(names, RING_ROLE)) for each, names in self._stored.items()]
        removable.append((owner, stored - wanted.keys() - set(spared) - _with_role(stored, RING_ROLE)))
        if before_hooks:
            others = (each for each in self._stored if each != owner)
            removable += [(each, _with_role(self._stored[each], *HOOK_ROLES)) for each in others]
        if lacking > sum(len(names) for _, names in removable):
            return False
        for each, names in removable:
            if lacking > 0:
                self._remove(each, names)
                lacking -= len(names)
        return True

    def _add(self, owner: str, handles: Handles) -> None:
        for name, handle in handles.items():
            if self._manager and name not in self._stored[owner]:
                is_slow = _closes_slowly(name, handle)
                self._manager.store(".".join((owner, *name)), handle)
                self._note_stored(owner, name, is_slow)

    def _note_stored(self, owner: str, name: StoredName, is_slow: bool) -> None:
        self._stored[owner].add(name)
        if is_slow:
            self._slow[owner].add(name)

    def _remove(self, owner: str, names: Iterable[StoredName]) -> None:
        leaving = self._stored[owner].intersection(names)
        if self._manager and leaving:
            for name in leaving:
                self._manager.unstore(".".join(filter(None, (owner, *name))))
                self._stored[owner].remove(name)
                self._slow[owner].discard(name)
            self._manager.barrier()

    def discard(self, owner: str, names: Iterable[StoredName] | None = None) -> None:
        """Remove these of an owner's descriptors, or all of them, whether they are inherited or not."""
        leaving = {*self._stored[owner], *self.inherited(owner)} if names is None else set(names)
        try:
            self._remove(owner, leaving)
        except OSError as error:
            log.warning('cannot take the descriptors of "%s" back from systemd: %s', owner, describe(error))
        for name in leaving.intersection(self.inherited(owner)):
            self._inherited[owner].pop(name).close()

    def discard_hooks(self, owner: str) -> None:
        """Detach what an owner has inherited, and keep its totals for when it can run again."""
        self.discard(owner, _with_role(self.inherited(owner), *HOOK_ROLES))

    def discard_hooks_if(self, is_unfit: Callable[[HookName], bool]) -> None:
        """Detach some of the hooks that any owner has inherited."""
        for owner in list(self._inherited):
            hooks = _with_role(self.inherited(owner), *HOOK_ROLES)
            self.discard(owner, [name for name in hooks if is_unfit(HookName.parse(name.role.partition("-")[2]))])

    def discard_all_but(self, owners: Collection[str]) -> None:
        """Remove what the last daemon left for owners that are no longer there."""
        for owner in self._inherited.keys() - set(owners):
            self.discard(owner)

    def close(self) -> None:
        """Close this process's copies of what was inherited. systemd keeps its own."""
        while self._inherited:
            for handle in self._inherited.popitem()[1].values():
                handle.close()
