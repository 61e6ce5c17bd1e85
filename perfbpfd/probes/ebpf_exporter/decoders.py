"""ebpf_exporter's decoders. Each takes bytes and gives bytes, and a label's text is what its last one gives."""

from __future__ import annotations

import errno
import ipaddress
import itertools
import os
from collections.abc import Callable

from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.decoders import syscall_name
from perfbpfd.probes.ebpf_exporter import patterns, pci
from perfbpfd.probes.ebpf_exporter.spec import CGROUP_ROOT, Decoder
from perfbpfd.probes.language.values import Names, NearestSymbol, Topic

# It gives None to drop the key, and raises ValueError for bytes that it cannot decode.
Decode = Callable[[bytes, Decoder, Names], bytes | None]
# Where a number has two names, or Python has none, the one that Go gives.
_ERRNO_NAMES = {**errno.errorcode, 11: "EAGAIN", 35: "EDEADLK", 95: "ENOTSUP", 133: "EHWPOISON"}


def _word(raw: bytes, size: int) -> int:
    if len(raw) < size:
        raise ValueError(f"{len(raw)} bytes are fewer than {size}")
    return int.from_bytes(raw[:size], "little")


def decimal(raw: bytes) -> int:
    """The number that `uint` has printed."""
    if not raw.isdigit():
        raise ValueError(f"{raw!r:.40} is no decimal number")
    return int(raw)


def _uint(raw: bytes) -> bytes:
    if len(raw) not in (1, 2, 4, 8):
        raise ValueError(f"no integer has {len(raw)} bytes")
    return b"%d" % _word(raw, len(raw))


def _inet_ip(raw: bytes) -> bytes:
    if len(raw) not in (4, 16):
        return b"?" + raw.hex().encode()
    address = ipaddress.ip_address(raw)
    return str(getattr(address, "ipv4_mapped", None) or address).encode()


def _dname(raw: bytes) -> bytes:
    parts, position = [], 0
    while position < len(raw):
        start, position = position + 1, position + 1 + raw[position]
        parts.append(raw[start:position])
    if position > len(raw):
        return raw
    return b".".join(parts) if raw else b"."


def _symbol_text(symbol: NearestSymbol) -> bytes:
    return (f"{symbol.name}\t[{symbol.module}]" if symbol.module else symbol.name).encode()


def _ksym(raw: bytes, _: Decoder, names: Names) -> bytes:
    address = _word(raw, 8)
    [found] = names.nearest_symbols((address,))
    return _symbol_text(found) if found and found.address == address else b"unknown_addr:0x%x" % address


def _kstack(raw: bytes, _: Decoder, names: Names) -> bytes:
    addresses = itertools.takewhile(bool, (_word(raw[start:], 8) for start in range(0, len(raw), 8)))
    symbols = names.nearest_symbols(tuple(addresses))
    return b"\n".join(_symbol_text(found) if found else b"??" for found in symbols)


def _majorminor(raw: bytes, _: Decoder, names: Names) -> bytes:
    major, minor = os.major(_word(raw, 4)), os.minor(_word(raw, 4))
    # sysfs writes a slash in a device's name as `!`.
    return (names.device(major, minor) or f"unknown:{major}:{minor}").replace("!", "/").encode()


def _ifname(raw: bytes, _: Decoder, names: Names) -> bytes:
    return (names.interface(_word(raw, 4)) or f"unknown:{_word(raw, 4)}").encode()


def _cgroup(raw: bytes, _: Decoder, names: Names) -> bytes:
    path = names.cgroup(decimal(raw))
    return (CGROUP_ROOT + path).removesuffix("/").encode() if path else b"unknown_cgroup_id:%d" % decimal(raw)


def _errno(number: int) -> bytes:
    return _ERRNO_NAMES.get(number, f"unknown:{number}").encode()


def _syscall(number: int) -> bytes:
    return syscall_name.table(MACHINE).get(number, f"unknown_syscall:{number}").encode()


def _static_map(raw: bytes, decoder: Decoder, _: Names) -> bytes:
    if decoder.static_map is None:
        return b"empty mapping"
    unknown = raw if decoder.allow_unknown else b"unknown:" + raw
    return next((text.encode() for key, text in decoder.static_map if key.encode() == raw), unknown)


def _regexp(raw: bytes, decoder: Decoder, _: Names) -> bytes | None:
    for pattern in map(patterns.compiled, decoder.regexps):
        if pattern.groups < 2 and (found := pattern.search(raw.decode(errors="surrogateescape"))) is not None:
            return found.encode(errors="surrogateescape")
    return None


def _of_bytes(convert: Callable[[bytes], bytes]) -> Decode:
    return lambda raw, decoder, names: convert(raw)


def _of_decimal(convert: Callable[[int], bytes]) -> Decode:
    return lambda raw, decoder, names: convert(decimal(raw))


DECODERS: dict[str, Decode] = {
    "uint": _of_bytes(_uint),
    "string": _of_bytes(lambda raw: raw.partition(b"\0")[0]),
    "hex": _of_bytes(lambda raw: raw.hex().encode()),
    "inet_ip": _of_bytes(_inet_ip),
    "dname": _of_bytes(_dname),
    "ksym": _ksym,
    "kstack": _kstack,
    "majorminor": _majorminor,
    "ifname": _ifname,
    "cgroup": _cgroup,
    "errno": _of_decimal(_errno),
    "syscall": _of_decimal(_syscall),
    "static_map": _static_map,
    "regexp": _regexp,
    "pci_vendor": _of_decimal(pci.vendor),
    "pci_device": _of_decimal(pci.device),
    "pci_class": _of_decimal(pci.class_),
    "pci_subclass": _of_decimal(pci.subclass),
}
# For the decoders that print the host's names, which those are.
TOPICS = {
    "ksym": Topic.SYMBOLS,
    "kstack": Topic.SYMBOLS,
    "majorminor": Topic.DEVICES,
    "ifname": Topic.INTERFACES,
    "cgroup": Topic.CGROUPS,
}
