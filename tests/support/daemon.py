"""Running the daemon and its commands as a user does."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests.support.metrics import Metrics

ROOT = Path(__file__).resolve().parents[2]
PERFBPFD = [sys.executable, "-m", "perfbpfd"]
NO_PRIVILEGE = ["setpriv", "--bounding-set", "-all,+dac_override"]
# Long enough for an emulated guest on a busy machine.
PATIENCE = int(os.environ.get("PERFBPFD_TEST_PATIENCE", 300))


def wait_for(condition, what="a condition", patience=PATIENCE):
    """Returns the condition's first true result."""
    deadline = time.monotonic() + patience
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(min(max(0.02, 10 * (time.monotonic() - began)), 3))  # in a guest, even looking is dear


def cli(*arguments, prefix=(), **options):
    command = [*prefix, *PERFBPFD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def sh(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def get(port, path="/metrics", headers=None, host="127.0.0.1"):
    """The response, with its content as `body`."""
    connection = http.client.HTTPConnection(host, port, timeout=PATIENCE)
    try:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


def fronts_of(pid):
    """The daemon's children that parse HTTP."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("serve.front" in " ".join(child.cmdline()))
    return found


class Daemon:
    """`perfbpfd run` on a free port, with its files in `folder`. As a context, it must stop cleanly.

    `tree` is the source tree that runs.
    """

    def __init__(self, folder, config, *arguments, prefix=(), stdout=None, env=None, wait=True, tree=ROOT):
        self.folder = Path(folder)
        self.config, self.control = self.folder / "perfbpfd.yaml", self.folder / "control.sock"
        self._log, self._out = self.folder / "stderr", self.folder / "stdout"
        self.write(config)
        if tree != ROOT:
            # The first release does not compile under the newest bcc, so it keeps to this machine's.
            env = {**(env or {}), "PERFBPFD_BCC_PYTHON": ""}
        options = ["--config", self.config, "--control", self.control, *arguments]
        if not re.search("^listen: ", config, re.MULTILINE):
            options[:0] = ["--listen", "127.0.0.1:0"]
        with self._log.open("w") as log, self._out.open("w") as out:
            command = [*prefix, sys.executable, "-m", "perfbpfd", "run", *map(str, options)]
            self.process = subprocess.Popen(
                command, stdout=stdout or out, stderr=log, env=env and {**os.environ, **env}, cwd=tree
            )
        if wait:
            self.wait_for_log("ready: ")

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(re.search(r"serving \S+:(\d+)/metrics", self.log)[1])

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log or self.process.poll() is not None, lambda: f"{text!r} in:\n{self.log}")
        assert text in self.log, self.log

    def write(self, config):
        self.config.write_text(textwrap.dedent(config))

    def scrape(self):
        response = get(self.port)
        assert response.status == 200
        return Metrics(response.body.decode())

    def wait(self, condition, patience=PATIENCE):
        """The first scrape for which the condition holds."""
        last = []

        def look():
            last[:] = [self.scrape()]
            return condition(last[0])

        wait_for(look, lambda: f"a scrape; the last was:\n{last[0].text}\n{self.log}", patience)
        return last[0]

    def events(self, probe, count=0):
        """The probe's events in the log on standard output, once there are at least `count`."""

        def read():
            lines = self._out.read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if f'"probe":"{probe}"' in line]

        wait_for(lambda: len(read()) >= count, lambda: f"{count} events of {probe}, with {len(read())} there")
        return read()

    def cli(self, command, *arguments, **options):
        return cli(command, *arguments, "--control", self.control, **options)

    def reload(self, config):
        self.write(config)
        return self.cli("reload")

    def descriptors(self):
        """What its descriptors point to, less the sockets, files and BPF iterators that come and go."""
        links = []
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            try:
                link, info = os.readlink(fd), (fd.parent.parent / "fdinfo" / fd.name).read_text()
                links += [link] * (link != "anon_inode:bpf_iter" and "link_type:\titer" not in info)
            except FileNotFoundError:
                continue
        return sorted(link for link in links if re.search(r"bpf|perf_event", link) and ":" in link)

    def fronts(self):
        return fronts_of(self.process.pid)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self.process.poll() is None:
            assert self.stop() == 0 or failure, self.log
        assert "Traceback" not in self.log, self.log
