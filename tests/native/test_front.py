"""The front: what it cannot do, what becomes of it, and what slow clients cost."""

import contextlib
import http.client
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import bcrypt
import pytest

from perfbpfd.outputs.serve.messages import MOST_IDLE_SECONDS
from tests.support.daemon import PATIENCE, ROOT, Daemon, get, wait_for
from tests.support.metrics import Metrics
from tests.support.workloads import paused, run

SERIES = 3000
LARGE = f"""
    p:
      uprobe: TARGET:call
      labels: [arg0]
      max_series: {SERIES}
      histogram: {{value: arg0, buckets: {list(range(1, 65))}}}
"""
ATTEMPTS = """
import os, socket, sys
from perfbpfd.kernel import confinement
from perfbpfd.outputs.serve.front.main import SYSTEM_CALLS

folder, control = sys.argv[1:]
attempts = {
    "write": lambda: open(f"{folder}/new", "w"),
    "read": lambda: open(f"{folder}/perfbpfd.yaml"),
    "rename": lambda: os.rename(f"{folder}/perfbpfd.yaml", f"{folder}/other"),
    "connect": lambda: socket.socket(socket.AF_UNIX).connect(control),
    "signal": lambda: os.kill(os.getppid(), 0),
    "fork": lambda: os.fork() or os._exit(0),
}
confinement._drop_privileges = lambda: False
confinement.confine(SYSTEM_CALLS)
for name, attempt in attempts.items():
    try:
        attempt()
    except OSError:
        print(name)
"""


def test_it_has_no_privilege_and_none_of_the_daemons_descriptors(start):
    [front] = start('calls: {uprobe: "TARGET:call"}').fronts()
    status = dict(line.split(":\t") for line in Path(f"/proc/{front.pid}/status").read_text().splitlines())
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (status["Seccomp"], status["NoNewPrivs"], status["Uid"].split()) == ("2", "1", ["65534"] * 4)
    kinds = {os.readlink(path).partition(":[")[0] for path in Path(f"/proc/{front.pid}/fd").iterdir()}
    assert kinds == {"socket", "pipe", "anon_inode"}


def test_its_filter_alone_keeps_it_from_the_daemons_files_and_socket(start, tmp_path):
    """Under the unit it has the daemon's user. Here it is even root."""
    command = [sys.executable, "-c", ATTEMPTS, tmp_path, start("{}").control]
    refused = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT, timeout=PATIENCE).stdout
    assert refused.split() == ["write", "read", "rename", "connect", "signal", "fork"]


def test_another_takes_its_place_and_no_hit_or_scrape_is_lost(start, target):
    daemon = start('calls: {uprobe: "TARGET:call"}')
    descriptors = daemon.descriptors()
    with paused(target, "steady", 100) as load:
        for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV):
            [front] = daemon.fronts()
            front.send_signal(how)
            wait_for(lambda front=front: not front.is_running())
            assert get(daemon.port).status == 200
    assert daemon.scrape().value("calls_total") == int(load.output)
    assert daemon.descriptors() == descriptors
    assert "the front has ended (it was killed by SIGKILL); starting another" in daemon.log


def test_one_that_is_stopped_is_replaced_and_one_with_nothing_to_do_is_not(start, tmp_path):
    (tmp_path / "idle").mkdir()
    with Daemon(tmp_path / "idle", "{inventory: false, probes: {}}") as idle:
        idle_fronts, daemon = idle.fronts(), start("{}")
        [front] = daemon.fronts()
        front.suspend()
        began = time.monotonic()
        assert get(daemon.port).status == 200
        assert time.monotonic() - began < 3 * MOST_IDLE_SECONDS
        assert not front.is_running() and "the front has ended (it did nothing" in daemon.log
        assert idle.fronts() == idle_fronts


