"""The bundled probes of requests on real programs, against those programs' own logs and statistics.

nginx stands in front of gunicorn, with Redis, PostgreSQL and dnsmasq behind it. Each runs as a unit of its own.
"""

import collections
import contextlib
import csv
import json
import re
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import postgres
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.workloads import SOURCES

pytestmark = pytest.mark.long

CONFIG = """
inventory: false
include: [http_requests, postgres_queries, redis_commands, dns_queries, tcp_traffic]
probes:
  http_requests: {request: {protocol: http, tls: true}}
  statements:
    request: postgres
    filter: args.side == server
    labels: {statement: sql(args.statement)}
"""
NGINX = """
daemon off; pid nginx.pid; error_log stderr; user root;
events {}
http {
    log_format plain '$server_port $request_method $status $request_length $bytes_sent';
    access_log access.log plain;
    sendfile on;
    server {
        listen 127.0.0.1:8080; listen [::1]:8443 ssl;
        ssl_certificate key.crt; ssl_certificate_key key;
        location /files/ { root .; }
        location / { proxy_pass http://127.0.0.1:8000; }
    }
}
"""
DATABASE = "-h 127.0.0.1 -U tester template1"


@contextlib.contextmanager
def unit(name, command, *ports):
    sh(f"systemd-run --quiet --collect --unit {name} {command}")
    try:
        wait_for(lambda: set(ports) <= {each.laddr.port for each in psutil.net_connections() if not each.raddr}, name)
        yield
    finally:
        sh(f"systemctl stop {name}")


