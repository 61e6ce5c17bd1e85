"""The shipped unit under the running systemd, started from the checkout."""

import contextlib
import http.client
import itertools
import shutil
import subprocess
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.daemon import PERFBPFD, ROOT, get, sh, wait_for
from tests.support.metrics import Metrics, falls

NAME = "perfbpfd-test"
PORT = 19436
_UNIT = Path(f"/run/systemd/system/{NAME}.service")
# The package test takes every /run/perfbpfd* for the package's.
_CONFIG = Path("/run/test-service.yaml")


def try_scrape(port):
    """None while no daemon answers, or while a new one holds its metrics back."""
    try:
        response = get(port)
    except (OSError, http.client.HTTPException):
        return None
    return Metrics(response.body.decode()) if response.status == 200 else None


@contextlib.contextmanager
def scraping(scrape, pause):
    """Calls `scrape` again and again in the background. Yields the growing list of its results, less None."""
    scrapes, done = [], threading.Event()

    def repeat():
        while not done.wait(pause):
            if metrics := scrape():
                scrapes.append(metrics)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        try:
            yield scrapes
        finally:
            done.set()
        outcome.result()


def assert_none_falls(scrapes):
    """No counter is lower than in the scrape before, and none has vanished."""
    for number, (before, after) in enumerate(itertools.pairwise(scrapes), start=2):
        fallen = list(falls(before, after).items())
        assert not fallen, f"{len(fallen)} fell or vanished in scrape {number} of {len(scrapes)}: {fallen[:10]}"


class Service:
    """The daemon runs bcc itself, inside the unit's sandbox, even in a guest whose host offers to compile."""

    def __init__(self, config):
        unit = (ROOT / "systemd" / "perfbpfd.service").read_text()
        unit = unit.replace(
            "/usr/bin/perfbpfd run", f"/usr/bin/perfbpfd run --config {_CONFIG} --listen 127.0.0.1:{PORT}"
        )
        # The checkout may lie under /tmp, which the unit would hide. The CPU is fixed so that a load can share it.
        _UNIT.write_text(
            unit.replace("/usr/bin/perfbpfd", " ".join(PERFBPFD))
            + f"[Service]\nBindReadOnlyPaths={ROOT}\nCPUAffinity=0\n"
        )
        self.write(config)
        sh(f"systemd-sysusers {ROOT}/systemd/*.sysusers && systemctl daemon-reload")

    def write(self, config):
        _CONFIG.write_text(textwrap.dedent(config))

    def systemctl(self, verb):
        done = subprocess.run(["systemctl", *verb.split(), NAME], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.log

    def show(self, name):
        return sh(f"systemctl show --value -p {name} {NAME}").strip()

    @property
    def log(self):
        return sh(f"journalctl -o cat -u {NAME}")

    def try_scrape(self):
        return try_scrape(PORT)

    def wait(self, condition=bool):
        def look():
            metrics = self.try_scrape()
            return metrics if metrics and condition(metrics) else None

        def describe():
            metrics = self.try_scrape()
            return f"a scrape; the last:\n{metrics and metrics.text}\n{self.log}"

        return wait_for(look, describe)

    def __enter__(self):
        self.systemctl("start")
        return self

    def __exit__(self, *_):
        log = self.log
        self.systemctl("stop")
        _UNIT.unlink()
        _CONFIG.unlink()
        shutil.rmtree("/var/cache/perfbpfd")
        sh("systemctl daemon-reload")
        assert "Traceback" not in log, log
