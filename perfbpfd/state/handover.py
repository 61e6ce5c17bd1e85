"""Descriptors that systemd keeps across a restart, named OWNER.CONTENT.ROLE."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from perfbpfd.host.systemd import ServiceManager
from perfbpfd.kernel.syscalls import Handle

# At `systemctl stop`, systemd 252 closes stored events one by one in PID 1, at up to 0.2 s each.
MAX_STORED_HOOKS = 64
EVENT_ROLE, PROGRAM_ROLE, RING_ROLE = "event-", "program-", "ring-"


class Handover:
    def __init__(self, manager: ServiceManager) -> None:
        self._manager = manager
        self._inherited: dict[str, Handle] = {}
        for name, handle in manager.passed:
            if self._inherited.setdefault(name, handle) is not handle:
                handle.close()
        self._stored = set(self._inherited)

    @property
    def is_active(self) -> bool:
        return self._manager.store_size > 0

    def has_inherited(self, owner: str) -> bool:
        return any(name.startswith(f"{owner}.") for name in list(self._inherited))

    def claim(self, prefix: str) -> dict[str, Handle]:
        """By role, what the last daemon left under OWNER.CONTENT. The handles are the caller's now."""
        names = [name for name in self._inherited if name.startswith(f"{prefix}.")]
        return {name.removeprefix(f"{prefix}."): self._inherited.pop(name) for name in names}

    def keep(self, prefix: str, handles: Mapping[str, Handle]) -> bool:
        """Store all of these, or, if they do not fit, none that is not there already. Rings make way for them."""
        named = {f"{prefix}.{role}": handle for role, handle in handles.items()}
        wanted = self._stored | named.keys()
        rings = sorted(name for name in wanted if f".{RING_ROLE}" in name)
        excess = len(wanted) - self._manager.store_size
        if excess > len(rings) or sum(f".{EVENT_ROLE}" in name for name in wanted) > MAX_STORED_HOOKS:
            return False
        self._drop(set(rings[: max(excess, 0)]))
        return self._store(named)

    def keep_rings(self, prefix: str, handles: Mapping[str, Handle]) -> None:
        """Make these the owner's stored rings, if there is room."""
        named = {f"{prefix}.{role}": handle for role, handle in handles.items()}
        self._drop({name for name in self._stored - named.keys() if name.startswith(f"{prefix}.{RING_ROLE}")})
        if len(self._stored | named.keys()) <= self._manager.store_size:
            self._store(named)

    def _store(self, named: Mapping[str, Handle]) -> bool:
        sent = [self._manager.store(name, handle) for name, handle in named.items() if name not in self._stored]
        self._stored.update(named)
        return all(sent)

    def drop(self, prefix: str, roles: Collection[str]) -> None:
        """Returns when systemd has let go, so that the caller's close is the last and really detaches."""
        self._drop({f"{prefix}.{role}" for role in roles})

    def _drop(self, names: set[str]) -> None:
        names &= self._stored
        for name in names:
            self._manager.unstore(name)
        if names:
            self._manager.barrier()
        self._stored -= names

    def discard_unclaimed(self, except_of: Collection[str] = ()) -> None:
        """The owners excepted cannot run now, but may later: their totals stay, and only their hooks go."""
        names = {
            name
            for name in self._inherited
            if name.partition(".")[0] not in except_of or name.rpartition(".")[2].startswith((EVENT_ROLE, PROGRAM_ROLE))
        }
        self._drop(set(names))
        for name in names:
            self._inherited.pop(name).close()
