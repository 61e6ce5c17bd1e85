"""The kernel's notices of modules, CPUs, devices and network interfaces, for a Watcher.

pyroute2 parses those of interfaces. The sockets are plain ones: pyroute2's own cannot be interrupted, and after
an overrun they raise the same error again when they are closed. Importing it is slow, so that is put off.
"""

from __future__ import annotations

import errno
import os
import re
import socket
from collections.abc import Iterator
from typing import NamedTuple

from perfbpfd.base.errors import HostError
from perfbpfd.base.imports import defer_package
from perfbpfd.base.text import from_c
from perfbpfd.base.watcher import StopSignal

_NETLINK_KOBJECT_UEVENT = 15
# The multicast groups of the kernel's own uevents, and of changes to links.
_KERNEL_UEVENTS, _RTMGRP_LINK = 1, 1
_LARGEST_MESSAGE = 1 << 16
# A uevent is a heading and then NAME=VALUE fields, each with a NUL at its end. Nearly every daemon follows uevents,
# and pyroute2's parser would cost it 3 MB for these few fields.
_SUBSYSTEM = re.compile(rb"\0SUBSYSTEM=([^\0]*)")
_LOADED_MODULE = re.compile(rb"add@/module/([^/\0]+)\0")
# Marks a uevent that a program has asked for, as `udevadm trigger` does. Nothing has happened then.
_SYNTHETIC = b"\0SYNTH_UUID="


class Uevent(NamedTuple):
    subsystem: str
    # The name of the module, if it tells that one has been loaded.
    loaded_module: str | None = None

    @classmethod
    def parse(cls, datagram: bytes) -> Uevent:
        subsystem = _SUBSYSTEM.search(datagram)
        module = None if _SYNTHETIC in datagram else _LOADED_MODULE.match(datagram)
        return cls(from_c(subsystem[1]) if subsystem else "", from_c(module[1]) if module else None)


def _messages(protocol: int, groups: int, stop: StopSignal) -> Iterator[bytes | None]:
    """Each datagram of a netlink group. None comes first, and again whenever datagrams have been dropped."""
    while not stop.is_set:
        try:
            channel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        except OSError as error:
            raise HostError(f"no netlink socket: {error.strerror}", "allow AF_NETLINK sockets") from None
        with channel:
            channel.bind((0, groups))
            yield None
            try:
                while stop.wait_for(channel.fileno()):
                    yield channel.recv(_LARGEST_MESSAGE)
            except OSError as error:
                # What is still queued is older than what was dropped, so it goes with the socket.
                if error.errno != errno.ENOBUFS:
                    raise


def uevents(stop: StopSignal) -> Iterator[Uevent | None]:
    """Each uevent. None means that anything may have changed."""
    for datagram in _messages(_NETLINK_KOBJECT_UEVENT, _KERNEL_UEVENTS, stop):
        yield None if datagram is None else Uevent.parse(datagram)


def interfaces(stop: StopSignal) -> Iterator[dict[int, str]]:
    """The names of network interfaces by index: first of all, then of those that appear or change."""
    # All of it would take 10 MB.
    defer_package("pyroute2")
    from pyroute2.netlink.rtnl.marshal import MarshalRtnl

    parser = MarshalRtnl()
    for datagram in _messages(socket.NETLINK_ROUTE, _RTMGRP_LINK, stop):
        if datagram is None:
            names = socket.if_nameindex()
        else:
            names = [(link.get("index"), link.get_attr("IFLA_IFNAME")) for link in parser.parse(datagram)]
        yield {index: from_c(os.fsencode(name)) for index, name in names if name}
