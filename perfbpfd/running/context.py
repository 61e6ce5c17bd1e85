"""What all the probes of one Engine share."""

from __future__ import annotations

import threading
from dataclasses import field

from perfbpfd.base.frozen import frozen
from perfbpfd.base.loop import Loop
from perfbpfd.host.skip_counters import SkipCounterFinder
from perfbpfd.outputs.export.event_bus import EventBus
from perfbpfd.reading.readers.estate import Estate
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.running.state.store import Store


@frozen
class Context:
    """The loop owns the bus and the estate, and the worker the store."""

    loop: Loop
    store: Store
    bus: EventBus
    names: HostNames
    skip_counters: SkipCounterFinder = field(default_factory=SkipCounterFinder)
    estate: Estate = field(default_factory=Estate)
    # Set when the Engine closes, so that a long job on the worker gives up.
    closing: threading.Event = field(default_factory=threading.Event)

    def now(self) -> float:
        return self.loop.clock.now()
