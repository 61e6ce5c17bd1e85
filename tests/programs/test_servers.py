"""Redis's commands and nginx's paths as labels, by the names of fields in their DWARF, against their own counts.

Both are built from Debian's source with Debian's flags, and have their debug information in files of its own.
"""

import contextlib
import http.client
import re
import shutil
import socket
import subprocess
from collections import Counter

import pytest
import yaml

from tests.programs.builds import built
from tests.support.daemon import PATIENCE, Daemon, wait_for

NGINX_CONFIGURATION = """
daemon off;
user root;
worker_processes 2;
pid nginx.pid;
events {}
http {
    log_format paths '$uri $status';
    access_log access.log paths;
    server {
        listen unix:FOLDER/socket;
        root FOLDER;
        location /api/ { return 200 'ok'; }
        location = /old { return 301 /api/new; }
    }
}
"""


@pytest.fixture
def private_copy(tmp_path):
    """Copies a server and its debug files. Returns the path of the copy."""

    def copy(name):
        shutil.copytree(built(name).parent, tmp_path, dirs_exist_ok=True)
        return tmp_path / name

    return copy


def probing(folder, **probe):
    """A daemon with one probe, named `calls`."""
    return Daemon(folder, yaml.safe_dump({"inventory": False, "probes": {"calls": {**probe, "required": True}}}))


@contextlib.contextmanager
def serving(*command, folder):
    """Runs a server that listens at `socket` in the folder. Yields a function that connects to it."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, cwd=folder))
        stack.callback(server.terminate)

        def connect():
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(PATIENCE)
            assert server.poll() is None
            return connection if connection.connect_ex(str(folder / "socket")) == 0 else None

        yield lambda: wait_for(connect, "the server to listen")
    assert server.returncode == 0


def test_redis_commands_are_those_of_its_own_statistics(private_copy, tmp_path):
    redis = private_copy("redis-server")
    commands = [
        *(f"set key{n} {n}" for n in range(300)),
        *(f"get key{n}" for n in range(500)),
        *["incr visits", "lpush queue job", "hset user name value", "zadd scores 1 name"] * 70,
        *["config get maxmemory", "object encoding queue"] * 9,
        # A command that fails, one that a transaction queues, and one that a script makes.
        *["incr queue", "multi", "del key1", "exec", "eval \"return redis.call('strlen', 'key2')\" 0"] * 5,
    ]
    labels = {"command": "args.c.cmd.fullname"}
    with (
        probing(tmp_path, uprobe=f"{redis}:call", labels=labels) as daemon,
        serving(redis, "--port", "0", "--unixsocket", "socket", "--save", "", folder=tmp_path) as connect,
    ):
        client = connect()
        client.sendall("".join(f"{command}\r\n" for command in [*commands, "info commandstats", "quit"]).encode())
        with client.makefile() as replies:
            own = {name: int(calls) for name, calls in re.findall(r"cmdstat_(\S+):calls=(\d+)", replies.read())}
        metrics = daemon.scrape()
    assert sum(own.values()) > len(commands)
    # Redis counts a command when it has ended, so its answer lacks the last two.
    assert metrics.by("calls_total", "command") == {**own, "info": 1, "quit": 1}
    assert metrics.books("calls") == dict.fromkeys(("hits", "recorded"), sum(own.values()) + 2)


def test_nginx_paths_are_those_of_its_access_log(private_copy, tmp_path):
    nginx = private_copy("nginx")
    (tmp_path / "nginx.conf").write_text(NGINX_CONFIGURATION.replace("FOLDER", str(tmp_path)))
    (tmp_path / "page.html").write_text("text")
    # A path is no C string: the query and the rest of the request follow it in the same buffer.
    requests = [f"/api/items/{n % 7}?page={n}" for n in range(200)]
    requests += ["/page.html", "/missing", "/old", "/api/a%2Db", "/api/x/../y"] * 20
    labels = {"path": "str(args.r.uri.data, args.r.uri.len)", "status": "args.r.headers_out.status"}
    log = tmp_path / "access.log"
    with (
        probing(tmp_path, uprobe=f"{nginx}:ngx_http_log_request", labels=labels) as daemon,
        serving(nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log", folder=tmp_path) as connect,
    ):
        for path in requests:
            with contextlib.closing(http.client.HTTPConnection("localhost")) as client:
                client.sock = connect()
                client.request("GET", path)
                client.getresponse().read()
        wait_for(lambda: log.read_text().count("\n") == len(requests), "every request in the log")
        metrics = daemon.scrape()
    own = Counter(tuple(line.split()) for line in log.read_text().splitlines())
    assert metrics.by("calls_total", "path", "status") == own
    assert metrics.books("calls") == dict.fromkeys(("hits", "recorded"), len(requests))
