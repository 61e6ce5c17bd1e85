"""uevents and interface names, through pyroute2.

These block and are meant for a thread of their own: pyroute2 buffers ahead of `select`,
so its sockets cannot share a loop. Importing it is slow, so that waits until they run.
"""

from __future__ import annotations

import errno
import threading
from collections.abc import Iterator

_RTMGRP_LINK = 1
# pyroute2's modules import each other in a circle, which fails if two threads enter it at once.
_importing = threading.Lock()


def uevents() -> Iterator[str | None]:
    """The subsystem of each uevent. None, first and after an overrun, means that anything may have changed."""
    with _importing:
        from pyroute2.netlink.uevent import UeventSocket

    while True:
        with UeventSocket() as socket:
            socket.bind()
            yield None
            try:
                while True:
                    yield from (message.get("SUBSYSTEM") or "" for message in socket.get())
            except UnicodeError:
                continue
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise


def interfaces() -> Iterator[dict[int, str]]:
    """Names by index: first of all interfaces, then of those that appear or change."""
    with _importing:
        from pyroute2 import IPRoute

    while True:
        with IPRoute() as watcher:
            watcher.bind(groups=_RTMGRP_LINK)
            with IPRoute() as asker:
                links = list(asker.get_links())
            try:
                while True:
                    names = {link["index"]: link.get_attr("IFLA_IFNAME") for link in links}
                    yield {index: name for index, name in names.items() if isinstance(name, str)}
                    links = list(watcher.get())
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
