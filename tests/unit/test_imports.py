"""What the daemon does without, and that a deferred package still has all its names."""

import subprocess
import sys

UNUSED = ("http.server", "ssl", "asyncio", "pyroute2")


def printed_by(statements):
    return subprocess.run([sys.executable, "-c", statements], capture_output=True, text=True, check=True).stdout


def test_the_daemon_loads_no_web_server():
    loaded = printed_by(
        "import sys, perfbpfd.outputs.cli as cli; cli.command_parser('run'); print(*sys.modules)"
    ).split()
    assert "prometheus_client.process_collector" in loaded
    assert set(UNUSED).isdisjoint(loaded)


def test_a_deferred_package_completes_itself():
    statements = """
import sys
from perfbpfd.base.imports import defer_package
defer_package("prometheus_client")
import prometheus_client
print(prometheus_client.utils.INF, "prometheus_client.exposition" in sys.modules)
from prometheus_client import start_http_server
print(start_http_server.__module__, hasattr(prometheus_client, "no_such_name"))
"""
    assert printed_by(statements) == "inf False\nprometheus_client.exposition False\n"
