"""PostgreSQL with TLS, in a unit and a network of its own. It starts before the daemon, as a real server would."""

import contextlib
import subprocess

from tests.matrix.load.disks import Disks
from tests.matrix.load.networks import Network
from tests.matrix.load.units import Unit
from tests.support import postgres
from tests.support.daemon import sh, wait_for

PORT = 5432
_SETTINGS = """
    listen_addresses=127.0.0.1,::1 unix_socket_directories= ssl=on shared_buffers=16MB max_connections=10
    autovacuum=off jit=off track_wal_io_timing=on wal_sync_method=fdatasync wal_init_zero=off
"""
_SCHEMA = """
    CREATE TABLE accounts AS SELECT id, 0 AS balance, repeat('x', 200) AS name FROM generate_series(1, 500) id;
    ALTER TABLE accounts ADD PRIMARY KEY (id);
"""


def address(host, tls):
    """How psql and pgbench reach the server."""
    return f"host={host} user=tester dbname=template1 gssencmode=disable sslmode={'require' if tls else 'disable'}"


class Database(contextlib.ExitStack):
    """`session` is the unit of a psql that stays connected. Its connection is older than the probes."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder / "database"

    def __enter__(self):
        with contextlib.ExitStack() as unless_ready:
            unless_ready.push(self)
            self._folder.mkdir()
            self.disks = self.enter_context(Disks(self._folder))
            self.device, point = self.disks.file_system("ext4")
            self.network = Network()
            self.callback(self.network.remove)
            self.server, self.session = self._unit("postgres"), self._unit("psql")
            self._start_server(point / "data")
            psql = [postgres.program("psql"), "--no-psqlrc", "--quiet", "--tuples-only", "--no-align"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
            self._psql = self.session.start(*psql, "--set=ON_ERROR_STOP=1", address("::1", tls=True), **pipes)
            self.ask(f"{_SCHEMA} SELECT 1")
            unless_ready.pop_all()
        return self

    def ask(self, query):
        """The one row with which the server answers, as a list of texts."""
        print(f"{query};", file=self._psql.stdin, flush=True)
        answer = self._psql.stdout.readline()
        assert answer, f"psql has ended at: {query}"
        return answer.strip().split("|")

    def _unit(self, name):
        unit = Unit(name, self._folder, network=self.network)
        self.callback(unit.remove)
        return unit

    def _start_server(self, data):
        data.mkdir()
        sh(f"tar -xf {postgres.empty_cluster()} -C {data}")
        key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout server.key"
        sh(f"cd {data} && openssl req -x509 {key} -subj /CN=localhost -out server.crt && chown -R nobody .")
        log = self._folder / "log"
        settings = [f"--{setting}" for setting in _SETTINGS.split()]
        with log.open("w") as output:
            server = self.server.start(
                *postgres.AS_OWNER, postgres.program("postgres"), "-D", data, *settings, stderr=output
            )
        wait_for(lambda: "ready to accept" in log.read_text() or server.poll() is not None, log.read_text)
        assert server.poll() is None, log.read_text()
