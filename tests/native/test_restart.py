"""Handing over to the next daemon. A small keeper stands in for systemd; the guest tier uses the real one."""

import array
import os
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest

from perfbpfd.runtime.handover import MAX_STORED_HOOKS
from tests.support.daemon import Daemon
from tests.support.metrics import falls
from tests.support.workloads import paused, run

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
    def __init__(self, folder):
        self.folder, self.stored = folder, {}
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
                self.stored[fields["FDNAME"]] = fds.pop()
            elif "FDSTOREREMOVE" in fields:
                fds.append(self.stored.pop(fields["FDNAME"]))
            for fd in fds:
                os.close(fd)

    def start(self, config):
        env = {"NOTIFY_SOCKET": str(self.folder / "notify"), "FDSTORE": "250", "LISTEN_FDNAMES": ":".join(self.stored)}
        prefix = [sys.executable, "-c", PASS_ON, self.folder / "giver"]
        daemon = Daemon(self.folder, config, "--cache-dir", self.folder / "cache", prefix=prefix, env=env, wait=False)
        with self.giver.accept()[0] as connection:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", self.stored.values()))]
            connection.sendmsg([b"."], rights if self.stored else [])
        daemon.wait_for_log("ready: ")
        return daemon


def renamed(program, old, new):
    """A new file, in which a symbol has another name."""
    upgrade = Path(shutil.copy(program, f"{program}.new"))
    upgrade.write_bytes(upgrade.read_bytes().replace(old, new))
    return upgrade


@pytest.fixture
def keeper(tmp_path):
    made = Keeper(tmp_path)
    yield made
    for fd in made.stored.values():
        os.close(fd)


def test_totals_go_on_through_stops_and_crashes(keeper, configure, target):
    config = configure("""
        few: {uprobe: "TARGET:call", labels: [arg0], max_series: 3, events: [arg0]}
        timed: {uprobe: "TARGET:call", latency: , labels: [pid], expire: 1h}
    """)
    daemon = keeper.start(config)
    with paused(target, "steady", 100) as load:
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM):
            before = daemon.scrape()
            daemon.stop(how)
            daemon = keeper.start(config)
            assert falls(before, daemon.scrape()) == {}
    with daemon:
        metrics, made = daemon.scrape(), int(load.output)
    assert metrics.value("few_total") == metrics.value("timed_seconds_count") == made
    assert metrics.value("few_total", arg0=0) == -(-made // 7)
    assert metrics.books("few")["events_delivered"] + metrics.books("few")["events_lost"] == made


def test_a_crash_does_not_rename_what_was_counted(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:cal[lx]", labels: [function]}')
    daemon = keeper.start(config)
    for _ in range(2):
        run(target, "count", 5)
        daemon.scrape()
    daemon.stop(signal.SIGKILL)
    os.replace(renamed(target, b"\0call\0", b"\0calx\0"), target)
    with keeper.start(config) as daemon:
        assert daemon.scrape().by("calls_total", "function") == {"call": 10}


def test_a_start_from_before_a_gap_is_not_paired_with_a_later_end(keeper, configure, target):
    config = configure('t: {uprobe: "TARGET:begin", latency: {key: arg0, until: {uprobe: "TARGET:finish"}}}')
    with keeper.start(config):
        run(target, "begin", 1, 0)
    for name in [name for name in keeper.stored if ".event-" in name]:
        os.close(keeper.stored.pop(name))
    with keeper.start(config) as daemon:
        run(target, "finish", 1, 0)
        assert daemon.scrape().books("t") == {"hits": 1, "expired": 1}


def test_what_is_stale_or_damaged_starts_afresh(keeper, configure, target):
    probes = "\n".join(
        f'{name}: {{uprobe: "TARGET:call"}}' for name in ("kept", "changed", "damaged", "partial", "removed")
    )
    with keeper.start(configure(probes)):
        run(target, "count", 5)
    names = {(name.split(".")[0], name.split(".")[2]): name for name in keeper.stored}
    os.pwrite(keeper.stored[names["damaged", "journal"]], b"\xff" * 8192, 4096)
    os.close(keeper.stored.pop(names["partial", "map-0"]))
    probes = probes.replace("changed: {", "changed: {labels: [comm], ").rpartition("\n")[0]
    with keeper.start(configure(probes)) as daemon:
        run(target, "count", 2)
        assert daemon.scrape().by("probe_recorded_total", "probe") == {
            "kept": 7,
            "changed": 2,
            "damaged": 2,
            "partial": 2,
        }
    assert sorted(name.split(".")[0] for name in keeper.stored if ".event-" in name) == [
        "changed",
        "damaged",
        "kept",
        "partial",
    ]


def test_totals_wait_for_a_probe_that_cannot_run_yet(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:call"}')
    with keeper.start(config):
        run(target, "count", 5)
    os.rename(target, f"{target}.away")
    with keeper.start(config) as daemon:
        assert daemon.scrape().value("probe_hits_total") is None
        os.rename(f"{target}.away", target)
        assert daemon.wait(lambda metrics: metrics.value("probe_up")).value("calls_total") == 5


def test_what_is_stored_is_capped(keeper, configure):
    probes = "\n".join(f'p{n}: {{uretprobe: "TARGET:[bfgn][aei]*"}}' for n in range(5))
    with keeper.start(configure(probes)) as daemon:
        assert daemon.scrape().value("probe_up") == 5
        assert "it will miss the hits during a restart" in daemon.log
    assert 0 < sum(".event-" in name for name in keeper.stored) <= MAX_STORED_HOOKS
