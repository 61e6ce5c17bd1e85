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
from tests.support.daemon import PATIENCE, Daemon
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
        self.folder, self.stored, self.size = folder, {}, 250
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
                self.stored[fields["FDNAME"]] = fds.pop()
            elif "FDSTOREREMOVE" in fields:
                fds.append(self.stored.pop(fields["FDNAME"]))
            for fd in fds:
                os.close(fd)

    def start(self, config):
        env = {
            "NOTIFY_SOCKET": str(self.folder / "notify"),
            "FDSTORE": str(self.size),
            "LISTEN_FDNAMES": ":".join(self.stored),
        }
        prefix = [sys.executable, "-c", PASS_ON, self.folder / "giver"]
        daemon = Daemon(self.folder, config, "--cache-dir", self.folder / "cache", prefix=prefix, env=env, wait=False)
        with self.giver.accept()[0] as connection:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", self.stored.values()))]
            connection.sendmsg([b"."], rights if self.stored else [])
        daemon.wait_for_log("ready: ")
        self._catch_up()
        return daemon

    def _catch_up(self):
        ours, theirs = socket.socketpair()
        with ours, theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.connect(str(self.folder / "notify"))
            socket.send_fds(channel, [b"BARRIER=1"], [theirs.fileno()])
            theirs.close()
            ours.settimeout(PATIENCE)
            ours.recv(1)

    def named(self, role):
        return {name for name in list(self.stored) if f".{role}" in name}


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


def test_rings_are_adopted_and_their_losses_count_once(keeper, configure, target, tmp_path):
    (tmp_path / "own.c").write_text(
        "BPF_PERF_OUTPUT(out); struct note { long n; };\n"
        "int f(struct pt_regs *ctx, long n) { struct note note = {n}; return out.perf_submit(ctx, &note, 8); }"
    )
    config = configure("""
        own: {ring_pages: 1, program: {file: own.c, attach: {f: {uprobe: "TARGET:call"}}}}
        made: {ring_pages: 1, uprobe: "TARGET:call", events: [arg0]}
    """)
    stored = []
    for total in (3000, 6000, 9000):
        daemon = keeper.start(config)
        stored.append(keeper.named("ring-"))
        daemon.process.send_signal(signal.SIGSTOP)
        run(target, "count", 3000)
        daemon.process.send_signal(signal.SIGCONT)
        for name in ("own", "made"):
            books = daemon.scrape().books(name)
            assert books["events_delivered"] + books["events_lost"] == total
            assert daemon.events(name, 1)
        daemon.stop(signal.SIGKILL)
    assert stored[0] == stored[1] == stored[2]
    assert len(stored[0]) == 2 * os.cpu_count()


def test_a_ring_that_has_left_its_map_is_not_adopted(keeper, configure, target):
    config = configure('calls: {uprobe: "TARGET:call", events: [arg0]}')
    keeper.start(config).stop(signal.SIGKILL)
    replaced = {name: keeper.stored.pop(name) for name in keeper.named("ring-")}
    keeper.start(config).stop(signal.SIGKILL)
    for name in keeper.named("ring-"):
        os.close(keeper.stored.pop(name))
    keeper.stored |= replaced
    with keeper.start(config) as daemon:
        run(target, "count", 5)
        assert daemon.scrape().books("calls")["events_delivered"] == 5
    assert replaced and not replaced.keys() & keeper.named("ring-")


def test_rings_make_way_for_totals_and_hooks(keeper, configure, target):
    noted, plain = 'noted: {uprobe: "TARGET:call", events: [arg0]}', 'plain: {uprobe: "TARGET:call"}'
    keeper.start(configure(f"{noted}\n{plain}")).stop(signal.SIGKILL)
    keeper.size = len(keeper.stored) - len(keeper.named("ring-"))
    keeper.start(configure(noted)).stop(signal.SIGKILL)
    for total in (5, 10):
        with keeper.start(configure(f"{noted}\n{plain}")) as daemon:
            run(target, "count", 5)
            metrics = daemon.scrape()
            assert metrics.value("plain_total") == metrics.books("noted")["events_delivered"] == total
            assert "it will miss the hits" not in daemon.log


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
    for name in keeper.named("event-"):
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
    assert sorted(name.split(".")[0] for name in keeper.named("event-")) == ["changed", "damaged", "kept", "partial"]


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
    assert 0 < len(keeper.named("event-")) <= MAX_STORED_HOOKS
