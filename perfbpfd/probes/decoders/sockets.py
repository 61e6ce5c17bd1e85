"""peer(), local(), peer_port() and local_port(): the two ends of a socket of either family.

side() and service_port() say which end of a TCP connection has dialled the other.
"""

from __future__ import annotations

import socket

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.inet import (
    ANY_ADDRESS,
    EITHER_TYPE,
    MAPPED_MARK,
    EitherFamily,
    by_family,
    ipv4_at,
    ipv6_at,
)
from perfbpfd.probes.decoders.plain import Named, Number
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, offset_of, struct_named
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Choice, Load, Operation, Operator
from perfbpfd.probes.language.types import BUILTIN_INTS, Int, Opaque, Pointer, Struct, Type, pointed_to, pointer_to
from perfbpfd.probes.language.values import Names, Shown, Value

_PORT = BUILTIN_INTS["u16"]


def _begins_as_a_socket(type_: Type) -> bool:
    """Every kind of sock has a struct sock_common at its very start."""
    while isinstance(type_, Struct) and type_.name != "sock_common":
        type_ = next((first.type for first in type_.members()), Opaque("nothing"))
    return isinstance(type_, Struct)


def sock_of(value: Value) -> nodes.Word:
    """The address of the socket's struct sock_common. A pointer of no type is taken to be that."""
    target = pointed_to(value.type)
    if isinstance(target, Struct) and target.name == "socket":
        return member(value, "sk").word
    is_void_pointer = isinstance(value.type, Pointer) and target.spelling.endswith("void")
    is_bare_word = isinstance(value.type, Int) and value.type.size == WORD
    if value.is_bytes or not (is_void_pointer or is_bare_word or _begins_as_a_socket(target)):
        raise mismatch(f"a value of type {value.type.spelling} is no socket", "give a pointer to a sock or a socket")
    return value.word


def sock_behind(types: Types, file: Value) -> Value:
    """The struct sock of an open file, or NULL if that is no socket. A socket points back to its file."""
    owner = Value(pointer_to(struct_named(types, "socket")), member(file, "private_data").word)
    sk, is_other = member(owner, "sk"), Operation(Operator.XOR, member(owner, "file").word, file.word)
    return Value(sk.type, Choice(is_other, nodes.Literal(0), sk.word))


def _field(types: Types, name: str) -> nodes.Word:
    """The address of a field of the socket that is bound."""
    return nodes.plus(Bound(), offset_of(types, "sock_common", name))


@frozen
class _Address:
    """Captures one end's address, from its field for IPv4 or that for IPv6."""

    ipv4_field: str
    ipv6_field: str

    def __call__(self, types: Types, value: Value) -> Value:
        if_ipv4 = if_ipv6 = ipv4_at(_field(types, self.ipv4_field))
        if struct_named(types, "sock_common").member(self.ipv6_field):
            # An IPv6 socket that speaks IPv4 has its own IPv4 address sooner than the mapped form of that.
            peer = _field(types, "skc_v6_daddr")
            mark = Operation(Operator.XOR, Load(nodes.plus(peer, WORD), 4), nodes.Literal(MAPPED_MARK))
            speaks_ipv4 = nodes.equals(Operation(Operator.OR, Load(peer, WORD), mark), 0)
            if_ipv6 = nodes.ChoiceOfBytes(
                EITHER_TYPE.size, speaks_ipv4, if_ipv4, ipv6_at(_field(types, self.ipv6_field))
            )
        address = by_family(sock_of(value), offset_of(types, "sock_common", "skc_family"), if_ipv4, if_ipv6)
        return Value(address.type, address.node, _SocketAddress())


@frozen
class _SocketAddress(EitherFamily):
    """IPv4 prints as IPv4 even where an IPv6 socket is only bound to it."""

    kind = "socket_address"

    def show(self, raw: int | bytes, names: Names) -> Shown:
        shown = super().show(raw, names)
        return shown.removeprefix("::ffff:") if isinstance(shown, str) and "." in shown else shown