def psql(query):
    return list(csv.reader(sh(f'psql {DATABASE} --csv --tuples-only -c "{query}"').splitlines()))


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        path = Path(name)
        (path / "nginx.conf").write_text(NGINX)
        (path / "files").mkdir()
        (path / "files/large").write_bytes(bytes(300_000))
        (path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        sh(f"cd {path} && openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=shop -keyout key -out key.crt 2>&1")
        as_unit = "systemd-run", "--quiet", "--scope", "--unit", "database"
        stack.enter_context(postgres.postgres(*as_unit, host="127.0.0.1", preload="pg_stat_statements"))
        sh(f"pgbench --initialize --quiet {DATABASE} 2>&1")
        psql("CREATE EXTENSION pg_stat_statements")
        dnsmasq = "dnsmasq -k -C /dev/null -u root --no-resolv --local=/test/ --host-record=stock.test,10.0.0.1,fd00::1"
        stack.enter_context(unit("resolver", f"{dnsmasq} --log-queries --log-facility={path}/queries.log", 53))
        stack.enter_context(unit("cache", f"redis-server --save '' --unixsocket {path}/redis", 6379))
        settings = f"-E REDIS_SOCKET={path}/redis -p BindPaths={path}/resolv.conf:/etc/resolv.conf"
        gunicorn = f"/usr/bin/gunicorn --chdir {SOURCES} --timeout 300 --access-logfile {path}/app.log shop_app"
        stack.enter_context(unit("app", f"{settings} {gunicorn}", 8000))
        stack.enter_context(unit("front", f"nginx -p {path} -c nginx.conf", 8080, 8443))
        # From here on, the application's connections are older than the probes.
        sh("curl --silent http://127.0.0.1:8080/")
        yield path


@pytest.fixture(scope="module")
def daemon(folder, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("programs"), CONFIG) as running:
        yield running


def growth(daemon, before, name, *keys, **labels):
    after = daemon.wait(lambda metrics: metrics.value("probe_pending_calls", probe="postgres_queries") == 0)
    return collections.Counter(after.by(name, *keys, **labels)) - collections.Counter(before.by(name, *keys, **labels))


def command_counts():
    """Each that Redis has run, but for the INFO that asks."""
    found = re.findall(r"cmdstat_(\w+)(?:\|\w+)?:calls=(\d+)", sh("redis-cli info commandstats"))
    return sum((collections.Counter({name.upper(): int(count)}) for name, count in found), collections.Counter())


def mean_seconds(daemon, before, name, **labels):
    total, count = (growth(daemon, before, f"{name}_seconds_{part}", "side", **labels) for part in ("sum", "count"))
    return {side: total[side] / count[side] for side in count}


def test_each_tier_counts_what_its_own_log_has(daemon, folder):
    for log in ("access.log", "app.log", "queries.log"):
        (folder / log).write_text("")
    psql("SELECT pg_stat_statements_reset()")
    commands, before = command_counts(), daemon.scrape()
    print(sh("wrk -t1 -c4 -d8s --timeout 60s http://127.0.0.1:8080/"))
    sh("curl --silent --insecure --http1.1 'https://[::1]:8443/users/[1-5]' 'https://[::1]:8443/files/large' | wc -c")
    sh("curl --silent --head http://127.0.0.1:8080/files/large --next http://127.0.0.1:8080/files/large | wc -c")

    def served(unit, *keys):
        return growth(daemon, before, "http_requests_seconds_count", *keys, side="server", unit=unit)

    # nginx logs 499 for the requests that were under way when wrk ended. Those have no answer.
    logged = collections.Counter(tuple(line.split()[:3]) for line in (folder / "access.log").read_text().splitlines())
    assert served("front.service", "port", "method", "status") == {
        key: n for key, n in logged.items() if "499" not in key
    }
    of_app = collections.Counter(re.findall(r'HTTP/1.0" (\d+)', (folder / "app.log").read_text()))
    abandoned = sum(count for key, count in logged.items() if "499" in key)
    assert sum((of_app - served("app.service", "status")).values()) <= abandoned
    assert not served("app.service", "status") - of_app

    asked = collections.Counter(re.findall(r"query\[(\w+)\]", (folder / "queries.log").read_text()))
    for name in ("resolver.service", "app.service"):
        assert growth(daemon, before, "dns_queries_seconds_count", "type", unit=name) == asked
    queries = growth(daemon, before, "postgres_queries_seconds_count", "side", "sqlstate")
    of_cache = [
        growth(daemon, before, "redis_commands_seconds_count", "command", unit=it)
        for it in ("cache.service", "app.service")
    ]
    assert of_cache == [command_counts() - commands - collections.Counter(INFO=1)] * 2
    [[calls]] = psql("SELECT calls FROM pg_stat_statements WHERE query = 'SELECT \\$1 / \\$2'")
    assert queries["server", "00000"] == queries["client", "00000"] == int(calls)
    assert queries["server", "22012"] == queries["client", "22012"] > 0
    print(logged, of_app, asked, queries, of_cache)

    talks = growth(daemon, before, "tcp_traffic_sent_bytes_total", "unit", "peer_unit", side="client")
    assert {("front.service", "app.service"), ("app.service", "database.scope")} <= talks.keys()
    assert not [unit for unit, peer in talks if unit.endswith(("front.service", "app.service")) and not peer]
    still_open = daemon.scrape().by("tcp_traffic_connections_outstanding", "unit", "side", port="5432")
    assert {key: count for key, count in still_open.items() if count} == {
        ("app.service", "client"): 1,
        ("database.scope", "server"): 1,
    }


def test_the_latency_is_what_wrk_sees(daemon):
    before = daemon.scrape()
    report = sh("wrk -t1 -c1 -d5s --timeout 60s http://127.0.0.1:8080/")
    number, unit = re.search(r"Latency +([\d.]+)(\w+)", report).groups()
    means = mean_seconds(daemon, before, "http_requests", port="8080")
    print(report, means)
    assert means["server"] <= means["client"] == pytest.approx(float(number) * {"ms": 1e-3, "s": 1}[unit], rel=0.1)


@pytest.mark.parametrize("pipeline", [1, 100])
def test_redis_counts_what_commandstats_has(daemon, pipeline):
    commands, before = command_counts(), daemon.scrape()
    report = sh(f"redis-benchmark -n 1000 -c 5 -P {pipeline} --csv -t ping,set,get,lpush,lrange_100,mset")
    counted = growth(daemon, before, "redis_commands_seconds_count", "side", "command")
    true = command_counts() - commands - collections.Counter(INFO=1)
    assert counted == {(side, name): count for side in ("client", "server") for name, count in true.items()}
    [mean] = (float(row[2]) / 1000 for row in csv.reader(report.splitlines()) if row[0] == "SET")
    means = mean_seconds(daemon, before, "redis_commands", command="SET")
    print(true, mean, means)
    assert means["server"] <= means["client"] == pytest.approx(mean, rel=0.35)


@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench_makes_the_series_and_counts_of_pg_stat_statements(daemon, mode):
    psql("SELECT pg_stat_statements_reset()")
    before = daemon.scrape()
    report = sh(f"PGSSLMODE=disable pgbench --no-vacuum -c 2 -t 100 -M {mode} --report-per-command {DATABASE}")
    series = growth(daemon, before, "statements_total", "statement")
    means = mean_seconds(daemon, before, "postgres_queries", command="INSERT")
    rows = psql("SELECT query, calls FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'")
    print(json.dumps(series, indent=1), report, means)
    # Before version 16, pg_stat_statements counts only the first run of a prepared BEGIN or END.
    assert sorted(series.values()) == sorted(200 if query in ("BEGIN", "END") else int(calls) for query, calls in rows)
    assert series["UPDATE pgbench_tellers SET tbalance = tbalance + ? WHERE tid = ?;"] == 200
    mean = float(re.search(r"([\d.]+) +\d+ +INSERT", report)[1]) / 1000
    assert means["server"] <= means["client"] == pytest.approx(mean, rel=0.35)


def test_a_query_that_is_cancelled_or_copies_is_one_request(daemon):
    before = daemon.scrape()
    sh(f"! PGOPTIONS='-c statement_timeout=500' psql {DATABASE} -c 'SELECT pg_sleep(100)' 2>&1")
    sh(f"seq 5000 | psql {DATABASE} -c 'CREATE TEMP TABLE numbers (n int)' -c 'COPY numbers FROM STDIN'")
    counted = growth(daemon, before, "postgres_queries_seconds_count", "command", "sqlstate")
    assert counted == {("SELECT", "57014"): 2, ("CREATE", "00000"): 2, ("COPY", "00000"): 2}


def test_nothing_but_what_wrk_has_abandoned_is_lost(daemon):
    metrics = daemon.scrape()
    lost, gaps = (
        {key for key, n in metrics.by(f"probe_{it}_total", "probe", "reason").items() if n} for it in ("lost", "gaps")
    )
    assert lost <= {("http_requests", "unanswered")}
    assert gaps <= {("redis_commands", "tls")}


def test_reloads_under_load_book_each_command_once(folder, tmp_path):
    """Each reload gives the probe new maps. It may lose the command that is under way, but must book that once."""
    config = "inventory: false\nprobes: {commands: {request: redis, max_series: %d}}"
    sizes = (101, 102, 103)

    def wait_for_more(daemon):
        so_far = daemon.scrape().value("commands_total") or 0
        daemon.wait(lambda metrics: (metrics.value("commands_total") or 0) > so_far + 100)

    with Daemon(tmp_path, config % 100) as daemon:
        with unit("load", "-p StandardOutput=null redis-cli -r -1 incr reloaded"):
            for size in sizes:
                wait_for_more(daemon)
                assert daemon.reload(config % size).returncode == 0
            wait_for_more(daemon)
        books = daemon.wait(lambda metrics: "pending" not in metrics.books("commands")).books("commands")
    on_both_sides = 2 * int(sh("redis-cli get reloaded"))
    assert books["hits"] == on_both_sides
    # The end of the load may cost one more on each side.
    assert 0 <= on_both_sides - books["recorded"] <= 2 * (len(sizes) + 1)
