"""uevents and interface names, through pyroute2.

These block and are meant for a thread of their own: pyroute2 buffers ahead of `select`,
so its sockets cannot share a loop. Importing it is slow, so that waits until they run.
"""

from __future__ import annotations

import errno
import importlib.util
import sys
import threading
from collections.abc import Iterator

_RTMGRP_LINK = 1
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


def uevents() -> Iterator[str | None]:
    """The subsystem of each uevent. None, first and after an overrun, means that anything may have changed."""
    with _importing:
        _defer_package()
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
        _defer_package()
        from pyroute2.iproute import IPRoute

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