def _port(types: Types, value: Value, port: nodes.Word) -> Value:
    """One end's port. A socket of any other family has none, so that read fails."""
    # The numbers of the two families differ in one bit.
    is_other = Operation(Operator.XOR, nodes.masked(Load(_field(types, "skc_family"), 2), _SHARED_BITS), _IPV4)
    return Value(_PORT, nodes.Let(sock_of(value), nodes.FailUnlessZero(is_other, port)))


def _peer_port(types: Types, value: Value) -> Value:
    return _port(types, value, nodes.SwapBytes16(Load(_field(types, "skc_dport"), _PORT.size)))


def _local_port(types: Types, value: Value) -> Value:
    """A connection that closes gives up skc_num, and keeps inet_sport. Requests and sockets in TIME_WAIT lack that."""
    port: nodes.Word = Load(_field(types, "skc_num"), _PORT.size)
    if types.named("struct inet_sock"):
        kept = Load(nodes.plus(Bound(), offset_of(types, "inet_sock", "inet_sport")), _PORT.size)
        port = Choice(port, port, nodes.SwapBytes16(kept))
    return _port(types, value, port)


def is_unix(types: Types) -> nodes.Word:
    """Whether the socket that is bound is a Unix socket."""
    return nodes.equals(Load(_field(types, "skc_family"), 2), socket.AF_UNIX)


def was_accepted(types: Types) -> nodes.Word:
    """Other than 0 if the TCP socket that is bound came from a listener.

    It then has its listener's backlog. That may be 0, but the kernel also notes the interface on which the connection
    came, in a field that otherwise serves only for multicast.
    """

    def field(struct: str, name: str, size: int = 4, holder: nodes.Word | None = None) -> nodes.Word:
        return Load(nodes.plus(holder or Bound(), offset_of(types, struct, name)), size)

    interface = field("inet_sock", "mc_index")
    if struct_named(types, "inet_sock").member("pinet6"):
        of_ipv6 = field("inet_sock", "pinet6", WORD)
        either = Operation(Operator.OR, interface, field("ipv6_pinfo", "mcast_oif", holder=of_ipv6))
        interface = Choice(of_ipv6, either, interface)
    return Choice(field("sock", "sk_max_ack_backlog"), nodes.Literal(1), interface)


def _side(types: Types, value: Value) -> Value:
    return Value(_PORT, nodes.Let(sock_of(value), nodes.equals(was_accepted(types), 0)))


def _service_port(types: Types, value: Value) -> Value:
    """Unlike skc_num, inet_sport stays when a connection closes."""
    own = nodes.plus(Bound(), offset_of(types, "inet_sock", "inet_sport"))
    port = Load(Choice(was_accepted(types), own, _field(types, "skc_dport")), _PORT.size)
    return Value(_PORT, nodes.Let(sock_of(value), nodes.SwapBytes16(port)))


_SHARED_BITS = 0xFFFF ^ socket.AF_INET ^ socket.AF_INET6
_IPV4 = nodes.Literal(int(socket.AF_INET))
_ANY_PORT = Value(_PORT, nodes.Literal(0))
DECODERS = [
    Decoder("peer", _SocketAddress(), _Address("skc_daddr", "skc_v6_daddr"), reads_memory=True, any_result=ANY_ADDRESS),
    Decoder(
        "local",
        _SocketAddress(),
        _Address("skc_rcv_saddr", "skc_v6_rcv_saddr"),
        reads_memory=True,
        any_result=ANY_ADDRESS,
    ),
    Decoder("peer_port", Number(), _peer_port, reads_memory=True, prints_names=False, any_result=_ANY_PORT),
    Decoder("local_port", Number(), _local_port, reads_memory=True, prints_names=False, any_result=_ANY_PORT),
    Decoder("side", Named((("server", 0), ("client", 1))), _side, reads_memory=True, any_result=_ANY_PORT),
    Decoder("service_port", Number(), _service_port, reads_memory=True, prints_names=False, any_result=_ANY_PORT),
]
