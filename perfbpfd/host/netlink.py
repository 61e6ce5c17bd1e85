"""The kernel's notices of modules, CPUs, devices and network interfaces, for a Watcher.

pyroute2 parses the messages. The sockets are plain ones: pyroute2's own cannot be interrupted, and after
an overrun they raise the same error again when they are closed. Importing it is slow, so that is put off.
"""

from __future__ import annotations

import errno
import importlib.util
import os
import socket
import sys
import threading
from collections.abc import Iterator

from perfbpfd.base.errors import HostError
from perfbpfd.base.text import from_c
from perfbpfd.base.watcher import StopSignal

_NETLINK_KOBJECT_UEVENT = 15
# The multicast groups of the kernel's own uevents, and of changes to links.
_KERNEL_UEVENTS, _RTMGRP_LINK = 1, 1
_LARGEST_MESSAGE = 1 << 16
# pyroute2's modules import each other in a circle, which fails if two threads enter it at once.
_importing = threading.Lock()


def _defer_package() -> None:
    """pyroute2's __init__ imports all of it, which takes 10 MB. Run that only if someone asks it for a class."""
    spec = None if "pyroute2" in sys.modules else importlib.util.find_spec("pyroute2")
    if spec is None or spec.loader is None:
        return
    package, execute = importlib.util.module_from_spec(spec), spec.loader.exec_module

    def complete(name: str) -> object:
        if name.islower():  # a module, which the import system will look for next
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        execute(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = complete
    sys.modules["pyroute2"] = package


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


def uevents(stop: StopSignal) -> Iterator[str | None]:
    """The subsystem of each uevent. None means that anything may have changed."""
    with _importing:
        _defer_package()
        from pyroute2.netlink.uevent import MarshalUevent

    parser = MarshalUevent()
    for datagram in _messages(_NETLINK_KOBJECT_UEVENT, _KERNEL_UEVENTS, stop):
        if datagram is None:
            yield None
        else:
            # A device's name need not be UTF-8, and pyroute2 fails on one that is not.
            text = datagram.decode(errors="replace").encode()
            yield from (message.get("SUBSYSTEM") or "" for message in parser.parse(text))


def interfaces(stop: StopSignal) -> Iterator[dict[int, str]]:
    """The names of network interfaces by index: first of all, then of those that appear or change."""
    with _importing:
        _defer_package()
        from pyroute2.netlink.rtnl.marshal import MarshalRtnl

    parser = MarshalRtnl()
    for datagram in _messages(socket.NETLINK_ROUTE, _RTMGRP_LINK, stop):
        if datagram is None:
            names = socket.if_nameindex()
        else:
            names = [(link.get("index"), link.get_attr("IFLA_IFNAME")) for link in parser.parse(datagram)]
        yield {index: from_c(os.fsencode(name)) for index, name in names if name}
