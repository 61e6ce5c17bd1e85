"""The shipped unit under the running systemd, started from the checkout."""

import shutil
import subprocess
import textwrap
from pathlib import Path

from tests.support.daemon import PERFBPFD, ROOT, get, sh, wait_for
from tests.support.metrics import Metrics

NAME = "perfbpfd-test"
PORT = 19436
_UNIT = Path(f"/run/systemd/system/{NAME}.service")
_CONFIG = Path(f"/run/{NAME}.yaml")


class Service:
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
        try:
            response = get(PORT)
        except OSError:
            return None
        return Metrics(response.body.decode()) if response.status == 200 else None

    def wait(self, condition=bool):
        def look():
            metrics = self.try_scrape()
            return metrics if metrics and condition(metrics) else None

        return wait_for(look, lambda: f"a scrape; the last:\n{self.try_scrape().text}\n{self.log}")

    def __enter__(self):
        self.systemctl("start")
        return self

    def __exit__(self, *_):
        log = self.log
        self.systemctl("stop")
        _UNIT.unlink()
        shutil.rmtree("/var/cache/perfbpfd")
        sh("systemctl daemon-reload")
        assert "Traceback" not in log, log
