"""inet(): an IPv4 or IPv6 address in network order, alone or in a sockaddr."""

from __future__ import annotations

import ipaddress
import socket

from perfbpfd.base.errors import ProbeError, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, load, typed
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Literal, Load, Operation, Operator
from perfbpfd.probes.language.types import UINT32, UINT64, Array, Int, Struct, Type, pointed_to
from perfbpfd.probes.language.values import Names, Pattern, Printer, Shown, Value

_IPV4_SIZE = 4
_IPV6_SIZE = 16
_IPV6_TYPE = Array(UINT32, 4, "an IPv6 address")
# An IPv4 address inside an IPv6 one follows these bytes.
_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
MAPPED_MARK = int.from_bytes(_MAPPED_PREFIX[WORD:], "little")

# An address of either family is kept as an IPv6 address and one more word, which is one of these.
EITHER_TYPE = Array(UINT64, 3, "an IP address")
_NO_ADDRESS, _IS_IPV6, _IS_IPV4 = 0b00, 0b01, 0b11
# Where the address is in a sockaddr_in and a sockaddr_in6, and the sizes of arrays that hold a sockaddr.
_IN_SOCKADDR_IN, _IN_SOCKADDR_IN6 = 4, 8
_SOCKADDR_SIZES = (0, 28, 128)


def _network(word: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(word, strict=False)
    except ValueError:
        return None


@frozen
class Inet(Printer):
    """Prints a word as an IPv4 address, and bytes by their length."""

    kind = "inet"
    is_address = True

    def show(self, raw: int | bytes, names: Names) -> Shown:
        packed = (raw & 0xFFFFFFFF).to_bytes(_IPV4_SIZE, "little") if isinstance(raw, int) else raw
        return socket.inet_ntop(socket.AF_INET if len(packed) == _IPV4_SIZE else socket.AF_INET6, packed)

    def constant(self, word: str) -> int | None:
        network = _network(word)
        is_one_ipv4_address = network is not None and network.version == 4 and network.num_addresses == 1
        return int.from_bytes(network.network_address.packed, "little") if network and is_one_ipv4_address else None

    def encode(self, word: str) -> bytes | None:
        network = _network(word)
        return network.network_address.packed if network and network.prefixlen == 8 * _IPV6_SIZE else None

    def network(self, word: str, size: int) -> Pattern | None:
        network = _network(word)
        if network is None or (network.version == 6 and size < _IPV6_SIZE):
            return None
        content, mask = network.network_address.packed, network.netmask.packed
        if network.version == 4 and size >= _IPV6_SIZE:
            return Pattern(_MAPPED_PREFIX + content, b"\xff" * len(_MAPPED_PREFIX) + mask)
        return Pattern(content, mask)


@frozen
class EitherFamily(Inet):
    """Prints an address of EITHER_TYPE. It is null if the socket or the sockaddr is of another family."""

    kind = "either_family"

    def show(self, raw: int | bytes, names: Names) -> Shown:
        assert isinstance(raw, bytes)
        if raw[_IPV6_SIZE] == _NO_ADDRESS:
            return None
        return super().show(raw[len(_MAPPED_PREFIX) if raw[_IPV6_SIZE] == _IS_IPV4 else 0 : _IPV6_SIZE], names)

    def encode(self, word: str) -> bytes | None:
        return None

    def network(self, word: str, size: int) -> Pattern | None:
        pattern = super().network(word, size)
        is_an_address = bytes([_IS_IPV4 & _IS_IPV6])
        return Pattern(pattern.content + is_an_address, pattern.mask + is_an_address) if pattern else None


def ipv4_at(address: nodes.Word) -> nodes.Bytes:
    """The IPv4 address that lies there, as EITHER_TYPE."""
    low_half = Operation(Operator.OR, Literal(MAPPED_MARK), nodes.shift_left(Load(address, _IPV4_SIZE), 32))
    return nodes.Joined(EITHER_TYPE.size, (Literal(0), low_half, Literal(_IS_IPV4)))


def ipv6_at(address: nodes.Word) -> nodes.Bytes:
    halves = Load(address, WORD), Load(nodes.plus(address, WORD), WORD)
    return nodes.Joined(EITHER_TYPE.size, (*halves, Literal(_IS_IPV6)))


def by_family(holder: nodes.Word, family_offset: int, if_ipv4: nodes.Bytes, if_ipv6: nodes.Bytes) -> Value:
    """One of two addresses, by the family that the struct at `holder` has. In them, `Bound` stands for `holder`."""
    size, family = EITHER_TYPE.size, Load(nodes.plus(Bound(), family_offset), 2)
    other = nodes.ChoiceOfBytes(size, nodes.equals(family, socket.AF_INET6), if_ipv6, nodes.bytes_from(bytes(size)))
    chosen = nodes.ChoiceOfBytes(size, nodes.equals(family, socket.AF_INET), if_ipv4, other)
    return Value(EITHER_TYPE, nodes.LetForBytes(size, holder, chosen), EitherFamily())


def _no_address(type_: Type) -> ProbeError:
    return mismatch(
        f"inet() needs an address or a sockaddr, and this is {type_.spelling}",
        "for a socket, use peer() or local(); for an untyped pointer, .as(in_addr), .as(in6_addr) or .as(sockaddr)",
    )


def plain_address(value: Value) -> Value:
    """A number, or whatever of 4 or 16 bytes lies at an address, as an IP address."""
    if isinstance(value.type, Int) and value.type.size >= _IPV4_SIZE:
        return typed(value.word, UINT32)
    size = pointed_to(value.type).size
    if value.is_bytes or size not in (_IPV4_SIZE, _IPV6_SIZE):
        raise _no_address(value.type)
    if size == _IPV4_SIZE:
        return load(value.word, UINT32)
    return Value(_IPV6_TYPE, nodes.LoadBytes(_IPV6_SIZE, value.word))


def _is_sockaddr(type_: Type) -> bool:
    """A tracepoint keeps one in an array of bytes."""
    if isinstance(type_, Array):
        return type_.element.size == 1 and type_.size in _SOCKADDR_SIZES
    return isinstance(type_, Struct) and type_.name.removeprefix("__kernel_").startswith("sockaddr")


def _may_be_address(type_: Type) -> bool:
    """The kernel's structs for addresses say so in their names, or in those of their members."""
    if isinstance(type_, Struct):
        names = (type_.name, type_.spelling, *(member.name + member.type.spelling for member in type_.members()))
        return any("addr" in name or name.startswith(("ip", "in6")) for name in names)
    return not (isinstance(type_, Array) and type_.element.spelling.removeprefix("const ") == "char")


def _capture(types: Types, value: Value) -> Value:
    target = pointed_to(value.type)
    if value.is_bytes or not (_is_sockaddr(target) or _may_be_address(target)):
        raise _no_address(value.type)
    if not _is_sockaddr(target):
        return plain_address(value)
    addresses = ipv4_at(nodes.plus(Bound(), _IN_SOCKADDR_IN)), ipv6_at(nodes.plus(Bound(), _IN_SOCKADDR_IN6))
    return by_family(value.word, 0, *addresses)


ANY_ADDRESS = Value(EITHER_TYPE, nodes.bytes_from(bytes(EITHER_TYPE.size)), EitherFamily())
DECODERS = [Decoder("inet", Inet(), _capture)]
