"""systemd's notification protocol and the descriptors that it passes, as in sd_notify(3)."""

from __future__ import annotations

import array
import os
import select
import socket

from perfbpfd.kernel.syscalls import Handle

_FIRST_PASSED = 3
_PATIENCE = 30.0


class ServiceManager:
    """Does nothing outside systemd. Takes its variables out of the environment, so children cannot use them."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self.watchdog = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        ours = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        count = int(os.environ.pop("LISTEN_FDS", "0")) if ours else 0
        names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
        self.passed = [(name, Handle(_FIRST_PASSED + n)) for n, name in enumerate(names[:count])]
        for _, handle in self.passed:
            os.set_inheritable(handle.fd, False)
        # systemd 254 says how many descriptors it will keep. For older ones the unit sets the variable.
        self.store_size = int(os.environ.get("FDSTORE", "0")) if self._address else 0

    def notify(self, message: str, handle: Handle | None = None) -> bool:
        if not self._address:
            return False
        address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [handle.fd]))] if handle else []
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(_PATIENCE)
                channel.connect(address)
                channel.sendmsg([message.encode()], rights)
        except OSError:
            return False
        return True

    def store(self, name: str, handle: Handle) -> bool:
        # Without FDPOLL=0 systemd would close perf events and maps at once: they poll as hung up.
        return self.notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", handle)

    def unstore(self, name: str) -> None:
        self.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")

    def barrier(self) -> None:
        """Wait until systemd has acted on everything sent so far."""
        ours, theirs = map(Handle, os.pipe())
        with ours, theirs:
            sent = self.notify("BARRIER=1", theirs)
            theirs.close()
            if sent:
                poller = select.poll()
                poller.register(ours, 0)
                poller.poll(_PATIENCE * 1000)
