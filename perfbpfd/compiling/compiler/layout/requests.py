"""The memory of a probe with the source `request`. The prelude's requests/connections.h has the structs."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.host.facts import Facts
from perfbpfd.host.memory import available_bytes
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.layout import WORD, power_of_two
from perfbpfd.probes.language.nodes import RequestWord
from perfbpfd.probes.protocols.base import Common, Protocol
from perfbpfd.probes.sources.request import RequestTarget

# The sizes of the prelude's structs, and how much of a connection's is its protocol's own.
OTHER_SIZE, TLS_CALL_SIZE, CONNECTION_SIZE, WORK_SIZE = 64, 32, 680, 1336
PROTOCOL_WORDS = 11
# For so many sockets at a time, the arena has a word that spares their calls the maps.
HINTS = 1 << 14
# The flags for what a probe asks for, so that its parser keeps nothing else.
KEEPS_TEXT, KEEPS_SIZE = 1, 2
# A text has a byte more than can be read, its NUL, and room for a parser's whole window to be added at its end.
_TEXT_SIZE, _WINDOW_SIZE = tree.SEARCHED_SIZE + WORD, 320
# A probe follows one connection for so much of the host's memory, within these bounds. It knows of more of other kinds.
_MEMORY_PER_CONNECTION, _FEWEST_CONNECTIONS, _MOST_CONNECTIONS, _OTHERS_PER_CONNECTION = 128 << 10, 1 << 13, 1 << 17, 4
_MOST_TLS_CALLS = 1 << 14
# With their texts, fewer statements fit.
_MOST_STATEMENTS, _MOST_STATEMENTS_WITH_TEXT = 1 << 16, 1 << 14


@frozen
class RequestsLayout:
    """What a probe keeps of connections."""

    protocol: Protocol
    follows_tls: bool
    keeps: int
    most_connections: int

    @property
    def text_room(self) -> int:
        return _TEXT_SIZE + _WINDOW_SIZE if self.keeps & KEEPS_TEXT else 0

    @property
    def connection_size(self) -> int:
        return CONNECTION_SIZE + self.text_room

    def maps(self, max_pending: int, as_needed: int) -> dict[int, bpf.MapSpec]:
        """Its maps, by placeholder. `as_needed` is the flag for one that takes memory only as keys come."""
        statements = _MOST_STATEMENTS_WITH_TEXT if self.text_room else _MOST_STATEMENTS
        specs = {
            MapId.CONNECTIONS: ("pb_connections", WORD, self.connection_size, self.most_connections),
            MapId.OTHERS: ("pb_others", WORD, OTHER_SIZE, _OTHERS_PER_CONNECTION * self.most_connections),
            MapId.NOTES: ("pb_notes", WORD, WORD, max_pending),
        }
        maps = {
            each.value: bpf.MapSpec(name, bpf.MAP_HASH, key, value, entries, as_needed)
            for each, (name, key, value, entries) in specs.items()
        }
        # Nothing tells when the entries of these two are no longer needed, so the oldest give way.
        if self.protocol.has_statements:
            sizes = 2 * WORD, WORD + min(self.text_room, _TEXT_SIZE), statements
            maps[MapId.STATEMENTS.value] = bpf.MapSpec("pb_statements", bpf.MAP_LRU_HASH, *sizes)
        if self.follows_tls:
            sizes = WORD, TLS_CALL_SIZE, _MOST_TLS_CALLS
            maps[MapId.TLS_CALLS.value] = bpf.MapSpec("pb_tls_calls", bpf.MAP_LRU_HASH, *sizes)
        return maps


def lay_out_requests(probe: tree.CheckedProbe, requests: RequestTarget, facts: Facts) -> RequestsLayout:
    positions = {part.position for part in probe.parts() if isinstance(part, RequestWord)}
    keeps = KEEPS_TEXT * (Common.TEXT in positions) | KEEPS_SIZE * (Common.REQUEST_BYTES in positions)
    that_fit = power_of_two(available_bytes(facts) // _MEMORY_PER_CONNECTION)
    most_connections = min(max(that_fit, _FEWEST_CONNECTIONS), _MOST_CONNECTIONS)
    return RequestsLayout(requests.protocol, requests.follows_tls, keeps, most_connections)
