"""A network namespace that has only loopback, so that its counters show one load and nothing else."""

import re
import subprocess
from pathlib import Path

from tests.matrix.load.units import output_of
from tests.support.daemon import wait_for

_LISTEN, _TIME_WAIT = "0A", "06"


class Network:
    """`prefix` runs a command inside it."""

    def __init__(self):
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        self._files = Path(f"/proc/{self._holder.pid}/net")
        self.prefix = ("nsenter", f"--net=/proc/{self._holder.pid}/ns/net")

    def run(self, *command):
        return output_of(*self.prefix, *command)

    def counters(self):
        """All of /proc/net/snmp, netstat and snmp6, by the names that nstat gives them, such as TcpRetransSegs."""
        counters = {name: int(value) for name, value in map(str.split, self._lines("snmp6"))}
        lines = self._lines("snmp") + self._lines("netstat")
        for names, values in zip(lines[::2], lines[1::2], strict=True):
            group, *names = names.split()
            counters |= {group[:-1] + name: int(value) for name, value in zip(names, values.split()[1:], strict=True)}
        return counters

    def bytes_of_open_connections(self, port):
        """What `ss` says that the clients of a port have sent, without what they sent again, and have received."""
        text = self.run("ss", "--tcp", "--info", "--numeric", "state", "established", f"dport = :{port}")

        def total(name):
            return sum(map(int, re.findall(rf"\bbytes_{name}:(\d+)", text)))

        return {"sent": total("sent") - total("retrans"), "received": total("received")}

    def wait_for_listener(self):
        wait_for(lambda: _LISTEN in self._tcp_states(), "a server to listen")

    def wait_until_closed(self):
        """A connection can outlive its program, and go on sending."""
        wait_for(lambda: self._tcp_states() <= {_LISTEN, _TIME_WAIT}, lambda: self.run("ss", "-tan"), patience=90)

    def remove(self):
        self._holder.communicate()

    def _lines(self, file):
        return (self._files / file).read_text().splitlines()

    def _tcp_states(self):
        return {line.split()[3] for file in ("tcp", "tcp6") for line in self._lines(file)[1:]}
