"""The distribution's Prometheus, on a free port of loopback."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse

from tests.support.daemon import PATIENCE, ROOT, get, sh, wait_for

MONITORING = ROOT / "monitoring"


def version():
    """That of the Prometheus on PATH, as (2, 42)."""
    return tuple(map(int, re.search(r"version (\d+)\.(\d+)", sh("prometheus --version 2>&1")).groups()))


class Prometheus:
    """Runs the shipped configuration, with other targets and shorter intervals."""

    def __init__(self, folder, interval="3s"):
        """`interval` is also the longest that a scrape may take."""
        shutil.copytree(MONITORING, folder, dirs_exist_ok=True)
        self._folder, self._log = folder, folder / "log"
        config = folder / "prometheus.yml"
        config.write_text(config.read_text().replace("_interval: 15s", f"_interval: {interval}"))

    @contextlib.contextmanager
    def scraping(self, *ports, features=()):
        (self._folder / "targets.yml").write_text(json.dumps([{"targets": [f"127.0.0.1:{port}" for port in ports]}]))
        if "native-histograms" in features and version() >= (3, 8):
            config = self._folder / "prometheus.yml"
            both_kinds = "global:\n  scrape_native_histograms: true\n  always_scrape_classic_histograms: true\n"
            config.write_text(config.read_text().replace("global:\n", both_kinds))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        options.append("--enable-feature=" + ",".join(("exemplar-storage", *features)))
        with self._log.open("w") as log, subprocess.Popen(["prometheus", *options], cwd=self._folder, stderr=log) as up:
            try:
                yield self
            finally:
                up.kill()
                up.wait(PATIENCE)

    def wait_until_ready(self):
        wait_for(lambda: "ready to receive web requests" in self._log.read_text(), self._log.read_text)
        self.port = int(re.search(r'"Listening on".* address=127.0.0.1:(\d+)', self._log.read_text())[1])

    def api(self, path, **parameters):
        answer = json.loads(get(self.port, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}").body)
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, query, label="instance"):
        """The results that are numbers, by one label."""
        results = self.api("query", query=query)["result"]
        return {each["metric"].get(label): float(each["value"][1]) for each in results if each["value"][1] != "NaN"}

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def wait_for_data(self, queries):
        empty = list(queries)

        def all_answered():
            empty[:] = [query for query in empty if not self.query(query)]
            return not empty

        wait_for(all_answered, lambda: f"data from {empty}")
