"""Reading profiles, and running a program under the probes of one process."""

import contextlib
import itertools
import subprocess
from collections import Counter

from tests.support.daemon import PATIENCE, get


def parse_folded(text):
    """Each stack's weight, by its frames from the root."""
    lines = (line.rpartition(" ") for line in text.splitlines())
    return {tuple(frames.split(";")): int(weight) for frames, _, weight in lines}


def folded(daemon, probe, query=""):
    response = get(daemon.port, f"/profile/{probe}?format=folded{query}")
    assert response.status == 200, f"{response.body}\n{daemon.log}"
    return parse_folded(response.body.decode())


def weights_by_names(profile):
    """The same of an Engine's profile."""
    weights = Counter()
    for (_, frames), weight in profile.weights().items():
        weights[tuple(frame.name for frame in frames)] += weight
    return weights


def among(stacks, *names):
    """The weights by those frames that have one of these names, joined. Stacks with none are left out."""
    weights = Counter()
    for frames, weight in stacks.items():
        if kept := [frame for frame in frames if frame in (*names, "[truncated]")]:
            weights[";".join(kept)] += weight
    return dict(weights)


class Held:
    """A process whose id is known before it runs its program."""

    def __init__(self, child):
        self._child = child
        self.pid = child.pid

    def run(self):
        """Runs it to its end, and returns what it printed."""
        output, _ = self._child.communicate("\n", timeout=PATIENCE)
        assert self._child.returncode == 0
        return output

    def lines_until(self, last):
        """Lets it run until it prints this line, and returns those before."""
        self._child.stdin.write("\n")
        self._child.stdin.flush()
        return list(itertools.takewhile(lambda line: line != f"{last}\n", self._child.stdout))

    def until_pause(self):
        """Lets paths.c run up to its next pause, and returns the counts that it has printed meanwhile."""
        return list(map(int, self.lines_until("paused")))

    def counts(self):
        return list(map(int, self.run().split()))


@contextlib.contextmanager
def held(*command):
    arguments = ["sh", "-c", 'read line && exec "$@"', "sh", *map(str, command)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        yield Held(child)
