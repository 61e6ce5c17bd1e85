"""Loads on PostgreSQL, from pgbench and psql."""

import time

from tests.matrix.load.database import PORT, address
from tests.matrix.load.growth import difference
from tests.matrix.load.registry import load
from tests.matrix.load.rows import seconds
from tests.matrix.load.tools import traced
from tests.support import postgres
from tests.support.daemon import wait_for

READING = "\\set id random(1, 500)\nSELECT * FROM accounts WHERE id BETWEEN :id AND :id + 50;\n"
WRITING = "\\set id random(1, 500)\nUPDATE accounts SET balance = balance + 1 WHERE id = :id;\n"
WAYS = ("sent", "received")


def _pgbench(rig, script, options, tls=False):
    """The command line. With one seed, each run sends the same statements."""
    (rig.folder / "script").write_text(script)
    fixed = ["--no-vacuum", "--random-seed=1", f"--file={rig.folder}/script"]
    return [postgres.program("pgbench"), *fixed, *options.split(), address("127.0.0.1", tls)]


def _wait_until_alone(database):
    """A server process reports its statistics as it ends."""
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    wait_for(lambda: database.ask(others) == ["0"], "pgbench's sessions to end")


@load("tcp_connections", needs_database=True)
def old_session(rig):
    """The session was opened before the daemon started, and stays open."""
    database = rig.database
    rig.growth()
    before = database.network.bytes_of_open_connections(PORT)
    for _ in range(20):
        database.ask("SELECT string_agg(name, '') FROM accounts")
    ours, client = rig.growth(), difference(before, database.network.bytes_of_open_connections(PORT))
    for unit, side, true in (
        (database.session, "client", client),
        (database.server, "server", {"sent": client["received"], "received": client["sent"]}),
    ):
        shown = {way: ours.value(f"tcp_connections_{way}_bytes_total", unit=unit.name, side=side) for way in WAYS}
        yield ours.row("tcp_connections", f"bytes of an older {side}", shown, true, "ss", most_per_hit=1 << 16)


@load("postgres_queries", needs_database=True)
def transactions(rig):
    client = rig.unit("client", network=rig.database.network)
    rig.growth()
    client.run(*_pgbench(rig, WRITING, "--client=3 --transactions=50 --protocol=prepared"))
    ours = rig.growth()
    shown = ours.by("postgres_queries_seconds_count", "unit", command="UPDATE", sqlstate="00000")
    true = dict.fromkeys((client.name, rig.database.server.name), 3 * 50)
    yield ours.row("postgres_queries", "queries by side, pgbench", shown, true, "pgbench")


@load("tls_traffic", "tcp_connections", "tcp_accept_wait", "name_lookup_duration", needs_database=True)
def queries(rig):
    """pgbench runs twice. What strace sees on its sockets without TLS is the plain text of the run with TLS."""
    database, options = rig.database, "--client=3 --transactions=20"
    plain, secure = (rig.unit(name, network=database.network) for name in ("plain", "tls"))
    rig.growth()
    before = database.network.counters()
    calls = traced(plain, *_pgbench(rig, READING, options), only="sendto,recvfrom")
    sent, received = (
        sum(call.result for call in calls if call.name == name and not call.error) for name in ("sendto", "recvfrom")
    )
    between_runs = database.network.counters()
    secure.run(*_pgbench(rig, READING, options, tls=True))
    wait_for(lambda: database.network.counters()["TcpCurrEstab"] == before["TcpCurrEstab"], "pgbench's sessions to end")
    ours, after = rig.growth(), database.network.counters()

    shown = {way: ours.value(f"tcp_connections_{way}_bytes_total", unit=plain.name) for way in WAYS}
    true = {"sent": sent, "received": received}
    yield ours.row("tcp_connections", "bytes when closed, pgbench", shown, true, "strace", most_per_hit=1 << 16)
    for side, unit, true in (
        ("client", secure, {"write": sent, "read": received}),
        ("server", database.server, {"write": received, "read": sent}),
    ):
        shown = ours.by("tls_traffic_bytes_total", "direction", unit=unit.name)
        yield ours.row("tls_traffic", f"bytes by direction, {side}", shown, true, "strace of the same run without TLS")
    accepted = ours.value("tcp_accept_wait_seconds_count", unit=database.server.name)
    true = difference(before, after)["TcpPassiveOpens"]
    yield ours.row("tcp_accept_wait", "connections to an older listener", accepted, true, "PassiveOpens")
    lookups = ours.by("name_lookup_duration_seconds_count", "result", unit=secure.name)
    true = {"found": difference(between_runs, after)["TcpActiveOpens"]}
    yield ours.row("name_lookup_duration", "lookups", lookups, true, "ActiveOpens: one for each connection")


@load("fsync_duration", needs_database=True)
def commits(rig):
    """Each commit syncs the write-ahead log to a slow device, and the server counts and times that itself."""
    database = rig.database
    client = rig.unit("pgbench", network=database.network)

    def syncs():
        # The server's own writer of the log reports up to a second late.
        time.sleep(1.5)
        count, milliseconds = database.ask("SELECT wal_sync, wal_sync_time FROM pg_stat_wal")
        return {"count": int(count), "seconds": float(milliseconds) / 1e3}

    database.disks.slow_down(database.device)
    rig.callback(database.disks.slow_down, database.device, 0)
    start = rig.read(syncs)
    client.run(*_pgbench(rig, WRITING, "--client=2 --transactions=15"))
    _wait_until_alone(database)
    end = rig.read(syncs)
    ours, true = end.since(start)
    labels = {"unit": database.server.name, "syscall": "fdatasync"}
    count, total = (ours.value(f"fsync_duration_seconds_{part}", **labels) for part in ("count", "sum"))
    yield ours.row("fsync_duration", "calls, PostgreSQL", count, true["count"], "pg_stat_wal")
    took = end.high["seconds"] - start.high["seconds"]
    yield ours.row("fsync_duration", "time, PostgreSQL", total, seconds(took), "pg_stat_wal", most_per_hit=0.2)
