"""Loads of requests, from each server's own benchmark."""

import re

from tests.matrix.load.registry import load
from tests.support.daemon import wait_for

_NGINX = """
daemon off; pid nginx.pid; error_log stderr; user root; worker_processes 2;
events {}
http { log_format status '$status'; access_log access.log status; server { listen 127.0.0.1:8080; root .; } }
"""
SIDES = ("client", "server")


def _units(rig, *server):
    """A client's unit, and a server's that is listening in the same network."""
    network = rig.network()
    units = {side: rig.unit(side, network=network) for side in SIDES}
    units["server"].start(*server)
    wait_for(lambda: units["client"].run("ss", "--no-header", "--listening", "--tcp").strip(), "the server to listen")
    rig.growth()
    return units


def _by_side(ours, probe, units, **labels):
    return {side: ours.value(f"{probe}_seconds_count", unit=unit.name, **labels) for side, unit in units.items()}


@load("http_requests")
def pages(rig):
    (rig.folder / "nginx.conf").write_text(_NGINX)
    (rig.folder / "page").write_bytes(bytes(20_000))
    units = _units(rig, "nginx", "-p", rig.folder, "-c", "nginx.conf")
    units["client"].run("curl", "--silent", "--parallel", "--output", "/dev/null", "http://127.0.0.1:8080/page?[1-500]")
    wait_for(lambda: len((rig.folder / "access.log").read_text().split()) >= 500, "nginx to log")
    ours, logged = rig.growth(), (rig.folder / "access.log").read_text().split().count("200")
    shown = _by_side(ours, "http_requests", units, status="200")
    yield ours.row("http_requests", "requests by side, curl", shown, dict.fromkeys(SIDES, logged), "nginx's access log")


@load("redis_commands")
def commands(rig):
    units = _units(rig, "redis-server", "--save", "", "--logfile", "/dev/null")
    units["client"].run("redis-benchmark", *["-q", "-n", "2000", "-c", "4", "-P", "10", "-t", "set"])
    ours = rig.growth()
    calls = int(re.search(r"cmdstat_set:calls=(\d+)", units["client"].run("redis-cli", "info", "commandstats"))[1])
    shown, true = _by_side(ours, "redis_commands", units, command="SET"), dict.fromkeys(SIDES, calls)
    yield ours.row("redis_commands", "commands by side, redis-benchmark", shown, true, "INFO commandstats")


@load("dns_queries")
def lookups(rig):
    log, names = rig.folder / "queries.log", rig.folder / "names"
    options = f"-k -C /dev/null -u root --pid-file= --no-resolv --address=/test/10.0.0.1 --log-facility={log}"
    units = _units(rig, "dnsmasq", "--log-queries", *options.split())
    names.write_text("".join(f"@127.0.0.1 {number}.test {'+tcp' * (number % 10 == 0)}\n" for number in range(100)))
    units["client"].run("dig", "-f", names)
    ours, true = rig.growth(), dict.fromkeys(SIDES, log.read_text().count("query[A]"))
    yield ours.row("dns_queries", "queries by side, dig", _by_side(ours, "dns_queries", units), true, "dnsmasq's log")