def test_one_that_is_killed_while_it_starts_is_replaced(start):
    daemon = start("{}", wait=False)
    while not (fronts := daemon.fronts()):
        assert daemon.process.poll() is None
    fronts[0].kill()
    daemon.wait_for_log("ready: ")
    assert get(daemon.port).status == 200


def test_it_goes_with_a_daemon_that_is_killed(start):
    daemon = start("{}")
    port = daemon.port
    daemon.stop(signal.SIGKILL)

    def is_free():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) != 0

    wait_for(is_free)


def test_a_daemon_whose_front_cannot_start_says_why(start, tmp_path):
    (tmp_path / "tornado.py").write_text("raise ImportError('no Tornado here')")
    daemon = start("{}", env={"PYTHONPATH": str(tmp_path)}, wait=False)
    assert daemon.process.wait(PATIENCE) == 1
    assert "the front cannot start: ImportError: no Tornado here" in daemon.log


def warnings_per_second(daemon, warning, since):
    """Waits for a second warning, and returns the rate of those after the first."""
    wait_for(lambda: daemon.log.count(warning) >= 2)
    return (daemon.log.count(warning) - 1) / (time.monotonic() - since)


def test_without_descriptors_the_control_socket_pauses_and_then_answers(start):
    daemon = start("{}")
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.socket(socket.AF_UNIX) as client:
        began = time.monotonic()
        client.connect(str(daemon.control))
        client.sendall(b'{"command": "status"}\n')
        assert warnings_per_second(daemon, "cannot accept a client of the control socket", began) <= 1
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
        client.settimeout(PATIENCE)
        assert b'"probes"' in client.makefile("rb").readline()


def test_without_descriptors_the_front_pauses_and_then_answers(start):
    daemon = start("{}")
    [front] = daemon.fronts()

    def set_limit(limit):
        """As the front's own user, which takes no capability."""
        command = ["prlimit", f"--pid={front.pid}", f"--nofile={limit}:"]
        subprocess.run(command, user=front.uids().real, group=front.gids().real, check=True)

    set_limit(0)
    with socket.socket() as client:
        began = time.monotonic()
        client.connect(("127.0.0.1", daemon.port))
        client.sendall(b"GET /-/healthy HTTP/1.0\r\n\r\n")
        assert warnings_per_second(daemon, "the front: cannot accept a client", began) <= 1
        set_limit(100)
        client.settimeout(PATIENCE)
        assert client.recv(12) == b"HTTP/1.1 200"


def begin_scrape(stack, port):
    """A response of which only the headers have been read."""
    connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)))
    connection.request("GET", "/metrics")
    return connection.getresponse()


def test_slow_clients_share_a_body_and_outlast_new_rules(start, target, tmp_path):
    (tmp_path / "web.yml").write_text("{}")
    daemon = start(LARGE, top="web_config_file: web.yml")
    run(target, "count", SERIES)
    size, [front] = len(get(daemon.port).body), daemon.fronts()
    before = front.memory_info().rss
    with contextlib.ExitStack() as stack:
        slow = [begin_scrape(stack, daemon.port) for _ in range(12)]
        assert front.memory_info().rss - before < 4 * size
        hashed = bcrypt.hashpw(b"b", bcrypt.gensalt(4)).decode()
        (tmp_path / "web.yml").write_text(f"basic_auth_users: {{a: '{hashed}'}}")
        assert daemon.cli("reload").returncode == 0
        assert get(daemon.port).status == 401
        assert {response.read().count(b"\nperfbpfd_p_count{") for response in slow} == {SERIES}
    wait_for(lambda: not front.is_running())


def test_the_slowest_clients_make_room_when_every_body_differs(start, target):
    daemon = start(LARGE)
    with contextlib.ExitStack() as stack:
        slow = []
        for _ in range(8):
            run(target, "count", SERIES)
            slow.append(begin_scrape(stack, daemon.port))
        assert Metrics(slow[-1].read().decode()).value("p_count") == 8 * SERIES
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            slow[0].read()
