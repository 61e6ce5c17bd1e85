"""Debian's Chromium without a screen, driven through the pipe of its DevTools protocol."""

import itertools
import json
import os
import subprocess

from tests.support.daemon import PATIENCE, wait_for

_OPTIONS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --remote-debugging-pipe --window-size=1200,800"
)


class Browser:
    """A context with one page."""

    def __init__(self, folder):
        options = [*_OPTIONS.split(), f"--user-data-dir={folder}/browser", *["--no-sandbox"] * (os.geteuid() == 0)]
        # It reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *options]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._numbers, self._session = itertools.count(1), {}

    def call(self, method, **parameters):
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            message = json.loads(b"".join(iter(lambda: self._process.stdout.read(1).strip(b"\0"), b"")))
            if message.get("id") == number:
                return message["result"]

    def open(self, url):
        target = self.call("Target.createTarget", url=url)["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        wait_for(lambda: self.evaluate("location.href != 'about:blank' && document.readyState == 'complete'"))

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.communicate(timeout=PATIENCE)
