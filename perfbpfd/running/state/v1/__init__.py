"""Version 1 of the restart state, which is only read. Nothing here may change what it computes.

`convert` is the only way in. The other modules are loaded only if the store has something of that version.
"""

from __future__ import annotations

from collections.abc import Mapping

from perfbpfd.host.facts import Facts
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.state.journal import Contents
from perfbpfd.running.state.names import JOURNAL_ROLE, is_current
from perfbpfd.running.state.store import Store

_INVENTORY = "bpf_programs"


def convert(store: Store, spec: ProbeSpec | None, maps: Mapping[int, MapSpec], facts: Facts | None) -> Contents | None:
    """The contents for a journal of today's version, from what version 1 left for a probe or, with no `spec`, for the
    inventory. None if it left nothing, or only what another probe of that name had counted.

    `maps` are those of the probe's build, and matter only for a user's own program. The store stays as it is.
    Raises Damaged or OSError.
    """
    owner = spec.name if spec else _INVENTORY
    journals = {name.generation: name for name in store.inherited(owner) if name.role == JOURNAL_ROLE}
    if all(map(is_current, journals)):
        return None

    from perfbpfd.running.state.v1.journal import OldJournal
    from perfbpfd.running.state.v1.layouts import recognise

    def read(generation: str) -> OldJournal:
        handle = store.borrow(owner, journals[generation])
        assert handle
        with handle:
            return OldJournal(handle)

    if spec is None:
        return read("1").of_inventory() if "1" in journals else None
    if found := recognise(spec, maps, facts, journals):
        generation, description = found
        return read(generation).of_probe(spec, generation, description)
    return None
