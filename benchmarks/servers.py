"""What a request costs on Redis, nginx and PostgreSQL under their own benchmarks, in guest instructions.

The guest has one CPU, whose busy time is all that the server, the client, the kernel and the daemon do.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.results import Row, expect
from perfbpfd.probes import catalog
from tests.support import postgres
from tests.support.daemon import sh, wait_for

WARMING_ROUNDS, ROUNDS = 3, 3
REDIS_PORT, NGINX_PORT = 6379, 8080
# These two hook libraries. All others hook the kernel.
_OF_LIBRARIES = ("name_lookup_duration", "tls_traffic")
# The bundled probes of each setting, and the most that they should add, in percent.
SETTINGS = {
    "the defaults": (["default"], 1),
    "every kernel probe": ([name for name in catalog.bundled() if name not in _OF_LIBRARIES], 10),
}
_NGINX = f"""
daemon off; pid nginx.pid; error_log stderr;
events {{}}
http {{ access_log off; server {{ listen 127.0.0.1:{NGINX_PORT}; root .; }} }}
"""

# The command that makes so many requests, and how many make a round.
Load = tuple[Callable[[int], str], int]


def measure(folder: Path) -> Iterator[Row]:
    tools.in_guest("servers", folder / "figures.json", *tools.COUNTING_GUEST, "--systemd")
    figures = json.loads((folder / "figures.json").read_text())
    for server, bare in figures["bare"].items():
        yield Row(f"{server}: a request", "instructions", {"no probe": round(bare)})
        for setting, (_, limit) in SETTINGS.items():
            cost = figures[setting][server]
            yield Row(f"{server}: under {setting}", "instructions", {"perfbpfd": round(cost)})
            more = {"perfbpfd": 100 * (cost / bare - 1)}
            yield Row(f"{server}: what {setting} adds", "%", more, str(limit), limit)


@contextlib.contextmanager
def _serving(command: list[str], port: int) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: any(each.laddr.port == port for each in psutil.net_connections("tcp")), command[0])
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def _servers(folder: Path) -> Iterator[dict[str, Load]]:
    folder.chmod(0o755)
    (folder / "nginx.conf").write_text(_NGINX)
    (folder / "page.html").write_text("x" * 600)
    with (
        _serving(["redis-server", "--bind", "127.0.0.1", "--port", str(REDIS_PORT), "--save", ""], REDIS_PORT),
        _serving(["nginx", "-p", str(folder), "-c", "nginx.conf"], NGINX_PORT),
        postgres.postgres() as database,
    ):
        pgbench = postgres.program("pgbench")
        sh(f"{pgbench} --initialize {database}")
        yield {
            "Redis": (lambda n: f"redis-benchmark -p {REDIS_PORT} -c 1 -n {n} -t set -q", 20_000),
            "nginx": (lambda n: f"ab -k -n {n} http://127.0.0.1:{NGINX_PORT}/page.html", 8_000),
            "PostgreSQL": (lambda n: f"{pgbench} --no-vacuum --select-only -t {n} {database}", 8_000),
        }


def _busy_nanoseconds(command: str) -> float:
    began = tools.busy_seconds()
    sh(command)
    return 1e9 * (tools.busy_seconds() - began)


def _per_request(load: Load) -> float:
    """A short run is taken from a long one, so that the client's start and its connecting do not count."""
    command, requests = load
    few = requests // 10
    rounds = (_busy_nanoseconds(command(few + requests)) - _busy_nanoseconds(command(few)) for _ in range(ROUNDS))
    return statistics.median(rounds) / requests


def _in_guest(folder: Path) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = {}
    with _servers(folder) as loads:

        def run(setting: str) -> None:
            for server, (command, requests) in loads.items():
                # Meanwhile the daemon reads the programs, and learns their commonest addresses.
                sh(command(WARMING_ROUNDS * requests))
                figures.setdefault(setting, {})[server] = _per_request((command, requests))
            print(f"guest: {setting}: {figures[setting]}", flush=True)

        run("bare")
        for setting, (names, _) in SETTINGS.items():
            with tools.perfbpfd(folder, {}, include=names) as daemon:
                tools.wait_for_rest(daemon)
                run(setting)
                down = {name for name, is_up in daemon.scrape().by("probe_up", "probe").items() if not is_up}
                # These two wait for their file systems' modules.
                expect(f"of {setting}, the probes that are down", down - {"ext4_duration", "xfs_duration"}, set())
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(os.environ["OUT"], Path(sys.argv[1]).name).write_text(json.dumps(_in_guest(Path(scratch))))
