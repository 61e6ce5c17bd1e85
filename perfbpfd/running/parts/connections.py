"""What probes keep of connections: the state of the source `request`, and the far ends for peer_unit()."""

from __future__ import annotations

import struct
import time
from collections import Counter
from collections.abc import Mapping

from perfbpfd.compiling.compiler.description import REQUEST_MAPS, MapId
from perfbpfd.host import quiet_maps
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.running.parts.base import Part, bytes_beyond_one_entry

# A key, which is positive for an object of libssl's. The value then begins with its process.
_KEY, _OWNER = struct.Struct("=q"), struct.Struct("=I")
_SECONDS_BETWEEN_WALKS = 60


class Connections(Part):
    """`epoch` is the word of the arena whose change makes programs doubt all that they know of connections."""

    def __init__(self, specs: Mapping[int, MapSpec], epoch: int) -> None:
        self.maps = {each: specs[each] for each in REQUEST_MAPS if each in specs}
        self._epoch = epoch

    def savings(self, facts: Facts) -> Counter[str]:
        return Counter(max_pending=bytes_beyond_one_entry(self.maps[MapId.NOTES], facts))

    def open(self) -> None:
        self._last_walk = time.monotonic()

    def growth(self) -> object:
        """A connection may come at any time."""
        return time.monotonic_ns()

    def hooks_gone(self) -> None:
        """Bytes now pass unseen, so each connection must be taken up again at a request."""
        self.around.words(MapId.ARENA)[self._epoch] += 1

    def sweep(self) -> None:
        """Forget the objects of libssl's whose process has ended. Only those with a known socket go by themselves."""
        if MapId.TLS_CALLS not in self.maps or time.monotonic() - self._last_walk < _SECONDS_BETWEEN_WALKS:
            return
        self._last_walk = time.monotonic()
        for table in (self.around.maps[MapId.CONNECTIONS], self.around.maps[MapId.OTHERS]):
            for key, value in list(quiet_maps.most_items(table)):
                if _KEY.unpack(key)[0] > 0 and not self.around.context.names.has_task(*_OWNER.unpack_from(value)):
                    quiet_maps.editor(table).delete(key)


class Peers(Part):
    """The maps from which peer_unit() knows the far ends of connections."""

    def __init__(self, specs: Mapping[int, MapSpec]) -> None:
        self.maps = {each: specs[each] for each in (MapId.PEERS, MapId.PEER_ENDS)}

    def growth(self) -> object:
        """A connection may come at any time."""
        return time.monotonic_ns()

    def hooks_gone(self) -> None:
        """Sockets now close unseen, and others get their addresses. New hooks will find those that are open."""
        for placeholder in self.maps:
            table = self.around.maps[placeholder]
            if table.is_empty():
                continue
            for key, _ in list(quiet_maps.most_items(table)):
                quiet_maps.editor(table).delete(key)
