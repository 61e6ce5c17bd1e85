"""The further hooks of a probe that uses peer_unit(). They note the owner of each end of each TCP connection.

The two ends of one connection know each other by their first sequence numbers. Unlike addresses and ports, those are
the same in every network namespace and behind any translation. prelude/peers.h has the maps.
"""

from __future__ import annotations

from collections.abc import Iterator

from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.sockets import was_accepted
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, struct_named
from perfbpfd.probes.language.nodes import Operation, Operator
from perfbpfd.probes.language.types import UINT64, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import Site, Statement, Wanted, fixed
from perfbpfd.probes.sources.connection import connection_sites
from perfbpfd.probes.sources.rawtracepoint import RawTracepoint


def _first_numbers(types: Types, sk: Value) -> tuple[nodes.Word, nodes.Word]:
    """The sequence numbers of the first bytes that a socket has sent and received. A client counts its SYN as sent."""
    tcp = Value(pointer_to(struct_named(types, "tcp_sock")), sk.word)

    def first(position: str, count: str) -> nodes.Word:
        return Operation(Operator.SUBTRACT, member(tcp, position).word, member(tcp, count).word)

    is_client = nodes.Let(sk.word, nodes.equals(was_accepted(types), 0))
    return Operation(Operator.ADD, first("snd_una", "bytes_acked"), is_client), first("rcv_nxt", "bytes_received")


def peer_sites(facts: Facts) -> Iterator[tuple[Site, Statement]]:
    """Each of those hooks' sites with its statement, in the order in which to attach them."""
    types = KernelTypes(facts)
    [closing] = RawTracepoint().find("tcp_destroy_sock", facts, Wanted()).sites
    yield closing, Statement("FORGET_END", (closing.arguments["sk"],))
    for site in connection_sites(facts):
        sk = site.arguments["sk"](types)
        words = sk.word, *_first_numbers(types, sk), decoders()["unit"].apply(types, sk).word
        yield site, Statement("NOTE_END", tuple(fixed(Value(UINT64, word)) for word in words))
