"""What a request costs on Redis, nginx and PostgreSQL under their own benchmarks, in guest instructions.

A guest has one CPU, whose busy time is all that the server, the client, the kernel and the daemon do.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.results import Row, expect
from perfbpfd.probes import catalog
from tests.support import postgres
from tests.support.daemon import sh, wait_for

# In guest seconds: the longest period of the daemon's own work, which is that of its sweeps.
PERIOD = 10
# How long a client runs before it is measured, and then. With no probes, less will do.
WITH_PROBES, BARE = (3, PERIOD), (0.5, 1)
REDIS_PORT, NGINX_PORT = 6379, 8080
# A request and its answer take one TCP segment each. A short run of so many requests checks that.
SEGMENTS_PER_REQUEST, FEW, ENDLESS = 2, 2000, 1_000_000
# These hook libraries. All others hook the kernel.
_OF_LIBRARIES = ("heap", "name_lookup_duration", "tls_traffic")
# The words for each setting, its bundled probes, and the most that they should add, in percent.
SETTINGS = {
    "defaults": ("the defaults", ["default"], 1),
    "all": ("every kernel probe", [name for name in catalog.bundled() if name not in _OF_LIBRARIES], 10),
}
_NGINX = f"""
daemon off; pid nginx.pid; error_log stderr;
events {{}}
http {{ access_log off; keepalive_requests {ENDLESS}; server {{ listen 127.0.0.1:{NGINX_PORT}; root .; }} }}
"""

# Gives the command that makes so many requests, over one connection.
Client = Callable[[int], str]


def measure(folder: Path) -> Iterator[Row]:
    def in_guest(setting: str) -> dict[str, list[float]]:
        tools.in_guest("servers", folder / setting, *tools.COUNTING_GUEST, "--systemd")
        return dict(json.loads((folder / setting).read_text()))

    with ThreadPoolExecutor() as pool:
        figures = dict(zip(SETTINGS, pool.map(in_guest, SETTINGS), strict=True))
    for server in figures["defaults"]:
        for setting, (words, _, limit) in SETTINGS.items():
            bare, probed = figures[setting][server]
            costs = {"perfbpfd": round(probed), "no probe": round(bare)}
            target, most = f"{limit}% more", bare * (1 + limit / 100)
            what, remark = f"{server}, under {words}", f"{probed / bare - 1:.1%} more"
            yield Row(what, "instructions per request", costs, target, most, remark=remark)


@contextlib.contextmanager
def _running(command: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
            expect(f"the status of {command}", process.poll(), None)
        finally:
            process.terminate()


def _listening_ports() -> set[int]:
    return {each.laddr.port for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN}


@contextlib.contextmanager
def _servers(folder: Path) -> Iterator[dict[str, Client]]:
    folder.chmod(0o755)
    (folder / "redis.conf").write_text(f'bind 127.0.0.1\nport {REDIS_PORT}\nsave ""\n')
    (folder / "nginx.conf").write_text(_NGINX)
    (folder / "page.html").write_text("x" * 600)
    with (
        _running(f"redis-server {folder}/redis.conf"),
        _running(f"nginx -p {folder} -c nginx.conf"),
        postgres.postgres(host="127.0.0.1") as database,
    ):
        wait_for(lambda: {REDIS_PORT, NGINX_PORT} <= _listening_ports(), "the servers to listen")
        pgbench = postgres.program("pgbench")
        sh(f"{pgbench} --initialize {database}")
        yield {
            "Redis": lambda n: f"redis-benchmark -p {REDIS_PORT} -c 1 -n {n} -t set -q",
            "nginx": lambda n: f"ab -k -n {n} http://127.0.0.1:{NGINX_PORT}/page.html",
            "PostgreSQL": lambda n: f"{pgbench} --no-vacuum --select-only -t {n} {database}",
        }


def _requests() -> float:
    """How many there have been, by the kernel's count of the segments that it has sent."""
    names, numbers = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:4] == "Tcp:")
    return int(numbers[names.index("OutSegs")]) / SEGMENTS_PER_REQUEST


def _per_request(client: Client, seconds: tuple[float, float], settle: Callable[[], None]) -> float:
    """After the warming, the client is held until the daemon has read the programs that it has met."""
    warming, measuring = seconds
    with _running(client(ENDLESS)) as process:
        time.sleep(warming)
        process.send_signal(signal.SIGSTOP)
        settle()
        process.send_signal(signal.SIGCONT)
        began, before = tools.busy_seconds(), _requests()
        time.sleep(measuring)
        return 1e9 * (tools.busy_seconds() - began) / (_requests() - before)


def _in_guest(folder: Path, probes: list[str]) -> dict[str, list[float]]:
    with _servers(folder) as clients:
        for server, client in clients.items():
            before = _requests()
            sh(client(FEW))
            expect(f"the requests that {server} seems to have had", round(_requests() - before, -2), FEW)
        figures = {server: [_per_request(client, BARE, lambda: None)] for server, client in clients.items()}
        with tools.perfbpfd(folder, {}, include=probes) as daemon:
            # The first sweep prepares what later ones use.
            time.sleep(2 * PERIOD)
            for server, client in clients.items():
                figures[server].append(_per_request(client, WITH_PROBES, lambda: tools.wait_for_rest(daemon)))
                print(f"guest: {server}, bare and with the probes: {figures[server]}", flush=True)
            down = {name for name, is_up in daemon.scrape().by("probe_up", "probe").items() if not is_up}
            # These two wait for their file systems' modules.
            expect("the probes that are down", down - {"ext4_duration", "xfs_duration"}, set())
    return figures


if __name__ == "__main__":
    name = Path(sys.argv[1]).name
    with tempfile.TemporaryDirectory() as scratch:
        Path(os.environ["OUT"], name).write_text(json.dumps(_in_guest(Path(scratch), SETTINGS[name][1])))
