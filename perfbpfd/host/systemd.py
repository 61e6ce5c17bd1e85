"""systemd's notification protocol, and the descriptors that it passes to a service, as in sd_notify(3)."""

from __future__ import annotations

import array
import errno
import functools
import logging
import os
import select
import socket
import subprocess

from perfbpfd.kernel.syscalls import Handle

_FIRST_PASSED_FD = 3
_PATIENCE = 30.0

log = logging.getLogger(__name__)


class ServiceManager:
    """The systemd that started this process. Outside systemd it does nothing.

    It takes systemd's variables out of the environment, so that children cannot use them.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # The seconds after which systemd takes a silent daemon for dead; 0 for never.
        self.watchdog = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        is_for_us = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        count = int(os.environ.pop("LISTEN_FDS", "0")) if is_for_us else 0
        names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
        self.passed = [(name, Handle(_FIRST_PASSED_FD + n)) for n, name in enumerate(names[:count])]
        for _, handle in self.passed:
            os.set_inheritable(handle.fd, False)
        # systemd 254 says how many descriptors it will keep. For older ones the unit says it.
        self.store_size = int(os.environ.get("FDSTORE") or os.environ.get("PERFBPFD_FDSTORE") or 0) if address else 0

    @functools.cached_property
    def closes_in_background(self) -> bool:
        """Whether systemd closes stored descriptors in processes of their own, as it does from version 254."""
        try:
            said = subprocess.run(["systemctl", "--version"], capture_output=True, timeout=_PATIENCE, check=True)
            return int(said.stdout.split()[1]) >= 254
        except (OSError, subprocess.SubprocessError, IndexError, ValueError):
            return False

    def _send(self, message: str, handle: Handle | None = None) -> None:
        if not self._address:
            return
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [handle.fd]))] if handle else []
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(_PATIENCE)
            channel.connect(self._address)
            channel.sendmsg([message.encode()], rights)

    def notify(self, message: str) -> None:
        """Send a notice such as READY=1. A failure is logged."""
        try:
            self._send(message)
        except OSError as error:
            log.warning("cannot send %s to systemd: %s", message.partition("=")[0], error.strerror or error)

    def store(self, name: str, handle: Handle) -> None:
        """Have systemd keep a copy of the descriptor. Raises OSError, as the next two do."""
        # Without FDPOLL=0 systemd would close perf events and maps at once: they poll as hung up.
        self._send(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", handle)

    def unstore(self, name: str) -> None:
        self._send(f"FDSTOREREMOVE=1\nFDNAME={name}")

    def barrier(self) -> None:
        """Wait until systemd has acted on everything sent so far. It shows that by closing a pipe."""
        ours, theirs = map(Handle, os.pipe())
        with ours, theirs:
            self._send("BARRIER=1", theirs)
            theirs.close()
            poller = select.poll()
            poller.register(ours, 0)
            if not poller.poll(_PATIENCE * 1000):
                raise OSError(errno.ETIMEDOUT, f"systemd has not answered for {_PATIENCE:.0f} s")
