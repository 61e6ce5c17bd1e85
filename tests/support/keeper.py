"""A stand-in for systemd's descriptor store. The guest tier uses the real one."""

import array
import os
import socket
import sys
import threading
from unittest import mock

from perfbpfd.host.systemd import ServiceManager
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.running.state.store import Store
from tests.support.daemon import PATIENCE, Daemon

# Takes the stored descriptors from a socket, and passes them on as systemd would.
PASS_ON = """
import fcntl, os, socket, sys
with socket.socket(socket.AF_UNIX) as keeper:
    keeper.connect(sys.argv[1])
    received = socket.recv_fds(keeper, 1, 250)[1]
fds = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 500) for fd in received]
for fd in received:
    os.close(fd)
for n, fd in enumerate(fds):
    os.dup2(fd, 3 + n)
os.execve(sys.argv[2], sys.argv[2:], {**os.environ, "LISTEN_PID": str(os.getpid()), "LISTEN_FDS": str(len(fds))})
"""


class Keeper:
    """Keeps the descriptors that a daemon stores, by name in `stored`, and passes them to the next daemon."""

    def __init__(self, folder):
        self.folder, self.stored, self.size = folder, {}, 250
        # Every other message, such as READY=1.
        self.notices = []
        self._daemons = []
        self.notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notify.bind(str(folder / "notify"))
        self.giver = socket.create_server(str(folder / "giver"), family=socket.AF_UNIX)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while True:
            message, fds, *_ = socket.recv_fds(self.notify, 4096, 1)
            fields = dict(line.split("=", 1) for line in message.decode().splitlines())
            if "FDSTORE" in fields:
                assert fields["FDPOLL"] == "0"
                assert len(self.stored) < self.size
                assert fields["FDNAME"] not in self.stored
                self.stored[fields["FDNAME"]] = fds.pop()
            elif "FDSTOREREMOVE" in fields:
                fds.append(self.stored.pop(fields["FDNAME"]))
            elif "BARRIER" not in fields:
                self.notices.append(message.decode())
            for fd in fds:
                os.close(fd)

    @property
    def _environment(self):
        return {"NOTIFY_SOCKET": str(self.folder / "notify"), "FDSTORE": str(self.size)}

    def store(self):
        """What is stored, for an Engine in this process."""
        self.catch_up()
        with mock.patch.dict(os.environ, self._environment):
            manager = ServiceManager()
        manager.passed = [(name, Handle(os.dup(fd))) for name, fd in self.stored.items()]
        return Store(manager)

    def start(self, config, *arguments, wait=True, **options):
        """Start a daemon with what is stored. `options` are those of Daemon."""
        self.catch_up()
        env = {**self._environment, "LISTEN_FDNAMES": ":".join(self.stored)}
        prefix = [sys.executable, "-c", PASS_ON, self.folder / "giver"]
        env |= options.pop("env", {})
        daemon = Daemon(self.folder, config, *arguments, prefix=prefix, env=env, wait=False, **options)
        self._daemons.append(daemon)
        with self.giver.accept()[0] as connection:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", self.stored.values()))]
            connection.sendmsg([b"."], rights if self.stored else [])
        if wait:
            daemon.wait_for_log("ready: ")
            self.catch_up()
        return daemon

    def catch_up(self):
        """Wait until every message sent so far has been acted on."""
        ours, theirs = socket.socketpair()
        with ours, theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.connect(str(self.folder / "notify"))
            socket.send_fds(channel, [b"BARRIER=1"], [theirs.fileno()])
            theirs.close()
            ours.settimeout(PATIENCE)
            ours.recv(1)

    def named(self, role):
        return {name for name in list(self.stored) if f".{role}" in name}

    def close(self):
        for daemon in self._daemons:
            daemon.process.kill()
            daemon.process.wait(PATIENCE)
        self.empty()

    def empty(self):
        """As `systemctl stop` does."""
        self.catch_up()
        while self.stored:
            os.close(self.stored.popitem()[1])
